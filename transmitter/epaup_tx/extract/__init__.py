"""Turning a full fine-tune into an adapter."""

from epaup_tx.extract.extraction import Extracted, extract

__all__ = ["Extracted", "extract"]

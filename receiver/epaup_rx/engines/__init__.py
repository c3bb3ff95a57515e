"""What runs a release. An engine of your own implements `Engine`."""

from epaup_rx.engines.protocol import Answer, Endpoint, Engine, Loaded, StoredRelease, error_body

__all__ = ["Answer", "Endpoint", "Engine", "Loaded", "StoredRelease", "error_body"]

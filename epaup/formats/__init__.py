"""The files that both ends read: releases, safetensors and base models."""

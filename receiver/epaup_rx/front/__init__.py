"""The receiver's HTTP endpoint: the inference API, health and metrics."""

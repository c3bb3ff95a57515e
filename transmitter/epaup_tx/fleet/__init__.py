"""A transmitter's home: its keys, certificate and tokens, and setting it up."""

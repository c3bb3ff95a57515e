"""Signing and committing heads, and waiting for receivers to follow them."""

"""Keeping a store and an engine in step with a transmitter. Start at follower.py."""

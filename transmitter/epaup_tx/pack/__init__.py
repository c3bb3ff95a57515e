"""Turning an adapter into a release and its blobs. Start at packer.py."""

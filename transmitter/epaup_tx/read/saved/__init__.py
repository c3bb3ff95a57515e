"""Adapters that were saved: in a folder, on the Hub or in a bucket."""

"""From a trusted pointer to a verified folder in a store. Start at fetcher.py."""

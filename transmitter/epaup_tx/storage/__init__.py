"""Where a transmitter keeps heads, records and blobs. Start at repository.py."""

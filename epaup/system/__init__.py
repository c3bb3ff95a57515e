"""The disk, threads and time, with nothing about adapters."""

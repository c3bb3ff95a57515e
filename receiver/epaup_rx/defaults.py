"""Defaults that both the SDK and `--help` show."""

MAX_LOADED = 32
GRACE_SECONDS = 30
KEEP_VERSIONS = 2

"""Defaults that both the SDK and `--help` show."""

LISTEN = "127.0.0.1:7443"
KEEP_VERSIONS = 20
UPLOAD_GRACE_SECONDS = 3600
REPLAY_WEIGHT = 3.0

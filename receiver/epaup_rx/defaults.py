"""Defaults that both the SDK and `--help` show."""

MAX_LOADED = 32
GRACE_SECONDS = 30
KEEP_VERSIONS = 2
VERSION_WAIT_SECONDS = 3
STOP_GRACE_SECONDS = 25  # Kubernetes kills a pod after 30, unless told otherwise.

"""gRPC, set up the same way at both ends."""

import os
from collections.abc import Generator
from pathlib import Path

# Trainers fork, and gRPC's fork handlers abort the child and break the parent's streams.
# This variable is the only way to switch them off, and gRPC reads it as it is imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from epaup.errors import InputError
from epaup.limits import LIMITS

__all__ = [
    "CHUNK_BYTES",
    "CLIENT_OPTIONS",
    "HINT_KEY",
    "SERVER_OPTIONS",
    "check_not_forked",
    "chunks_of",
    "grpc",
    "open_channel",
]

CHUNK_BYTES = 1 << 20
HINT_KEY = "epaup-hint-bin"

_BOTH: list[tuple[str, int | str]] = [
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", LIMITS.message_bytes),
]
# By default a client never notices a silent partition, and reconnects half a minute late.
CLIENT_OPTIONS = [
    *_BOTH,
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # In fact the time allowed for connecting.
    ("grpc.use_local_subchannel_pool", 1),  # A fresh channel owes nothing to a failed one.
    ("grpc.service_config_disable_resolution", 1),
]
SERVER_OPTIONS = [
    *_BOTH,
    ("grpc.keepalive_time_ms", 30000),
    ("grpc.keepalive_timeout_ms", 20000),
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    # Left to grow, an upload's window holds over 100 MB here whenever the disk is the slower.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    # A fleet reconnects all at once.
    ("grpc.server.max_pending_requests", 20000),
    ("grpc.server.max_pending_requests_hard_limit", 20000),
    # Otherwise a second server takes the same port without a word, and half of the calls.
    ("grpc.so_reuseport", 0),
]

_users: set[int] = set()
"""The id of the process in which gRPC was started. A forked child inherits it."""


def check_not_forked() -> None:
    """gRPC's threads do not survive a fork, so any call in the child would wait for ever."""
    if _users and os.getpid() not in _users:
        raise InputError(
            "a transmitter cannot be reached from the forked child of a process that has used one",
            "start this process with multiprocessing.get_context('spawn'), or fork it earlier",
        )


def open_channel(address: str, authority: bytes, server_name: str) -> grpc.Channel:
    """A TLS channel that trusts one authority, given as PEM."""
    _users.add(os.getpid())
    options = [*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", server_name)]
    if address.startswith(("127.", "[::1]", "localhost:")):
        options.append(("grpc.enable_http_proxy", 0))
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), options)


def chunks_of(
    path: Path, offset: int = 0, first_bytes: int = CHUNK_BYTES
) -> Generator[bytes, None, None]:
    """A file from an offset, in chunks that double from `first_bytes` up to `CHUNK_BYTES`."""
    size = first_bytes
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(size):
            yield chunk
            size = min(2 * size, CHUNK_BYTES)

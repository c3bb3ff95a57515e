"""gRPC, set up the same way at both ends."""

import os
import socket
import threading
from collections.abc import Generator
from contextlib import suppress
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
    "close_channel",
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

_NO_PROXY = ("grpc.enable_http_proxy", 0)
_PROBE_SECONDS = 5

# A forked child inherits both.
_open_channels: set[int] = set()  # By id, so that one which is dropped can still be collected.
_works_in: dict[int, bool] = {}  # For each process that has used gRPC, whether it can.


def check_not_forked() -> None:
    """gRPC's threads do not survive a fork, so any call in the child would wait for ever.

    It starts afresh only if it had stopped, which it does a moment after its last channel closes.
    """
    pid = os.getpid()
    if _works_in and pid not in _works_in:
        _works_in[pid] = not _open_channels and _meets_a_deadline()
    if not _works_in.get(pid, True):
        raise InputError(
            "a transmitter cannot be reached from a forked child whose parent was using one",
            "start this process with multiprocessing.get_context('spawn')",
        )


def open_channel(address: str, authority: bytes, server_name: str) -> grpc.Channel:
    """A TLS channel that trusts one authority, given as PEM. End it with `close_channel`."""
    options = [*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", server_name)]
    if address.startswith(("127.", "[::1]", "localhost:")):
        options.append(_NO_PROXY)
    channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), options)
    _works_in[os.getpid()] = True
    _open_channels.add(id(channel))
    return channel


def close_channel(channel: grpc.Channel) -> None:
    channel.close()
    _open_channels.discard(id(channel))


def _meets_a_deadline() -> bool:
    """Whether gRPC's threads run. Without them, not even a call's deadline ends it."""
    thread = threading.Thread(target=_call_a_silent_port, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return not thread.is_alive()


def _call_a_silent_port() -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with grpc.insecure_channel(address, [_NO_PROXY]) as channel, suppress(grpc.RpcError):
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/probe")
            call(b"", timeout=0.05)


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

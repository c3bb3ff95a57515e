"""The transmitter's process: taking its home, opening its ports, and stopping on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from epaup.errors import ConflictError, InputError
from epaup.names import split_address
from epaup.system import disk
from epaup.trust.invite import encode_invite, home_invite
from epaup_tx.fleet.home import Home, no_fleet
from epaup_tx.fleet.setup import ensure_set_up
from epaup_tx.fleet.tokens import revoke_again
from epaup_tx.server.service import Service
from epaup_tx.storage import presence
from epaup_tx.storage.access import Tls
from epaup_tx.storage.blobs import FolderBlobs
from epaup_tx.storage.repository import Repository
from epaup_tx.storage.retention import check_keep, set_retention

log = logging.getLogger("epaup.transmitter")

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass(frozen=True)
class Options:
    listen: str
    metrics: str | None = None
    mirror_listen: str | None = None
    presign: bool | None = None
    keep: int | None = None
    """The fleet's retention from now on. None leaves it as it is."""
    replica: bool = False
    """Leave nothing in the home. A new fleet's keys would be lost with one that does not last."""


def serve(home: Home, options: Options) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    _check(home, options)
    if not options.replica and ensure_set_up(home):
        log.info("founded a new fleet, with its keys in %s", home.root_key.parent)
    with contextlib.ExitStack() as stack:
        repository = stack.enter_context(contextlib.closing(home.open_repository()))
        if options.replica and repository.fleet() is None:
            raise no_fleet(repository)
        serves_the_home = not options.replica and _take(stack, home)
        if not home.backends.catalog:
            if not serves_the_home:
                raise ConflictError(
                    f"a transmitter is already serving {home.path}",
                    "use that one, or another EPAUP_HOME",
                )
            # This is the only server, so any whose leases are left was killed.
            presence.sign_off(repository.database, None)
        revoke_again(home, repository.database)
        set_retention(repository.database, options.keep)
        asyncio.run(_run(home if serves_the_home else None, repository, options))


def _check(home: Home, options: Options) -> None:
    split_address(options.listen)
    if options.keep is not None:
        check_keep(options.keep)
    if options.replica and not home.backends.catalog:
        raise InputError("a replica needs a shared catalog", "give --catalog and --blobs")
    if options.mirror_listen and home.backends.blobs.startswith("s3:"):
        raise InputError("mirrors fill from the bucket itself", "leave out --mirror-listen")


def _take(stack: contextlib.ExitStack, home: Home) -> bool:
    """Become the server that the home's own programs call, unless another is."""
    try:
        stack.enter_context(disk.lock(disk.make_folder(home.data, 0o700), wait=False))
    except BlockingIOError:
        return False
    home.remember(home.backends)
    return True


async def _run(home: Home | None, repository: Repository, options: Options) -> None:
    service = Service(repository, options.presign)
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    host, _ = split_address(options.listen)
    port = await service.start(options.listen)
    with contextlib.ExitStack() as http:
        try:
            _open_http_ports(http, service, repository, options)
            # With thousands of open calls, a full collection would otherwise walk every module too.
            gc.freeze()
            with contextlib.ExitStack() as advertised:
                place = f"for {repository.database.label}"
                if home:
                    advertised.enter_context(
                        _advertising(home, host, port, service.feed.access.tls)
                    )
                    place = f"with its home in {home.path}"
                log.info("listening on %s:%d, %s", host, port, place)
                await stopped.wait()
        finally:
            await service.stop()
    log.info("stopped")


def _open_http_ports(
    stack: contextlib.ExitStack, service: Service, repository: Repository, options: Options
) -> None:
    if options.metrics:
        serving = service.metrics.serving(options.metrics, service.health.is_ready)
        log.info("metrics and health on http://%s", stack.enter_context(serving))
    if options.mirror_listen and isinstance(repository.blobs, FolderBlobs):
        serving = service.links.serving(repository.blobs, options.mirror_listen)
        log.info("blobs for mirrors on http://%s", stack.enter_context(serving))


@contextlib.contextmanager
def _advertising(home: Home, host: str, port: int, tls: Tls) -> Iterator[None]:
    """Tell the home's own programs where the server is, for as long as it is there."""
    invite = home_invite(home.path)
    invite.address = f"{_LOOPBACK.get(host, host)}:{port}"
    invite.ca_certificate = tls.tls_authority
    invite.server_name = tls.tls_name.decode()
    if invite != home_invite(home.path):
        disk.write_file(home.invite, encode_invite(invite).encode())
    home.serving.write_text(f"{host}:{port}")
    with disk.lock(home.serving):
        yield

"""Writes a server's receivers to the catalog. Whatever arrives during one write goes in the next."""

import asyncio
import contextlib
import functools
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence

from epaup.errors import EpaupError, InputError
from epaup.names import digest_of
from epaup.store import receiver_id
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx.storage import presence
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.presence import Batch

log = logging.getLogger("epaup.transmitter")

Entry = Callable[[Batch], None]
"""Adds one open call, a session or a hold, to a batch."""


class PresenceWriter:
    def __init__(self, database: Database, count_write: Callable[[], object]) -> None:
        self.server = secrets.token_hex(8)
        self.written = asyncio.Event()
        """Set, and replaced, after each write by any replica."""
        self.is_up = False
        """Whether the last heartbeat reached the catalog."""
        self._database = database
        self._count_write = count_write
        self._batch = Batch()
        self._open: dict[str, Entry] = {}
        self._due = asyncio.Event()
        self._outcome: asyncio.Future[EpaupError | None] = asyncio.Future()
        self._is_stopping = False
        self._turn = asyncio.Lock()  # Two writes to the same leases could wait on each other.

    @property
    def linger(self) -> float:
        """Seconds over which like calls share their work: none to speak of in a small fleet."""
        return min(0.05, len(self._open) * 50e-6)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            batch, self._batch = self._batch, Batch()
            outcome, self._outcome = self._outcome, asyncio.Future()
            try:
                async with self._turn:
                    await asyncio.to_thread(batch.write, self._database)
            except EpaupError as error:
                log.warning("cannot record what receivers say: %s", error)
                outcome.set_result(error)
                self._batch.carry_over(batch)
                await asyncio.sleep(1)
                self._due.set()
            else:
                outcome.set_result(None)
                self._count_write()
                self.note_written()
                await asyncio.sleep(self.linger)

    async def heartbeat(self) -> None:
        renew = functools.partial(presence.renew, has_come_up=not self.is_up)
        written = self._open.keys() - self._batch.leases.keys()
        try:
            async with self._turn:
                renewed = await asyncio.to_thread(renew, self._database, self.server)
        except EpaupError:
            self.is_up = False
            raise
        self.is_up = True
        for id in (
            written - renewed
        ) & self._open.keys():  # Another replica took this one for dead.
            self._open[id](self._batch)
            self._due.set()

    def note_written(self) -> None:
        written, self.written = self.written, asyncio.Event()
        written.set()

    def keep_sessions(self) -> None:
        """The server is stopping. The receivers that it cuts off have not left, and will be back."""
        self._is_stopping = True

    async def sign_off(self) -> None:
        with contextlib.suppress(EpaupError):
            await asyncio.to_thread(self._batch.write, self._database)
            await asyncio.to_thread(presence.sign_off, self._database, self.server)

    async def report(self, request: pb.ReportRequest) -> None:
        self._batch.report(_key_of(request.receiver), request)
        error = await self._flush()
        if error:
            raise type(error)(error.message, error.hint)

    def session(
        self, receiver: pb.ReceiverIdentity, patterns: Sequence[str]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Count a receiver as connected. It is served even if that cannot be written down."""
        id = secrets.token_hex(8)
        arrive = functools.partial(
            Batch.arrive,
            key=_key_of(receiver),
            identity=receiver,
            patterns=patterns,
            server=self.server,
            lease=id,
        )
        return self._while_open(id, arrive)

    def hold(self, name: str, record: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep a record from collection."""
        id = secrets.token_hex(8)
        hold = functools.partial(Batch.hold, name=name, record=record, server=self.server, lease=id)
        return self._while_open(id, hold)

    @contextlib.asynccontextmanager
    async def _while_open(self, id: str, add: Entry) -> AsyncIterator[None]:
        add(self._batch)
        self._open[id] = add
        try:
            await self._flush()
            yield
        finally:
            del self._open[id]
            if not self._is_stopping:
                self._batch.end(id)
                self._due.set()

    async def _flush(self) -> EpaupError | None:
        self._due.set()
        return await asyncio.shield(self._outcome)


def _key_of(receiver: pb.ReceiverIdentity) -> str:
    if len(receiver.secret) < 16:
        raise InputError("a receiver's secret must have at least 16 bytes")
    instance = receiver.instance
    if not re.fullmatch(r"[0-9a-f]{0,32}", instance):
        instance = digest_of(instance.encode())[:16]
    return presence.receiver_key(receiver_id(receiver.secret), instance)

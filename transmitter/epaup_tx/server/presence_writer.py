"""Writes the roll for a server: whatever arrives during one write goes into the next."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence

from epaup.errors import EpaupError, InputError
from epaup.store import receiver_id
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx.storage.presence import Batch
from epaup_tx.storage.schema import Database

log = logging.getLogger("epaup.transmitter")


class PresenceWriter:
    def __init__(self, database: Database, count_write: Callable[[], object]) -> None:
        self.server = secrets.token_hex(8)
        self.written = asyncio.Event()
        """Set, and replaced, after each write by any replica."""
        self._database, self._count_write = database, count_write
        self._batch = Batch()
        self._attending = 0
        self._due = asyncio.Event()
        self._outcome: asyncio.Future[EpaupError | None] = asyncio.Future()

    @property
    def linger(self) -> float:
        """Seconds over which like calls share their work: none to speak of in a small fleet."""
        return min(0.05, self._attending * 50e-6)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            batch, self._batch = self._batch, Batch()
            outcome, self._outcome = self._outcome, asyncio.Future()
            try:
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

    def note_written(self) -> None:
        written, self.written = self.written, asyncio.Event()
        written.set()

    async def report(self, request: pb.ReportRequest) -> None:
        self._batch.report(_identify(request.receiver), request)
        if error := await self._flush():
            raise type(error)(error.message, error.hint)

    @contextlib.asynccontextmanager
    async def attending(
        self, receiver: pb.ReceiverIdentity, patterns: Sequence[str]
    ) -> AsyncIterator[None]:
        """Count a receiver as connected. It is served even if that cannot be written down."""
        id, session = _identify(receiver), secrets.token_hex(8)
        self._batch.arrive(id, receiver.label, patterns, self.server, session)
        self._attending += 1
        try:
            await self._flush()
            yield
        finally:
            self._attending -= 1
            self._batch.depart(session)
            self._due.set()

    async def _flush(self) -> EpaupError | None:
        self._due.set()
        return await asyncio.shield(self._outcome)


def _identify(receiver: pb.ReceiverIdentity) -> str:
    if len(receiver.secret) < 16:
        raise InputError("a receiver's secret must have at least 16 bytes")
    return receiver_id(receiver.secret)

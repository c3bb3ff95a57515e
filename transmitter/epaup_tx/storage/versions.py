"""Queries on a name's versions: who vouches for each, which ran, and which are pinned."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sql

from epaup.trust.rules import TrustedHead
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.transmitter_pb2 import Version
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.storage.database.base import upsert
from epaup_tx.storage.schema import reports, versions

_FLAGS = ("standing", "retired", "ran", "refused", "pinned", "verified", "loaded")

# An update's parameters may not have the names of its columns.
_NUMBER = sql.bindparam("number", type_=sql.BigInteger)
_OF_NAME = versions.c.name == sql.bindparam("of", type_=sql.Text)
_IS_NUMBER = versions.c.version == _NUMBER
_HAS_RUN = versions.c.ran | (versions.c.verified & ~versions.c.refused)
_ALL = sql.select(versions, _HAS_RUN.label("has_run")).where(_OF_NAME)
_ONE = _ALL.where(_IS_NUMBER)
_UPDATE = versions.update().where(_OF_NAME)
_MAKE_STABLE = _UPDATE.where(versions.c.version >= _NUMBER).values(
    standing=_IS_NUMBER, retired=versions.c.retired & ~_IS_NUMBER
)
_UPDATE_UNTRIED = _UPDATE.where(versions.c.record == sql.bindparam("digest"), ~versions.c.ran)
_MARK_RAN = _UPDATE_UNTRIED.values(ran=True)
_HAS_ENGINE = sql.exists().where(reports.c.name == sql.bindparam("of"), reports.c.has_engine)
_MARK_VERIFIED = _UPDATE_UNTRIED.where(~versions.c.verified, ~_HAS_ENGINE).values(verified=True)
_MARK_REFUSED = _UPDATE.where(_IS_NUMBER, ~versions.c.refused).values(refused=True)
_ROLLBACKS = (
    _ALL.where(versions.c.signer.in_(sql.bindparam("signers", expanding=True)))
    .where(versions.c.standing, versions.c.ran | ~versions.c.refused)
    .order_by(_HAS_RUN.desc(), versions.c.version.desc())
)
_FALLBACKS = _ROLLBACKS.where(~versions.c.retired).limit(2)


class Versions:
    def __init__(self, connection: sql.Connection) -> None:
        self._connection = connection

    def all(self, name: str) -> list[Version]:
        """Newest first."""
        rows = self._connection.execute(_ALL.order_by(versions.c.version.desc()), {"of": name})
        return [_message(row) for row in rows]

    def find(self, name: str, version: int) -> Version | None:
        row = self._connection.execute(_ONE, {"of": name, "number": version}).first()
        return _message(row) if row else None

    def fallbacks(self, name: str, signers: list[str]) -> list[Version]:
        """The best two: those that ran come first, and then the newest that no one has refused."""
        values = {"of": name, "signers": signers}
        return [_message(row) for row in self._connection.execute(_FALLBACKS, values)]

    def pinned_records(self, name: str) -> list[str]:
        """By a user, or by a gateway."""
        is_pinned = versions.c.pinned | versions.c.loaded
        rows = self._connection.execute(_ALL.where(is_pinned), {"of": name})
        return [row.record for row in rows]

    def rollback_records(self, name: str, signers: list[str]) -> dict[str, bool]:
        """Those of the versions that a rollback may go to, the best first, and whether each ran."""
        rows = self._connection.execute(_ROLLBACKS, {"of": name, "signers": signers})
        return {row.record: row.has_run for row in rows}

    def records(self, name: str) -> list[tuple[int, str]]:
        """Each version and its record, oldest first."""
        query = sql.select(versions.c.version, versions.c.record).where(_OF_NAME)
        rows = self._connection.execute(query.order_by(versions.c.version), {"of": name})
        return [(row.version, row.record) for row in rows]

    def signed_by(self, keyid: str) -> set[tuple[str, int]]:
        """The names and versions that a key answers for."""
        query = sql.select(versions.c.name, versions.c.version).where(versions.c.signer == keyid)
        return {(row.name, row.version) for row in self._connection.execute(query)}

    def add(self, head: TrustedHead, pointer: Pointer) -> None:
        row = {
            "name": head.body.name,
            "version": pointer.version,
            "record": pointer.record,
            "head": head.envelope.SerializeToString(),
            "signer": head.keyid,
        }
        upsert(self._connection, versions, [row | dict.fromkeys(_FLAGS, False)])

    def follow(self, head: TrustedHead) -> None:
        """Note what a new head makes stable. Any newer version is undone by it."""
        name = head.body.name
        if head.stable is None:
            self._connection.execute(_UPDATE.values(retired=True), {"of": name})
        else:
            self._connection.execute(_MAKE_STABLE, {"of": name, "number": head.stable.version})

    def vouch(self, head: TrustedHead, version: int) -> None:
        self._set(
            head.body.name, version, head=head.envelope.SerializeToString(), signer=head.keyid
        )

    def pin(self, name: str, version: int, pinned: bool, by_gateway: bool = False) -> bool:
        """False if there is no such version."""
        if by_gateway:
            return self._set(name, version, loaded=pinned)
        return self._set(name, version, pinned=pinned)

    def mark_ran(self, records: Collection[tuple[str, str]]) -> None:
        """Each is a name and a record."""
        self._mark(_MARK_RAN, records)

    def mark_verified(self, records: Collection[tuple[str, str]]) -> None:
        """A receiver with no engine has them, which counts only where no other has one."""
        self._mark(_MARK_VERIFIED, records)

    def mark_refused(self, refused: Collection[tuple[str, int]]) -> None:
        """Each is a name and a version."""
        if refused:
            rows = [{"of": name, "number": version} for name, version in sorted(refused)]
            self._connection.execute(_MARK_REFUSED, rows)

    def _mark(self, update: sql.Update, records: Collection[tuple[str, str]]) -> None:
        if records:
            rows = [{"of": name, "digest": record} for name, record in sorted(records)]
            self._connection.execute(update, rows)

    def _set(self, name: str, version: int, **columns: Any) -> bool:
        update = _UPDATE.where(_IS_NUMBER).values(**columns)
        return bool(self._connection.execute(update, {"of": name, "number": version}).rowcount)


def _message(row: sql.Row[Any]) -> Version:
    return Version(
        version=row.version,
        head=Envelope.FromString(row.head),
        standing=row.standing,
        ran=row.has_run,
        refused=row.refused,
        pinned=row.pinned,
        retired=row.retired,
        loaded=row.loaded,
    )

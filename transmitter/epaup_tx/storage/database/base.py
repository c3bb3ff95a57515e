"""What the catalog needs of a database."""

import abc
import contextlib
import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from epaup.errors import UnavailableError
from epaup.names import NameFilter


class Database(abc.ABC):
    """Any thread may use it. Each transaction has a connection of its own."""

    hint: str
    schema: str | None = None
    has_replicas = False
    """Whether other servers may use it too."""

    def __init__(self, engine: sql.Engine, label: str) -> None:
        self.label = label
        self._engine = engine

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (DBAPIError, PoolTimeoutError) as error:
            reason = str(getattr(error, "orig", "all of its connections are busy")).split("\n")[0]
            raise UnavailableError(
                f"the catalog {self.label} failed: {reason}", self.hint
            ) from None

    @abc.abstractmethod
    def writing(self, *, durable: bool = True) -> contextlib.AbstractContextManager[sql.Connection]:
        """A transaction. Unless it is durable, a power cut on this machine may undo it whole."""

    @abc.abstractmethod
    def altering(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """A transaction in which to make or change tables. Processes take turns at it."""

    @abc.abstractmethod
    def snapshot(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """Reads that all see one moment, and hold up no writer."""

    @abc.abstractmethod
    def now(self) -> sql.ColumnElement[float]:
        """Seconds since 1970, by the database's clock, which all servers share."""

    @abc.abstractmethod
    def new_witness(self, connection: sql.Connection, current: str) -> str:
        """Name something that a copy of the database would lack. `current` stays until dropped."""

    @abc.abstractmethod
    def has_witness(self, connection: sql.Connection, witness: str) -> bool: ...

    def drop_witness(self, witness: str) -> None:  # noqa: B027
        """Called once the catalog names the next one."""

    def scrub(self) -> None:  # noqa: B027
        """Leave deleted rows in none of the database's files, if that is up to its client."""

    def announce(self, connection: sql.Connection, topic: str) -> None:  # noqa: B027
        """Tell other servers of this transaction, if there can be any."""

    def listen(self, hear: Callable[[str], object], stop: threading.Event) -> None:  # noqa: B027
        """Pass on the topics that are announced, until `stop`."""


def matching(column: sql.Column[str], patterns: Sequence[str]) -> sql.ColumnElement[bool]:
    """Whether a name is covered. Not by LIKE, in which "_" is special."""
    wanted = NameFilter(patterns)
    tests = [column.in_(wanted.exact)]
    for length, prefixes in itertools.groupby(sorted(wanted.prefixes, key=len), len):
        tests.append(sql.func.substr(column, 1, length).in_(list(prefixes)))
    return sql.or_(*tests)


def upsert(
    connection: sql.Connection,
    table: sql.Table,
    rows: Sequence[Mapping[str, Any]],
    keeping: str = "",
) -> None:
    """`keeping` is a column that stays as it is in a row that exists."""
    if rows:
        connection.execute(_upserting(connection.dialect.name, table, keeping), rows)


@functools.cache  # Building a statement takes SQLAlchemy longer than running it does.
def _upserting(dialect: str, table: sql.Table, keeping: str) -> Any:
    insert = importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    replaced = [c.name for c in table.c if not c.primary_key and c.name != keeping]
    if not replaced:
        return insert.on_conflict_do_nothing()
    update = {column: insert.excluded[column] for column in replaced}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=update)

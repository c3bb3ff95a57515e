"""The catalog in PostgreSQL, which any number of replicas share."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sql
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from epaup.errors import InputError
from epaup_tx.storage.database.base import Database

T = TypeVar("T")

_SCHEMA = _CHANNEL = "epaup"
_WITNESS = f"{_SCHEMA}.witness"
_ROW_NUMBERS = "concat(tableoid, ' ', xmin)"
_ANSWER_SECONDS = 10
# An "@" anywhere else is from a password that was not escaped, and errors would quote it as a host.
_URL = re.compile(r"postgres(ql)?://([^@/?#]*@)?[^@]*")
_DEFAULTS: dict[str, Any] = {
    "application_name": "epaup",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 15000,
}
# A replica that freezes gives up its turn, and no one waits long for it meanwhile.
# Every commit is flushed: the replicas outlive a crash of the database, and would not repeat it.
_BEGIN = sql.text(
    "SELECT set_config('idle_in_transaction_session_timeout', '60s', true),"
    " set_config('lock_timeout', '8s', true),"
    " CASE current_setting('synchronous_commit') WHEN 'off'"
    " THEN set_config('synchronous_commit', 'on', true) END"
)


class Postgres(Database):
    has_replicas = True
    hint = "check that PostgreSQL is up, and the URL; PGPASSWORD or ~/.pgpass may hold the password"
    schema = _SCHEMA

    def __init__(self, url: str) -> None:
        options = _DEFAULTS | _parse(url)
        # Of several hosts, libpq takes the first that answers, even if it is a standby.
        if "PGTARGETSESSIONATTRS" not in os.environ:
            options.setdefault("target_session_attrs", "read-write")
        self._options = options
        engine = sql.create_engine(
            "postgresql+psycopg://",
            creator=lambda: _ImpatientConnection.connect(**options),
            hide_parameters=True,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_timeout=_ANSWER_SECONDS,
            execution_options={"schema_translate_map": {None: _SCHEMA}},
        )
        sql.event.listen(engine, "handle_error", _leave_a_standby)
        host = ":".join(filter(None, [options.get("host"), options.get("port")]))
        super().__init__(engine, f"postgresql://{host}/{options.get('dbname', '')}")

    def now(self) -> sql.ColumnElement[float]:
        return sql.cast(sql.extract("epoch", sql.func.now()), sql.Double)

    @contextlib.contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sql.Connection]:
        with self.reading() as connection, connection.begin():
            connection.execute(_BEGIN)
            yield connection

    @contextlib.contextmanager
    def altering(self) -> Iterator[sql.Connection]:
        turn = sql.func.pg_advisory_xact_lock(sql.func.hashtext(_SCHEMA))
        with self.writing() as connection:
            connection.execute(sql.select(turn))
            if not sql.inspect(connection).has_schema(_SCHEMA):
                connection.execute(sql.schema.CreateSchema(_SCHEMA, if_not_exists=True))
            yield connection

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sql.Connection]:
        with self.reading() as connection:
            yield connection.execution_options(isolation_level="REPEATABLE READ")

    def new_witness(self, connection: sql.Connection, current: str) -> str:
        """A row of an unlogged table, which no standby, base backup or crash recovery keeps.

        A dump has it, but restoring one gives the table and the row new numbers.
        """
        if current:
            return current
        connection.exec_driver_sql(f"CREATE UNLOGGED TABLE IF NOT EXISTS {_WITNESS} ()")
        connection.exec_driver_sql(f"DELETE FROM {_WITNESS}")
        insert = f"INSERT INTO {_WITNESS} DEFAULT VALUES RETURNING {_ROW_NUMBERS}"
        return str(connection.exec_driver_sql(insert).scalar_one())

    def has_witness(self, connection: sql.Connection, witness: str) -> bool:
        if not connection.exec_driver_sql(f"SELECT to_regclass('{_WITNESS}')").scalar():
            return False
        found = connection.exec_driver_sql(f"SELECT {_ROW_NUMBERS} FROM {_WITNESS}")
        return witness in found.scalars().all()

    def announce(self, connection: sql.Connection, topic: str) -> None:
        connection.execute(sql.select(sql.func.pg_notify(_CHANNEL, topic)))

    def listen(self, hear: Callable[[str], object], stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self._listen_once(hear, stop)
            except psycopg.Error:
                stop.wait(1)  # The server also polls, and says that the catalog is down.

    def _listen_once(self, hear: Callable[[str], object], stop: threading.Event) -> None:
        with _ImpatientConnection.connect(autocommit=True, **self._options) as connection:
            connection.execute(f"LISTEN {_CHANNEL}")
            while not stop.is_set():
                for notice in connection.notifies(timeout=1):
                    hear(notice.payload)


class _ImpatientConnection(psycopg.Connection[Any]):
    """Gives up on a server that is frozen. Its kernel still answers, so TCP never notices."""

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._until_silent(gen), *arguments, **options)

    def _until_silent(self, steps: PQGen[T]) -> PQGen[T]:
        """psycopg resumes us when the socket is ready, and with nothing ten times a second."""
        heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while time.monotonic() - heard_at < _ANSWER_SECONDS:
                ready = yield wanted
                if ready:
                    heard_at = time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer for {_ANSWER_SECONDS} s")


def _leave_a_standby(context: sql.engine.ExceptionContext) -> None:
    """After a switchover, open connections lead to a server that no longer takes writes."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _parse(url: str) -> dict[str, Any]:
    with contextlib.suppress(psycopg.ProgrammingError):  # Its text may quote the password.
        if _URL.fullmatch(url):
            return conninfo_to_dict(url)
    raise InputError(
        "the catalog's URL is not postgresql://USER@HOST:PORT/DATABASE",
        "percent-encode a password in it, or give the password as PGPASSWORD",
    )

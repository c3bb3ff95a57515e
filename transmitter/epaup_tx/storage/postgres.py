"""The catalog in PostgreSQL, which any number of replicas share."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
import sqlalchemy as sql
from psycopg.conninfo import conninfo_to_dict

from epaup.errors import InputError
from epaup_tx.storage.schema import Database, meta, metadata

_SCHEMA = _CHANNEL = "epaup"
# An "@" anywhere else is from a password that was not escaped, and errors would quote it as a host.
_URL = re.compile(r"postgres(ql)?://([^@/?#]*@)?[^@]*")
_DEFAULTS: dict[str, Any] = {
    "application_name": "epaup",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 15000,
}
# A replica that freezes gives up its turn, and a commit is on disk before it is acknowledged.
_BEGIN = sql.text(
    "SELECT set_config('idle_in_transaction_session_timeout', '60s', true),"
    " set_config('lock_timeout', '90s', true),"
    " CASE current_setting('synchronous_commit') WHEN 'off'"
    " THEN set_config('synchronous_commit', 'on', true) END"
)


class Postgres(Database):
    hint = "check that PostgreSQL is up, and the URL; PGPASSWORD or ~/.pgpass may hold the password"

    def __init__(self, url: str) -> None:
        self._options = options = _DEFAULTS | _parse(url)
        engine = sql.create_engine(
            "postgresql+psycopg://",
            creator=lambda: psycopg.connect(**options),
            hide_parameters=True,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            execution_options={"schema_translate_map": {None: _SCHEMA}},
        )
        host = ":".join(filter(None, [options.get("host"), options.get("port")]))
        super().__init__(engine, f"postgresql://{host}/{options.get('dbname', '')}")

    def now(self) -> sql.ColumnElement[float]:
        return sql.cast(sql.extract("epoch", sql.func.now()), sql.Double)

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        with self.reading() as connection, connection.begin():
            connection.execute(_BEGIN)
            yield connection

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sql.Connection]:
        with self.reading() as connection:
            yield connection.execution_options(isolation_level="REPEATABLE READ")

    def announce(self, connection: sql.Connection, topic: str) -> None:
        connection.execute(sql.select(sql.func.pg_notify(_CHANNEL, topic)))

    def listen(self, hear: Callable[[str], object], stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                with psycopg.connect(autocommit=True, **self._options) as connection:
                    connection.execute(f"LISTEN {_CHANNEL}")
                    while not stop.is_set():
                        for notice in connection.notifies(timeout=1):
                            hear(notice.payload)
            except psycopg.Error:
                stop.wait(1)  # The server also polls, and says that the catalog is down.

    def _has_tables(self, connection: sql.Connection) -> bool:
        return sql.inspect(connection).has_table(meta.name, _SCHEMA)

    def _make_tables(self, connection: sql.Connection) -> None:
        # Replicas that start together take turns.
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(sql.func.hashtext(_SCHEMA))))
        if not sql.inspect(connection).has_schema(_SCHEMA):
            connection.execute(sql.schema.CreateSchema(_SCHEMA, if_not_exists=True))
        metadata.create_all(connection)


def _parse(url: str) -> dict[str, Any]:
    with contextlib.suppress(psycopg.ProgrammingError):  # Its text may quote the password.
        if _URL.fullmatch(url):
            return conninfo_to_dict(url)
    raise InputError(
        "the catalog's URL is not postgresql://USER@HOST:PORT/DATABASE",
        "percent-encode a password in it, or give the password as PGPASSWORD",
    )

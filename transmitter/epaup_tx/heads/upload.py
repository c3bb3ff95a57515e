"""Uploading a blob over a link that may drop."""

import functools
from pathlib import Path

from epaup.errors import ConflictError
from epaup.formats.release import blob_id
from epaup.system.retry import Reconnection, retry
from epaup.transport.connection import Connection, LinkError
from epaup_proto.v1.release_pb2 import Recipe

_RECONNECT_SECONDS = 30
_LARGE_BLOB = 64 << 20
_MOST_STALLS = 5


def upload_blob(connection: Connection, name: str, recipe: Recipe, blob: Path) -> None:
    """Resume after each drop, for as long as the attempts get further."""
    ask_offset = functools.partial(connection.uploaded, name, blob_id(recipe))
    offset = 0
    # An earlier run may have left a part. Only a large one is worth the round trip to ask.
    if blob.stat().st_size > _LARGE_BLOB:
        offset = ask_offset()
    furthest = offset
    # A busy server loses what it has yet to read, so quick stalls prove nothing.
    reconnection = Reconnection(_RECONNECT_SECONDS, _MOST_STALLS)
    reconnection.note_progress()
    while True:
        try:
            connection.upload(name, recipe, blob, offset)
            return
        except (LinkError, ConflictError) as error:  # A conflict: another replica has the start.
            offset = retry(ask_offset, _RECONNECT_SECONDS, on=LinkError)
            if offset > furthest:
                furthest = offset
                reconnection.note_progress()
            else:
                reconnection.pause_or_raise(error)

"""The name that an adapter gets when none is given, and when it may not have that name.

Many folders make one name: `acme/final` and `globex/final`, or any two that are named in Chinese.
So each record says which folder it came from, and a made name replaces only that folder's adapter.
"""

from pathlib import PurePath

from epaup.errors import CorruptError, InputError, NotFoundError
from epaup.formats.release import open_release
from epaup.names import fit_name
from epaup_proto.v1.release_pb2 import Pointer
from epaup_tx.heads.session import Session
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import location_digest


def default_name(adapter: Adapter) -> str:
    return fit_name(adapter.label)


def check_default_name(session: Session, adapter: Adapter) -> None:
    """Refuse to let a name that was made, not given, replace the adapter of another folder."""
    head = session.current.head
    for pointer in head.pointers if head else ():
        reason = _why_not_replaced(session, pointer, adapter)
        if reason:
            name = session.name
            raise InputError(
                f"{adapter.label!r} makes the name {name}, but {name}@{pointer.version} {reason}",
                f"give it a name of its own, such as --name {_longer_name(adapter)}, "
                f"or replace that with --name {name}",
            )


def _why_not_replaced(session: Session, pointer: Pointer, adapter: Adapter) -> str:
    try:
        record = session.locator.origin().record(session.name, pointer.record)
        recorded = open_release(session.name, pointer, record).record.location
    except (NotFoundError, CorruptError):
        return "is damaged, and may be another folder's"
    if not recorded:
        # Format 1 and live models record no folder. Then the name itself has to tell.
        return "" if adapter.label.isascii() else "may be another folder's"
    return "" if recorded == location_digest(adapter) else "was published from another folder"


def _longer_name(adapter: Adapter) -> str:
    name = default_name(adapter)
    longer = fit_name(f"{PurePath(adapter.location).parent.name}-{name}")
    return f"{name}-2" if longer == name else longer

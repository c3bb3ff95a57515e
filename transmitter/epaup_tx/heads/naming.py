"""The name that an adapter gets when none is given, and when it may not have that name.

Many folders make one name: `acme/final` and `globex/final`, or any two that are named in Chinese.
So each record says which folder it came from, and a made name replaces only that folder's adapter.
"""

from pathlib import PurePath

from epaup.errors import InputError
from epaup.formats.release import Release, open_release
from epaup.names import fit_name
from epaup_tx.heads.session import Session
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import location_digest


def default_name(adapter: Adapter) -> str:
    return fit_name(adapter.label)


def check_default_name(session: Session, adapter: Adapter) -> None:
    """Refuse to let a name that was made, not given, replace the adapter of another folder."""
    for release in _current_releases(session):
        recorded = release.record.location
        if recorded and recorded != location_digest(adapter):
            raise _taken(release, adapter, "was published from another folder")
        # Older releases and live models record no folder. Then the name itself has to tell.
        if not recorded and not adapter.label.isascii():
            raise _taken(release, adapter, "may be another folder's")


def _current_releases(session: Session) -> list[Release]:
    head, origin = session.current.head, session.locator.origin()
    if head is None:
        return []
    return [
        open_release(session.name, pointer, origin.record(session.name, pointer.record))
        for pointer in head.pointers
    ]


def _taken(release: Release, adapter: Adapter, reason: str) -> InputError:
    name = release.name
    longer = fit_name(f"{PurePath(adapter.location).parent.name}-{name}")
    if longer == name:
        longer = f"{name}-2"
    return InputError(
        f"{adapter.label!r} makes the name {name}, but {name}@{release.version} {reason}",
        f"give it a name of its own, such as --name {longer}, or replace that with --name {name}",
    )

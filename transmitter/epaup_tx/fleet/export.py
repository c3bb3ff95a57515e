"""Writing an export, or bringing one up to date. `epaup/transport/export/layout.py` has its files.

Records and blobs are written first, then the pages that list them, and last the index. What
neither this edition nor the one before needs is then removed. So a run may be cut short at any point.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from epaup.errors import ConflictError, CorruptError, InputError, NotFoundError, TrustError
from epaup.formats.release import FORMAT
from epaup.names import NameFilter, matches
from epaup.system.cancellation import Cancellation
from epaup.system.progress import Progress
from epaup.system.threads import Workers
from epaup.transport.connection import Connection
from epaup.transport.export import layout
from epaup.transport.export.layout import IncompleteError
from epaup.transport.export.places import Place, open_place
from epaup.trust.rules import (
    Anchor,
    TrustedKeyring,
    accept_head,
    accept_keyring,
    claimed_sequence,
    newer_of,
    open_keyring,
    verify_head,
)
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.export_pb2 import Edition, ExportedName, ExportIndex, ExportPage
from epaup_proto.v1.trust_pb2 import Action, Envelope, Head
from epaup_tx.fleet.exported_name import Destination, export_name
from epaup_tx.storage.repository import Repository

_NAMES_ON_A_PAGE = 64
_AT_ONCE = 4


@dataclass(frozen=True)
class Exported:
    place: str
    patterns: tuple[str, ...]
    names: int
    """Those in the export, with any that are retired or deleted."""
    changed: tuple[str, ...]
    """The names that have a new head."""
    added_bytes: int
    removed_bytes: int


def export(
    origin: Connection | Repository,
    anchor: Anchor,
    where: str | os.PathLike[str],
    given: Sequence[str],
    verify: bool,
    progress: Progress,
) -> Exported:
    place = open_place(where)
    with place.writing(), Workers(_AT_ONCE, "epaup-export") as pool:
        found = _read_index(place, may_replace=verify and bool(given))
        before = found or ExportIndex()
        patterns = _widened(before.patterns, given)
        state = _state(origin, patterns)
        keyring = _accept_keyring(anchor, before.newest, state.keyrings, place)
        heads = {named.name: named.head for named in state.heads}
        _check_each_matches(given, heads)
        sizes = {path: size for each in layout.FOLDERS for path, size in place.sizes(each).items()}
        old = _read_names(place, before.newest, sizes, pool)
        changed = [name for name in heads if name not in old or old[name].head != heads[name]]
        for name in changed:
            _check_no_step_back(keyring, name, heads[name], old.get(name))

        serial = max(before.newest.serial + 1, int(time.time() * 1000))
        destination = Destination(place, sizes, serial, verify, progress)
        # A pin changes no head, so the names that were asked for are looked at in any case.
        asked = NameFilter(given or patterns)
        due = sorted({*changed, *(name for name in heads if name in asked)})
        faults: list[str] = []

        def bring_up_to_date(name: str) -> ExportedName:
            return export_name(
                origin, keyring, destination, name, heads[name], old.get(name), faults
            )

        try:
            new = old | dict(zip(due, pool.map(bring_up_to_date, due), strict=True))
        except BaseException:
            destination.cancellation.cancel()
            raise
        pages = _write_pages(destination, new.values(), pool)
        edition = Edition(serial=serial, keyrings=state.keyrings, pages=pages)
        index = ExportIndex(
            format=FORMAT, patterns=patterns, newest=edition, previous=before.newest
        )
        if _says_the_same(index, before):
            # The last run may have been cut short before its sweep.
            index, old = before, _read_names(place, before.previous, sizes, pool)
        else:
            _replace_index(destination, index, found)
        removed_bytes = _sweep(destination, index, new, old, pool)
    if faults:
        raise CorruptError(
            f"the export lacks the weights of {', '.join(sorted(faults)[:10])}, "
            "which the transmitter has lost. All else is up to date",
            "publish those again, then export again",
        )
    return Exported(
        place.label,
        tuple(patterns),
        len(new),
        tuple(sorted(changed)),
        destination.added_bytes,
        removed_bytes,
    )


def _read_index(place: Place, *, may_replace: bool) -> ExportIndex | None:
    try:
        return layout.read_index(place, Cancellation())
    except IncompleteError:
        if may_replace and place.sizes("pages"):
            return None
        # Its patterns are lost with it, and to guess "*" could give away other tenants' adapters.
        raise InputError(
            f"{place.label} has a file called index that is damaged, or is not an export's",
            "give a new folder; or mend an export with --verify and the patterns that it is for",
        ) from None


def _widened(remembered: Sequence[str], given: Sequence[str]) -> list[str]:
    """Every name in an export is kept up to date, or its rollback or deletion would not travel."""
    added = [pattern for pattern in dict.fromkeys(given) if not matches(remembered, pattern)]
    return [*(pattern for pattern in remembered if not matches(added, pattern)), *added] or ["*"]


def _state(origin: Connection | Repository, patterns: Sequence[str]) -> pb.State:
    """With the heads of deleted names, which a reader may have had from another export."""
    if isinstance(origin, Repository):
        return origin.state(patterns, with_deleted=True)
    whole = pb.State()
    with contextlib.closing(
        origin.watch(pb.WatchRequest(patterns=patterns, in_pages=True))
    ) as pages:
        for page in pages:
            if page.keyrings:
                del whole.keyrings[:]
            whole.MergeFrom(page)
            if not page.has_more:
                break
    whole.heads.sort(key=lambda named: claimed_sequence(named.head))  # A name may have come twice.
    return whole


def _accept_keyring(
    anchor: Anchor, before: Edition, offered: Sequence[Envelope], place: Place
) -> TrustedKeyring:
    held = open_keyring(*before.keyrings) if before.keyrings else None
    if held and held.fleet != anchor.fleet:
        raise ConflictError(f"the export at {place.label} is another fleet's", "give a new folder")
    keyring = accept_keyring(anchor, offered)
    accept_keyring(newer_of(held, anchor), offered)  # It is no step back.
    return keyring


def _check_each_matches(given: Sequence[str], heads: Iterable[str]) -> None:
    """A prefix may be for names that are yet to come. A whole name is more likely mistyped."""
    missing = NameFilter(given).exact.difference(heads)
    if missing:
        raise NotFoundError(f"nothing is published as {min(missing)!r}", "see `epaup-tx list`")


def _check_no_step_back(
    keyring: TrustedKeyring, name: str, head: Envelope, old: ExportedName | None
) -> None:
    if old is None:
        return
    try:
        verify_head(keyring, name, head)
    except TrustError:
        return  # Its key is revoked, which readers must hear too.
    accept_head(keyring, name, head, [old.head], None)


def _read_names(
    place: Place, edition: Edition, sizes: dict[str, int], pool: Workers
) -> dict[str, ExportedName]:
    """A damaged page is taken out of `sizes`, so that it and its names are written afresh."""

    def read(digest: bytes) -> dict[str, ExportedName]:
        try:
            return layout.read_page(place, digest, Cancellation())
        except IncompleteError:
            sizes.pop(layout.page_path(digest), None)
            return {}

    return {name: each for page in pool.map(read, edition.pages) for name, each in page.items()}


def _write_pages(
    destination: Destination, names: Iterable[ExportedName], pool: Workers
) -> list[bytes]:
    ordered = sorted(names, key=lambda exported: exported.name)
    count = next((n for n in (1, 4, 16, 64) if len(ordered) <= n * _NAMES_ON_A_PAGE), 256)
    pages = [ExportPage() for _ in range(count)]
    for exported in ordered:
        pages[layout.page_number(exported.name, count)].names.append(exported)
    contents = [page.SerializeToString(deterministic=True) for page in pages]
    digests = [hashlib.sha256(content).digest() for content in contents]
    missing = {
        path: [content]
        for path, content in zip(map(layout.page_path, digests), contents, strict=True)
        if destination.sizes.get(path) != len(content)
    }
    list(pool.map(destination.write, missing, missing.values()))
    return digests


def _says_the_same(index: ExportIndex, before: ExportIndex) -> bool:
    said = [(i.patterns, i.newest.keyrings, i.newest.pages) for i in (index, before)]
    return said[0] == said[1]


def _replace_index(destination: Destination, index: ExportIndex, found: ExportIndex | None) -> None:
    place = destination.place
    # A bucket has no lock.
    if found and layout.read_index(place, Cancellation()) != found:
        raise ConflictError(f"another export has changed {place.label}", "run this one again")
    destination.write(layout.INDEX, [layout.encode_index(index)])


def _sweep(
    destination: Destination,
    index: ExportIndex,
    new: dict[str, ExportedName],
    old: dict[str, ExportedName],
    pool: Workers,
) -> int:
    """The last edition's files stay for those who are reading it, unless they were deleted."""
    kept = [
        *new.values(),
        *(each for each in old.values() if not _has_deleted(new.get(each.name, each), each)),
    ]
    needed = set(map(layout.page_path, [*index.newest.pages, *index.previous.pages]))
    for exported in kept:
        for file in exported.files:
            needed.update(path for path, _ in layout.parts_of(exported.name, file))
    unneeded = [path for path in destination.sizes.keys() - needed if layout.is_ours(path)]
    list(pool.map(destination.place.delete, unneeded))
    return sum(destination.sizes[path] for path in unneeded)


def _has_deleted(new: ExportedName, old: ExportedName) -> bool:
    if new.head == old.head:
        return False
    head = Head.FromString(new.head.payload)
    return head.action == Action.ACTION_DELETE or head.deleted_at > claimed_sequence(old.head)

"""The verbs that list a name's versions, and keep one from collection."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import print_json, print_table, report
from epaup.trust.labels import format_labels
from epaup_tx.cli.options import open_publisher

if TYPE_CHECKING:
    from epaup_tx.heads.versions import VersionInfo


@command()
@argument("name")
@invite_option
@json_option
def versions(name: str, invite: Path | None, as_json: bool) -> None:
    """List the versions of a name that are kept."""
    with open_publisher(invite) as publisher:
        kept = publisher.versions(name)
    if as_json:
        print_json(kept)
        return
    rows = [
        (v.version, v.digest[:12], v.signed_at, _notes(v), format_labels(v.labels)) for v in kept
    ]
    print_table(["VERSION", "DIGEST", "WHEN", "NOTES", "LABELS"], rows)


@command()
@argument("version", metavar="NAME@VERSION")
@invite_option
@json_option
def pin(version: str, invite: Path | None, as_json: bool) -> None:
    """Keep a version from collection."""
    with open_publisher(invite) as publisher:
        publisher.pin(version)
    report({"version": version, "pinned": True}, f"{version} is pinned", as_json)


@command()
@argument("version", metavar="NAME@VERSION")
@invite_option
@json_option
def unpin(version: str, invite: Path | None, as_json: bool) -> None:
    """Let a pinned version be collected."""
    with open_publisher(invite) as publisher:
        publisher.unpin(version)
    report({"version": version, "pinned": False}, f"{version} is not pinned", as_json)


def _notes(version: VersionInfo) -> str:
    facts = {
        "pinned": version.pinned,
        "loaded": version.loaded,
        "ran": version.ran,
        "refused": version.refused,
    }
    return ", ".join(fact for fact, holds in facts.items() if holds) or "-"

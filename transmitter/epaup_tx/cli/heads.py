"""The verbs that read a name's heads, or sign a new one that brings no release."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import IntRange, argument, command, confirm, option

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import count, print_json, print_table, printable
from epaup.errors import InputError
from epaup.trust.labels import format_labels
from epaup_tx.cli.options import open_client, open_publisher, signing_options

if TYPE_CHECKING:
    from epaup.status import HeadInfo, NameStatus


@command("list")
@argument("pattern", default="*")
@invite_option
@json_option
def list_(pattern: str, invite: Path | None, as_json: bool) -> None:
    """List the published names.

    PATTERN is a name, or a prefix and '*'.
    """
    with open_client(invite) as client:
        heads = client.list(pattern)
    if as_json:
        print_json(heads)
        return
    print_table(["NAME", *_COLUMNS], [(head.name, *_cells(head)) for head in heads])


@command()
@argument("name")
@option(
    "--limit", type=IntRange(1, 100_000), default=50, metavar="N", help="How many heads to show."
)
@invite_option
@json_option
def history(name: str, limit: int, invite: Path | None, as_json: bool) -> None:
    """Show who signed what for a name, when and why."""
    with open_client(invite) as client:
        heads = client.history(name, limit)
    if as_json:
        print_json(heads)
        return
    rows = [(h.sequence or "-", h.action or "-", *_cells(h), h.reason) for h in heads]
    print_table(["HEAD", "ACTION", *_COLUMNS, "REASON"], rows)


@command()
@argument("name")
@option(
    "--to", type=int, metavar="VERSION", help="Default: the last one that ran, or end the canary."
)
@signing_options
def rollback(
    name: str, to: int | None, key: Path | None, invite: Path | None, as_json: bool, **options: Any
) -> None:
    """Go back to an earlier version."""
    with open_publisher(invite, key) as publisher:
        _print_moved(publisher.rollback(name, to, **options), as_json)


@command()
@argument("name")
@signing_options
def promote(
    name: str, key: Path | None, invite: Path | None, as_json: bool, **options: Any
) -> None:
    """Give a name's canary to the whole fleet."""
    with open_publisher(invite, key) as publisher:
        _print_moved(publisher.promote(name, **options), as_json)


@command()
@argument("name")
@signing_options
def retire(name: str, key: Path | None, invite: Path | None, as_json: bool, **options: Any) -> None:
    """Take a name out of service everywhere."""
    with open_publisher(invite, key) as publisher:
        _print_moved(publisher.retire(name, **options), as_json)


@command(short_help="Retire a name, and erase all of its versions.")
@argument("name")
@option("--yes", is_flag=True, help="Do not ask.")
@signing_options
def delete(
    name: str, yes: bool, key: Path | None, invite: Path | None, as_json: bool, **options: Any
) -> None:
    """Retire a name, and erase its weights and history here and on receivers. It cannot be undone."""
    if not yes:
        warning = f"this erases every version of {name!r}, pinned or not"
        if not sys.stdin.isatty():
            raise InputError(warning, "add --yes, or use `epaup-tx retire`, which can be undone")
        confirm(f"{warning}. Go on?", abort=True, err=True)
    with open_publisher(invite, key) as publisher:
        _print_moved(publisher.delete(name, **options), as_json)


def describe(head: HeadInfo, *, with_labels: bool = True) -> str:
    if head.problem:
        return f"not verified: {head.problem}"
    if not head.version:
        return "deleted" if head.action == "delete" else "retired"
    text = f"version {head.version}"
    if head.labels and with_labels:
        text += f" ({format_labels(head.labels)})"
    if head.canary_version:
        text += f", canary {head.canary_version}"
        if head.canary_labels and with_labels:
            text += f" ({format_labels(head.canary_labels)})"
        text += f" for {100 * head.canary_share:g}% of {head.canary_of}"
    if head.expires_at:
        text += f", until {head.expires_at}"
    return text


_COLUMNS = ["RUNS", "DIGEST", "SIGNED BY", "WHEN", "LABELS"]


def _cells(head: HeadInfo) -> list[str]:
    """The labels are those of the head's newest version."""
    return [
        describe(head, with_labels=False),
        (head.digest or "-")[:12],
        head.signed_by or "-",
        head.signed_at or "-",
        format_labels(head.canary_labels if head.canary_version else head.labels),
    ]


def _print_moved(status: NameStatus, as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    arrived = f", on {count(len(status.receivers), 'receiver')}" if status.receivers else ""
    print(printable(f"{status.name} is now {describe(status)}{arrived}"))

"""The verbs that read a name's heads, or sign a new one that brings no release."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import IntRange, argument, command, confirm, option

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import count, print_json, print_table, report
from epaup.errors import InputError, NotFoundError
from epaup.names import check_name
from epaup.trust.labels import format_labels
from epaup_tx.cli.options import open_client, open_publisher, signing_options
from epaup_tx.cli.several import do_each

if TYPE_CHECKING:
    from epaup.client import Client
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


@command(short_help="Take names out of service everywhere.")
@argument("names", nargs=-1, required=True, metavar="NAME|PATTERN...")
@option("--yes", is_flag=True, help="Do not ask, as it does for a pattern.")
@signing_options
def retire(
    names: tuple[str, ...],
    yes: bool,
    key: Path | None,
    invite: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Take names out of service everywhere. `rollback` brings one back.

    A PATTERN is a prefix and '*'.
    """
    with open_publisher(invite, key) as publisher:
        chosen = _matching(publisher, names, in_service=True)
        if not yes and any(name.endswith("*") for name in names):
            _ask(f"this takes {_listed(chosen)} out of service", "add --yes")
        act = functools.partial(publisher.retire, **options)
        _move_each(names, chosen, "retiring", act, as_json)


@command(short_help="Retire names, and erase all of their versions.")
@argument("names", nargs=-1, required=True, metavar="NAME|PATTERN...")
@option("--yes", is_flag=True, help="Do not ask.")
@signing_options
def delete(
    names: tuple[str, ...],
    yes: bool,
    key: Path | None,
    invite: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Retire names, and erase their weights and history here and on receivers. It cannot be undone.

    A PATTERN is a prefix and '*'.
    """
    with open_publisher(invite, key) as publisher:
        chosen = _matching(publisher, names, in_service=False)
        if not yes:
            _ask(
                f"this erases every version of {_listed(chosen)}, pinned or not",
                "add --yes, or use `epaup-tx retire`, which can be undone",
            )
        act = functools.partial(publisher.delete, **options)
        _move_each(names, chosen, "deleting", act, as_json)


def _matching(client: Client, given: Sequence[str], *, in_service: bool) -> list[str]:
    names: list[str] = []
    for text in given:
        if not text.endswith("*"):
            names.append(check_name(text))
            continue
        heads = [h for h in client.list(text) if h.version or h.problem or not in_service]
        if not heads:
            which = "no name in service" if in_service else "no name"
            raise NotFoundError(f"{which} matches {text!r}", "see `epaup-tx list`")
        names += [head.name for head in heads]
    return list(dict.fromkeys(names))


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:5]))
    return listed if len(names) <= 5 else f"{count(len(names), 'name')} ({listed}, …)"


def _ask(warning: str, hint: str) -> None:
    if not sys.stdin.isatty():
        raise InputError(warning, hint)
    confirm(f"{warning}. Go on?", abort=True, err=True)


def _move_each(
    given: Sequence[str],
    names: Sequence[str],
    task: str,
    move: Callable[[str], NameStatus],
    as_json: bool,
) -> None:
    if len(given) == 1 and given[0] in names:
        _print_moved(move(given[0]), as_json)
    else:
        do_each(names, task, move, _moved, as_json)


def describe(head: HeadInfo, *, with_labels: bool = True) -> str:
    from epaup.status import LOST

    if head.problem:
        return f"{'lost' if head.problem == LOST else 'not verified'}: {head.problem}"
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
    """The digest and the labels are those of the head's newest version."""
    return [
        describe(head, with_labels=False),
        (head.canary_digest or head.digest or "-")[:12],
        head.signed_by or "-",
        head.signed_at or "-",
        format_labels(head.canary_labels if head.canary_version else head.labels),
    ]


def _print_moved(status: NameStatus, as_json: bool) -> None:
    report(status, _moved(status), as_json)


def _moved(status: NameStatus) -> str:
    arrived = f", on {count(len(status.receivers), 'receiver')}" if status.receivers else ""
    return f"{status.name} is now {describe(status)}{arrived}"

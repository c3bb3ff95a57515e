"""The `status` verb."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command, option

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import print_json, printable, table_lines, wrapped
from epaup.errors import UnavailableError
from epaup_tx.cli.heads import describe
from epaup_tx.cli.options import open_client
from epaup_tx.cli.summary import summarise

if TYPE_CHECKING:
    from epaup.client import Client
    from epaup.status import NameStatus, ReceiverInfo


@command(short_help="Say whether all is well, and which receivers run what.")
@argument("name", required=False, metavar="[NAME|PATTERN]")
@option("--all", "in_full", is_flag=True, help="Show every name on every receiver.")
@option("--watch", is_flag=True, help="Keep the table up to date until Ctrl-C.")
@invite_option
@json_option
def status(
    name: str | None, in_full: bool, watch: bool, invite: Path | None, as_json: bool
) -> None:
    """Say whether all is well, and if not, what is wrong and what to do.

    With a NAME, show what each receiver runs of it. A PATTERN is a prefix and '*'.
    """
    in_full = in_full or as_json or bool(name and not name.endswith("*"))
    render = functools.partial(_render, in_full=in_full)
    with open_client(invite) as client:
        names = client.status(name)
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(_statuses(client, name), render, as_json)
        elif as_json:
            print_json(names)
        elif names or not name:
            print(render(names))
        else:
            print(f"no name matches {name}")


def _watch(
    statuses: Iterator[tuple[list[NameStatus], str]], render: Callable[..., str], as_json: bool
) -> None:
    if as_json or not sys.stdout.isatty():
        _print_changes(statuses, render, as_json)
        return
    from rich.live import Live
    from rich.text import Text

    with Live() as live:
        for names, fault in statuses:
            live.update(Text(fault or render(names)))


def _print_changes(
    statuses: Iterator[tuple[list[NameStatus], str]], render: Callable[..., str], as_json: bool
) -> None:
    shown = None
    for names, fault in statuses:
        text = fault or render(names, ages=False)
        if text == shown:
            continue
        shown = text
        if not as_json:
            print(text, flush=True)
        elif fault:
            print_json({"error": fault})
        else:
            print_json(names)


def _statuses(client: Client, name: str | None) -> Iterator[tuple[list[NameStatus], str]]:
    """Each status, or why there is none for now."""
    while True:
        try:
            for names in client.watch_status(name):
                yield names, ""
        except UnavailableError as error:
            yield [], printable(error.line)
        time.sleep(1)


def _render(names: list[NameStatus], *, in_full: bool, ages: bool = True) -> str:
    if names and not in_full:
        return summarise(names)
    lines = []
    for name in names:
        counted = [receiver for receiver in name.receivers if receiver.follows_head]
        current = sum(receiver.current and receiver.connected for receiver in counted)
        lines += wrapped(
            f"{name.name}: {describe(name)}; {current} of {len(counted)} receivers current",
            hanging="    ",
        )
        # Those that need attention come first.
        receivers = sorted(
            name.receivers, key=lambda r: (not r.follows_head, r.current and r.connected)
        )
        rows = [
            (
                r.label,
                r.id[:8],
                _runs(r),
                _state(r),
                _age(r) if ages else "-",
                r.reason or r.detail,
            )
            for r in receivers
        ]
        if rows:
            lines += table_lines(["RECEIVER", "ID", "RUNS", "STATE", "SAID", "NOTE"], rows, "  ")
    return "\n".join(lines) or "nothing is published yet"


def _runs(receiver: ReceiverInfo) -> str:
    canary = f", canary {receiver.canary_version}" if receiver.canary_version else ""
    return f"{receiver.version or '-'}{canary}"


def _state(receiver: ReceiverInfo) -> str:
    if not receiver.connected:
        return "silent"
    if receiver.held_at and receiver.state == "live":
        return "held"
    if receiver.state in ("live", "retired") and not receiver.current:
        return "lagging"
    return receiver.state.replace("_", " ")


def _age(receiver: ReceiverInfo) -> str:
    age = receiver.age_seconds
    if age is None:
        return "never"
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if age >= 2 * scale:
            return f"{age / scale:.0f} {unit} ago"
    return f"{age:.0f} s ago"

"""The `status` verb: one line and what is wrong, grouped by cause, or whole tables."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command, option

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import count, print_json, printable, table_lines, wrapped
from epaup.errors import UnavailableError
from epaup.status import LOST, NameStatus, ReceiverInfo
from epaup_tx.cli.heads import describe
from epaup_tx.cli.options import open_client

if TYPE_CHECKING:
    from epaup.client import Client

_MOST_CAUSES = 5
_MOST_LISTED = 3
_LONGEST_REASON = 300

# The gravest comes first. Each has what is wrong, and the next step.
_KINDS = {
    "lost": ("lost", "if the catalog has been restored, run `epaup-tx recover`"),
    "unverified": ("not verified", "publish it again with an enrolled key, or retire it"),
    "refused": ("refused", "mend that, or run `epaup-tx rollback {name}`"),
    "failing": ("failing", "mend that, and it is retried by itself"),
    "silent": ("silent", "check that `epaup-rx serve` runs there, and can reach the transmitter"),
    "behind": ("catching up", "if it lasts, see `epaup-tx status {name}` and the receiver's log"),
}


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


@dataclass
class _Cause:
    kind: str
    reason: str
    """As the first of its names has it."""
    names: dict[str, None] = field(default_factory=dict)
    receivers: dict[tuple[str, str], str] = field(default_factory=dict)


def summarise(names: Sequence[NameStatus]) -> str:
    causes = _causes(names)
    lines = wrapped(_headline(names, causes))
    for cause in causes[:_MOST_CAUSES]:
        lines += _describe(cause)
    if len(causes) > _MOST_CAUSES:
        more = count(len(causes) - _MOST_CAUSES, "more cause")
        lines.append(f"and {more}: see `epaup-tx status --all`")
    return "\n".join(lines)


def _headline(names: Sequence[NameStatus], causes: Sequence[_Cause]) -> str:
    serving = [name for name in names if name.version or name.problem]
    receivers = {_key(receiver) for name in names for receiver in name.receivers}
    if not receivers:
        return f"{count(len(serving), 'name')} in service, and no receiver"
    notes = [f"{count(len(serving), 'name')} on {count(len(receivers), 'receiver')}"]
    counts = {
        "with a canary": sum(bool(name.canary_version) for name in serving),
        "that no receiver runs": sum(
            all(receiver.state == "other_base" for receiver in name.receivers) for name in serving
        ),
    }
    notes += [f"{number:,} {what}" for what, number in counts.items() if number]
    faults = sum(cause.kind != "behind" for cause in causes)
    verdict = count(faults, "problem") if faults else "updating" if causes else "all is well"
    return f"{verdict}: {', '.join(notes)}"


def _causes(names: Sequence[NameStatus]) -> list[_Cause]:
    causes: dict[tuple[str, str], _Cause] = {}

    def note(kind: str, reason: str, name: str) -> _Cause:
        cause = causes.setdefault((kind, _gist(reason, name)), _Cause(kind, reason))
        cause.names[name] = None
        return cause

    for name in names:
        if name.problem:
            note("lost" if name.problem == LOST else "unverified", name.problem, name.name)
        for receiver in name.receivers:
            kind = _kind(receiver)
            # Receivers that are connected only repeat that a head does not verify.
            if kind and (kind == "silent" or not name.problem):
                reason = receiver.reason if kind in ("refused", "failing") else ""
                note(kind, reason, name.name).receivers[_key(receiver)] = receiver.label
    order = list(_KINDS)
    return sorted(causes.values(), key=lambda cause: (order.index(cause.kind), -len(cause.names)))


def _kind(receiver: ReceiverInfo) -> str | None:
    if not receiver.connected:
        return "silent"
    if receiver.state in ("refused", "failing"):
        return receiver.state
    return "behind" if receiver.follows_head and not receiver.current else None


def _gist(reason: str, name: str) -> str:
    """A reason without what differs from one name to the next: the name, numbers and digests."""
    unnamed = re.sub(rf"(?<![\w.-]){re.escape(name)}(?=['@/])", "", reason) if reason else ""
    return re.sub(r"[0-9a-f]*[0-9][0-9a-f,.]*", "", unnamed)


def _key(receiver: ReceiverInfo) -> tuple[str, str]:
    return receiver.id, receiver.instance


def _describe(cause: _Cause) -> list[str]:
    what, step = _KINDS[cause.kind]
    title = f"{what}: {_some(cause.names, 'name')}"
    if cause.kind == "silent":
        title = f"{what}: {_some(cause.receivers.values(), 'receiver')}"
    elif cause.receivers:
        title += f" on {_some(cause.receivers.values(), 'receiver')}"
    lines = wrapped(title, hanging="    ")
    if cause.reason:
        is_cut = len(cause.reason) > _LONGEST_REASON
        lines += wrapped(cause.reason[:_LONGEST_REASON] + "…" * is_cut, "  ", "    ")
    return lines + wrapped(f"next: {step.format(name=next(iter(cause.names)))}", "  ", "    ")


def _some(items: Collection[str], noun: str) -> str:
    listed = ", ".join(sorted(items)[:_MOST_LISTED])
    return listed if len(items) <= _MOST_LISTED else f"{count(len(items), noun)} ({listed}, …)"

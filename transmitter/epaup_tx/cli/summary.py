"""A fleet's status on one screen: one line, and then what is wrong, grouped by cause."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from epaup.cli.terminal import count, wrapped
from epaup.status import NameStatus, ReceiverInfo

_MOST_CAUSES = 5
_MOST_LISTED = 3
_LONGEST_REASON = 300

# The gravest comes first. Each has what is wrong, and the next step.
_KINDS = {
    "unverified": ("not verified", "publish it again with an enrolled key, or retire it"),
    "refused": ("refused", "mend that, or run `epaup-tx rollback {name}`"),
    "failing": ("failing", "mend that, and it is retried by itself"),
    "silent": ("silent", "check that `epaup-rx serve` runs there, and can reach the transmitter"),
    "behind": ("catching up", "if it lasts, see `epaup-tx status {name}` and the receiver's log"),
}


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
            note("unverified", name.problem, name.name)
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

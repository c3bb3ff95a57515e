"""What heads and receivers say, as plain values for people and for `--json`."""

import contextlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from epaup.errors import TrustError
from epaup.names import matches
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Action

LOST = "a receiver has a signed head of it, and the catalog has none"
"""The `problem` of a name that is newer than a restored backup."""


@dataclass(frozen=True)
class HeadInfo:
    """One head. If it does not verify, `problem` says why and nothing else is filled in."""

    name: str
    sequence: int | None = None
    version: int | None = None
    """Of the stable release. None if the name is retired."""
    digest: str | None = None
    canary_version: int | None = None
    canary_share: float = 0.0
    signed_by: str | None = None
    key: str | None = None
    signed_at: str | None = None
    expires_at: str | None = None
    problem: str | None = None
    action: str | None = None
    """publish, canary, promote, rollback, retire, delete, resign or recover."""
    reason: str = ""
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    canary_labels: dict[str, str] = field(default_factory=dict, hash=False)
    fallback_version: int | None = None
    """What a receiver serves if it cannot run what it is assigned."""
    canary_of: str | None = None
    """What the canary has a share of: receivers or requests."""
    canary_digest: str | None = None


@dataclass(frozen=True)
class ReceiverInfo:
    """What one receiver last said about one name."""

    id: str
    label: str
    connected: bool
    state: str
    """waiting, fetching, verified, live, refused, failing, retired, other_base, on_request or stopped."""
    version: int | None
    """The version that takes its requests, whatever the state."""
    assigned_version: int | None
    current: bool
    """Whether it has acted on the newest head, and runs what that assigns."""
    sequence: int
    reason: str
    detail: str
    engine_name: str
    fetched_bytes: int
    age_seconds: float | None
    instance: str = ""
    """Tells apart receivers that were started from copies of one store."""
    held_at: int | None = None
    """The version at which `--follow NAME@V` holds it."""
    canary_version: int | None = None
    """The canary that takes its share of the requests there, beside `version`."""

    @property
    def follows_head(self) -> bool:
        """False if it has no reason to be running the name's newest version now."""
        return self.held_at is None and self.state not in ("other_base", "on_request", "stopped")


@dataclass(frozen=True)
class NameStatus(HeadInfo):
    receivers: tuple[ReceiverInfo, ...] = ()


def describe_head(keyring: TrustedKeyring, head: TrustedHead) -> HeadInfo:
    return HeadInfo(
        name=head.body.name,
        sequence=head.body.sequence,
        version=head.body.stable.version or None,
        digest=head.body.stable.release or None,
        canary_version=head.body.canary.version or None,
        canary_share=head.body.canary_share,
        signed_by=keyring.publishers[head.keyid].label,
        key=head.keyid,
        signed_at=format_time(head.body.signed_at),
        expires_at=format_time(head.body.expires_at) if head.body.expires_at else None,
        action=_action_name(head.body.action),
        reason=head.body.reason,
        labels=dict(sorted(head.body.labels.items())),
        canary_labels=dict(sorted(head.body.canary_labels.items())),
        fallback_version=head.body.fallback.version or None,
        canary_of=canary_of(head),
        canary_digest=head.body.canary.release or None,
    )


def canary_of(head: TrustedHead) -> str | None:
    if head.canary is None:
        return None
    return "requests" if head.body.canary_of_requests else "receivers"


def inspect_head(
    keyring: TrustedKeyring, named: pb.NamedHead
) -> tuple[TrustedHead | None, HeadInfo]:
    try:
        head = verify_head(keyring, named.name, named.head)
    except TrustError as error:
        return None, HeadInfo(named.name, problem=error.message)
    return head, describe_head(keyring, head)


def describe_fleet(
    keyring: TrustedKeyring, status: pb.FleetStatus, pattern: str = "*"
) -> list[NameStatus]:
    """Without the receivers that have stopped on purpose."""
    running = [receiver for receiver in status.receivers if not receiver.has_stopped]
    reports = [{aged.report.name: aged for aged in r.reports} for r in running]
    offered = [named for named in status.state.heads if matches([pattern], named.name)]
    heads = [inspect_head(keyring, named) for named in offered]
    lost = _lost_names(keyring, running, {named.name for named in offered})
    heads += [(None, HeadInfo(n, problem=LOST)) for n in sorted(lost) if matches([pattern], n)]
    names = []
    for head, info in heads:
        receivers = tuple(
            describe_receiver(receiver, said.get(info.name), head)
            for receiver, said in zip(running, reports, strict=True)
            if matches(receiver.patterns, info.name)
        )
        names.append(NameStatus(**vars(info), receivers=receivers))
    return names


def _lost_names(
    keyring: TrustedKeyring, receivers: list[pb.ReceiverStatus], known: set[str]
) -> set[str]:
    """Those that are not `known`, though a connected receiver shows a signed head of them."""
    lost: set[str] = set()
    for report in (aged.report for each in receivers if each.connected for aged in each.reports):
        if report.name in known or report.name in lost or not report.HasField("ahead"):
            continue
        with contextlib.suppress(TrustError):
            if not verify_head(keyring, report.name, report.ahead).is_deletion:
                lost.add(report.name)
    return lost


def describe_receiver(
    receiver: pb.ReceiverStatus, aged: pb.AgedReport | None, head: TrustedHead | None
) -> ReceiverInfo:
    # A cache says nothing of the names that no one has asked it for.
    untouched = pb.PHASE_ON_REQUEST if receiver.serves_on_request else pb.PHASE_UNSPECIFIED
    report = aged.report if aged else pb.NameReport(phase=untouched)
    if receiver.has_stopped:
        report = pb.NameReport(sequence=report.sequence)
    assigned = head.assigned(receiver.id) if head else None
    assigned_version = assigned.version if assigned else None
    is_newest = head is not None and report.sequence == head.body.sequence
    return ReceiverInfo(
        id=receiver.id,
        label=receiver.label,
        connected=receiver.connected,
        state="stopped" if receiver.has_stopped else phase_name(report),
        version=report.live.version or None,
        assigned_version=report.held_at or assigned_version,
        current=is_newest and report.phase in (pb.PHASE_LIVE, pb.PHASE_RETIRED),
        sequence=report.sequence,
        reason=report.reason,
        detail=report.detail,
        engine_name=report.engine_name,
        fetched_bytes=report.fetched_bytes,
        age_seconds=round(aged.age_seconds, 3) if aged else None,
        instance=receiver.instance,
        held_at=report.held_at or None,
        canary_version=report.canary.version or None,
    )


def phase_name(report: pb.NameReport) -> str:
    if not report.phase or report.phase not in pb.Phase.values():
        return "waiting"
    return pb.Phase.Name(report.phase).removeprefix("PHASE_").lower()


def _action_name(action: Action.ValueType) -> str | None:
    if not action or action not in Action.values():
        return None
    return Action.Name(action).removeprefix("ACTION_").lower()


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

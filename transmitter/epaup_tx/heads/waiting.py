"""Waiting for a head's followers to run what it assigns them."""

import contextlib
import logging
import time
from collections.abc import Collection

from epaup.errors import BaseMismatchError, RefusedError, UnavailableError, WaitError
from epaup.limits import LONGEST_WAIT
from epaup.status import ReceiverInfo, describe_receiver
from epaup.system.progress import Progress
from epaup.system.retry import retry
from epaup.transport.connection import Connection
from epaup.transport.origin import Origin
from epaup.trust.rules import TrustedHead, claimed_sequence
from epaup_proto.v1.transmitter_pb2 import FleetStatus
from epaup_proto.v1.trust_pb2 import Action

log = logging.getLogger("epaup.publisher")

_WIDEN = "publish it again with a larger --canary, or with --of requests"


def warn_of_unreached_canary(head: TrustedHead, followers: Collection[str]) -> None:
    """For a publisher that does not wait. Each receiver's lot is drawn from its id."""
    if head.body.action != Action.ACTION_CANARY or head.body.canary_of_requests:
        return
    if not any(map(head.draws_canary, followers)):
        log.warning("%s; %s", _unreached(head, len(followers)), _WIDEN)


def wait_for_fleet(
    origin: Origin,
    head: TrustedHead,
    followers: Collection[str],
    timeout: float,
    progress: Progress,
) -> tuple[ReceiverInfo, ...]:
    """Fails on a refusal, on a timeout, or if no receiver runs it. The head stands in every case."""
    wait = _Wait(origin, head, followers, min(timeout, LONGEST_WAIT), progress)
    if not followers:
        raise wait.no_follower(wait.last_status())
    try:
        # The transmitter may be restarting.
        return retry(wait.watch, min(timeout, LONGEST_WAIT), longest_pause=0.2)
    except UnavailableError:
        raise WaitError(
            f"{wait.published}, but after {timeout:g} s {wait.delay}",
            f"see `epaup-tx status {head.body.name}`",
        ) from None


class _Wait:
    """A follower counts while it is returning, and once seen connected, until it stops on purpose."""

    def __init__(
        self,
        origin: Origin,
        head: TrustedHead,
        followers: Collection[str],
        timeout: float,
        progress: Progress,
    ) -> None:
        self.published = f"head {head.body.sequence} of {head.body.name!r} is published"
        self.delay = "no receiver answered"
        self._origin = origin
        self._head = head
        self._ids = set(followers)
        self._deadline = time.monotonic() + timeout
        self._progress = progress
        self._seen_connected: set[tuple[str, str]] = set()

    def watch(self) -> tuple[ReceiverInfo, ...]:
        """Raises UnavailableError if the statuses end first."""
        left = max(0.0, self._deadline - time.monotonic())
        with contextlib.closing(self._origin.watch_status(self._head.body.name, left)) as statuses:
            for status in statuses:
                arrived = self._judge(status)
                if arrived:
                    return arrived
        raise UnavailableError("the time is up")

    def last_status(self) -> FleetStatus:
        with contextlib.suppress(UnavailableError):
            return self._origin.status(self._head.body.name)
        return FleetStatus()

    def no_follower(self, status: FleetStatus) -> WaitError:
        problem = f"{self.published}, but no receiver is following that name"
        away = [r.label for r in status.receivers if not r.connected]
        if not isinstance(self._origin, Connection):
            hint = "start `epaup-tx serve` and `epaup-rx serve`, and it goes live"
        elif away:
            others = f" and {len(away) - 1} more" if away[1:] else ""
            problem += f": {away[0]}{others} did, and went away"
            hint = f"it goes live when one is back; see `epaup-tx status {self._head.body.name}`"
        else:
            hint = "start `epaup-rx serve`, and it goes live"
        return WaitError(problem, hint)

    def _judge(self, status: FleetStatus) -> tuple[ReceiverInfo, ...]:
        """The followers, once all have arrived. Until then, nothing."""
        newest = max((claimed_sequence(named.head) for named in status.state.heads), default=0)
        # A receiver may skip this head for a later one. One that is past them all refuses both.
        since = range(self._head.body.sequence, newest + 1)
        receivers = [r for r in self._followers(status) if r.held_at is None]
        other_base = [r for r in receivers if r.state == "other_base" and r.sequence in since]
        counted = [r for r in receivers if r.state != "other_base" or r.sequence not in since]
        late = [r for r in counted if not self._has_arrived(r, since)]
        self._progress("waiting for receivers", len(counted) - len(late), len(counted))
        for receiver in late:
            if receiver.state == "refused" and receiver.sequence in since:
                raise RefusedError(
                    f"{self.published}, but {receiver.label} refused it", receiver.reason
                )
        if late:
            self.delay = f"{len(late)} of {len(counted)} do not run it: {_cause(late[0])}"
            return ()
        if other_base and not counted:
            raise BaseMismatchError(
                f"{self.published}, but no receiver that follows it has its base model",
                other_base[0].reason,
            )
        if not counted:
            raise self.no_follower(status)
        if newest == self._head.body.sequence:
            self._check_canary(counted)
        return tuple(counted)

    def _followers(self, status: FleetStatus) -> list[ReceiverInfo]:
        found = []
        for receiver in status.receivers:
            if receiver.id not in self._ids or receiver.has_stopped:
                continue
            key = receiver.id, receiver.instance
            if receiver.connected:
                self._seen_connected.add(key)
            if receiver.returning or key in self._seen_connected:
                report = next(iter(receiver.reports), None)
                found.append(describe_receiver(receiver, report, self._head))
        return found

    def _has_arrived(self, receiver: ReceiverInfo, since: range) -> bool:
        if receiver.sequence not in since:
            return False
        # A cache tests a new head at once, but may have had to make room again since.
        if receiver.state in ("live", "retired", "on_request"):
            return True
        # It runs what this head assigns, and is at work on a later one, or has refused that.
        is_past = receiver.sequence > self._head.body.sequence
        return is_past and receiver.version == receiver.assigned_version

    def _check_canary(self, receivers: list[ReceiverInfo]) -> None:
        body = self._head.body
        if body.action != Action.ACTION_CANARY:
            return
        if body.canary_of_requests:
            if all(r.state == "live" and not r.canary_version for r in receivers):
                raise WaitError(
                    f"{self.published}, but no receiver gives its canary any requests",
                    "upgrade the receivers, or publish it again with --of receivers",
                )
        elif all(r.assigned_version != body.canary.version for r in receivers):
            raise WaitError(
                f"{self.published}, but {_unreached(self._head, len(receivers))}", _WIDEN
            )


def _unreached(head: TrustedHead, followers: int) -> str:
    return (
        f"the canary reached no receiver: none of the {followers} following is in its share of "
        f"{100 * head.body.canary_share:g}%"
    )


def _cause(receiver: ReceiverInfo) -> str:
    state = receiver.state if receiver.connected else "disconnected"
    if state == "on_request":  # It has yet to say anything of this head.
        state = "waiting"
    reason = f" ({receiver.reason})" if receiver.reason else ""
    return f"{receiver.label} is {state}{reason}"

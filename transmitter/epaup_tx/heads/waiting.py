"""Waiting for a head's followers to run what it assigns them."""

import contextlib
import time
from collections.abc import Collection

from epaup.errors import RefusedError, UnavailableError, WaitError
from epaup.limits import LONGEST_WAIT
from epaup.status import ReceiverInfo, describe_receiver
from epaup.system.progress import Progress
from epaup.transport.origin import Origin
from epaup.trust.rules import TrustedHead, claimed_sequence
from epaup_proto.v1.transmitter_pb2 import FleetStatus


def wait_for_fleet(
    origin: Origin,
    head: TrustedHead,
    followers: Collection[str],
    timeout: float,
    progress: Progress,
) -> tuple[ReceiverInfo, ...]:
    """Fails on a refusal, a timeout or no follower. The head stands in every case."""
    name, sequence = head.body.name, head.body.sequence
    done = f"head {sequence} of {name!r} is published"
    if not followers:
        raise WaitError(
            f"{done}, but no receiver is following that name",
            "start `epaup-tx serve` and `epaup-rx serve`, and it goes live",
        )
    deadline, fault = time.monotonic() + min(timeout, LONGEST_WAIT), "no receiver answered"
    while (left := deadline - time.monotonic()) > 0:
        try:
            with contextlib.closing(origin.watch_status(name, left)) as statuses:
                for status in statuses:
                    receivers, late = _sort_out(status, head, set(followers))
                    progress("waiting for receivers", len(receivers) - len(late), len(followers))
                    for receiver in late:
                        if receiver.state == "refused" and receiver.sequence == sequence:
                            raise RefusedError(
                                f"{done}, but {receiver.label} refused it", receiver.reason
                            )
                    if not late and len(receivers) == len(followers):
                        return receivers
                    if late:
                        fault = f"{len(late)} of {len(followers)} do not run it: {_excuse(late[0])}"
        except UnavailableError:
            time.sleep(min(0.2, left))  # The transmitter may be restarting.
    raise WaitError(f"{done}, but after {timeout:g} s {fault}", f"see `epaup-tx status {name}`")


def _sort_out(
    status: FleetStatus, head: TrustedHead, ids: set[str]
) -> tuple[tuple[ReceiverInfo, ...], list[ReceiverInfo]]:
    """The followers, and those of them that run neither this head nor one that came after."""
    newest = max((claimed_sequence(named.head) for named in status.state.heads), default=0)
    receivers = tuple(
        describe_receiver(receiver, next(iter(receiver.reports), None), head)
        for receiver in status.receivers
        if receiver.id in ids
    )
    return receivers, [
        receiver
        for receiver in receivers
        if receiver.state not in ("live", "retired")
        or not head.body.sequence <= receiver.sequence <= newest
    ]


def _excuse(receiver: ReceiverInfo) -> str:
    state = receiver.state if receiver.connected else "disconnected"
    return f"{receiver.label} is {state}" + (f" ({receiver.reason})" if receiver.reason else "")

"""Waiting for a head's followers to run what it assigns them."""

import contextlib
import time
from collections.abc import Collection

from epaup.errors import RefusedError, UnavailableError, WaitError
from epaup.origin import Origin
from epaup.progress import Progress
from epaup.status import ReceiverInfo, describe_receiver
from epaup.trust import TrustedHead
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
    deadline, fault = time.monotonic() + timeout, "no receiver answered"
    while (left := deadline - time.monotonic()) > 0:
        try:
            with contextlib.closing(origin.watch_status(name, left)) as statuses:
                for status in statuses:
                    receivers = _followers(status, head, set(followers))
                    late = [r for r in receivers if not _has_arrived(r, sequence)]
                    progress("waiting for receivers", len(receivers) - len(late), len(followers))
                    for receiver in late:
                        if receiver.state == "refused" and receiver.sequence >= sequence:
                            raise RefusedError(
                                f"{done}, but {receiver.label} refused it", receiver.reason
                            )
                    if not late and len(receivers) == len(followers):
                        return receivers
                    if late:
                        fault = f"{len(late)} of {len(followers)} receivers do not run it: {_excuse(late[0])}"
        except UnavailableError:
            time.sleep(min(0.2, left))  # The transmitter may be restarting.
    raise WaitError(f"{done}, but after {timeout:g} s {fault}", f"see `epaup-tx status {name}`")


def _followers(status: FleetStatus, head: TrustedHead, ids: set[str]) -> tuple[ReceiverInfo, ...]:
    return tuple(
        describe_receiver(receiver, next(iter(receiver.reports), None), head)
        for receiver in status.receivers
        if receiver.id in ids
    )


def _has_arrived(receiver: ReceiverInfo, sequence: int) -> bool:
    """A receiver that has gone on to a later head is not waited for."""
    return receiver.current or (
        receiver.sequence > sequence and receiver.state in ("live", "retired")
    )


def _excuse(receiver: ReceiverInfo) -> str:
    state = receiver.state if receiver.connected else "disconnected"
    return f"{receiver.label} is {state}" + (f" ({receiver.reason})" if receiver.reason else "")

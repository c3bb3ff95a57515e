"""The verbs that read a name's heads, or sign a new one over releases that exist."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from epaup.terminal import InviteOption, JsonOption, count, print_json, print_table
from epaup_tx.cli.options import Key, Name, Timeout, Wait

if TYPE_CHECKING:
    from epaup.status import HeadInfo, NameStatus


def list_(
    pattern: Annotated[
        str, Argument(metavar="[PATTERN]", help="A name, or a prefix and '*'.")
    ] = "*",
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the published names."""
    from epaup_tx.signer import Signer

    with Signer(invite=invite) as client:
        heads = client.list(pattern)
    _print_heads("NAME", [head.name for head in heads], heads, as_json)


def history(
    name: Name,
    limit: Annotated[
        int, Option(metavar="N", min=1, max=100_000, help="How many heads to show.")
    ] = 50,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who signed what for a name, and when."""
    from epaup_tx.signer import Signer

    with Signer(invite=invite) as client:
        heads = client.history(name, limit)
    _print_heads("HEAD", [head.sequence or "-" for head in heads], heads, as_json)


def rollback(
    name: Name,
    to: Annotated[
        int | None,
        Option(metavar="VERSION", help="Default: the version before, or end the canary."),
    ] = None,
    wait: Wait = False,
    timeout: Timeout = 60,
    key: Key = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Go back to an earlier version."""
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite, key=key) as publisher:
        _print_moved(publisher.rollback(name, to, wait=wait, timeout=timeout), as_json)


def promote(
    name: Name,
    wait: Wait = False,
    timeout: Timeout = 60,
    key: Key = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a name's canary to the whole fleet."""
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite, key=key) as publisher:
        _print_moved(publisher.promote(name, wait=wait, timeout=timeout), as_json)


def retire(
    name: Name,
    wait: Wait = False,
    timeout: Timeout = 60,
    key: Key = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take a name out of service everywhere."""
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite, key=key) as publisher:
        _print_moved(publisher.retire(name, wait=wait, timeout=timeout), as_json)


def describe(head: HeadInfo) -> str:
    if head.problem:
        return f"not verified: {head.problem}"
    canary = (
        f", canary {head.canary_version} for {100 * head.canary_share:g}%"
        if head.canary_version
        else ""
    )
    expiry = f", until {head.expires_at}" if head.expires_at else ""
    return f"version {head.version}{canary}{expiry}" if head.version else "retired"


def _print_heads(
    title: str, keys: list[str] | list[int | str], heads: list[HeadInfo], as_json: bool
) -> None:
    if as_json:
        print_json(heads)
        return
    rows = [
        (
            key,
            describe(head),
            (head.digest or "-")[:12],
            head.signed_by or "-",
            head.signed_at or "-",
        )
        for key, head in zip(keys, heads, strict=True)
    ]
    print_table([title, "RUNS", "DIGEST", "SIGNED BY", "WHEN"], rows)


def _print_moved(status: NameStatus, as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    arrived = f", on {count(len(status.receivers), 'receiver')}" if status.receivers else ""
    print(f"{status.name} is now {describe(status)}{arrived}")

"""The verbs that read a name's heads, or sign a new one over releases that exist."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from click import IntRange, argument, command, option

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import count, print_json, print_table
from epaup_tx.cli.options import open_client, signing_options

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
    _print_heads("NAME", [head.name for head in heads], heads, as_json)


@command()
@argument("name")
@option(
    "--limit", type=IntRange(1, 100_000), default=50, metavar="N", help="How many heads to show."
)
@invite_option
@json_option
def history(name: str, limit: int, invite: Path | None, as_json: bool) -> None:
    """Show who signed what for a name, and when."""
    with open_client(invite) as client:
        heads = client.history(name, limit)
    _print_heads("HEAD", [head.sequence or "-" for head in heads], heads, as_json)


@command()
@argument("name")
@option("--to", type=int, metavar="VERSION", help="Default: the version before, or end the canary.")
@signing_options
def rollback(
    name: str,
    to: int | None,
    wait: bool,
    timeout: float,
    key: Path | None,
    invite: Path | None,
    as_json: bool,
) -> None:
    """Go back to an earlier version."""
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite, key=key) as publisher:
        _print_moved(publisher.rollback(name, to, wait=wait, timeout=timeout), as_json)


@command()
@argument("name")
@signing_options
def promote(
    name: str, wait: bool, timeout: float, key: Path | None, invite: Path | None, as_json: bool
) -> None:
    """Give a name's canary to the whole fleet."""
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite, key=key) as publisher:
        _print_moved(publisher.promote(name, wait=wait, timeout=timeout), as_json)


@command()
@argument("name")
@signing_options
def retire(
    name: str, wait: bool, timeout: float, key: Path | None, invite: Path | None, as_json: bool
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

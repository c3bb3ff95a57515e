"""The `publish` verb."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command, option

from epaup.cli.command import PATH, invite_option, json_option
from epaup.cli.terminal import count, print_json, printable, progress_bar
from epaup.errors import InputError
from epaup.system.progress import format_bytes
from epaup.trust.labels import parse_labels
from epaup_tx.cli.options import base_option, key_option, name_option, timeout_option, wait_option
from epaup_tx.cli.several import do_each

if TYPE_CHECKING:
    from epaup_tx.publisher import Published


@command(short_help="Sign an adapter and send it to the fleet.")
@argument("adapters", nargs=-1, required=True, metavar="ADAPTER...")
@name_option
@base_option
@wait_option
@timeout_option
@option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Also ship the folder's files that match: 'extra/*.json'.",
)
@option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", help="Sign a note with it: step=120."
)
@option("--reason", default="", metavar="TEXT", help="Why it is published, for the history.")
@option("--canary", metavar="SHARE", help="Give it only to a share of the fleet: 10%.")
@option(
    "--of", metavar="WHAT", help="What that is a share of: receivers (the default) or requests."
)
@option("--expires", metavar="TIME", help="How long receivers may accept it: 12h.")
@option("--dtype", metavar="TYPE", help="Cast to bfloat16, float16 or float32.")
@option("--rank", type=int, metavar="R", help="Cut every layer to this rank at most.")
@option("--max-error", type=float, metavar="E", help="Shrink it within this relative error: 0.01.")
@option("--max-size", metavar="SIZE", help="Shrink it to this size on the wire: 2MB.")
@option(
    "--project", type=int, metavar="K", help="Project it onto the embedding's top K directions."
)
@option(
    "--check",
    type=PATH,
    metavar="FILE",
    help="Prompts on which to compare the reduced adapter with the original.",
)
@option(
    "--max-kl",
    type=float,
    metavar="KL",
    help="The divergence above which --check stops. Default: 0.01.",
)
@key_option
@invite_option
@json_option
def publish(
    adapters: tuple[str, ...],
    name: str | None,
    base: str | None,
    wait: bool,
    timeout: float,
    include: tuple[str, ...],
    labels: tuple[str, ...],
    reason: str,
    canary: str | None,
    of: str | None,
    expires: str | None,
    dtype: str | None,
    rank: int | None,
    max_error: float | None,
    max_size: str | None,
    project: int | None,
    check: Path | None,
    max_kl: float | None,
    key: Path | None,
    invite: Path | None,
    as_json: bool,
) -> None:
    """Sign an adapter and send it to the fleet, byte for byte unless asked to shrink it.

    ADAPTER is a folder, a LoRA file, a Hub id or an s3:// URL. NAME@VERSION copies that version
    to --name, with its digest unchanged. Several adapters are each published under their own name.
    """
    if name is not None and len(adapters) > 1:
        raise InputError(
            f"--name is for one adapter, and {len(adapters):,} were given",
            "leave it out, and each is named after its folder",
        )
    if max_kl is not None and not check:
        raise InputError("--max-kl needs prompts to measure on", "give them with --check FILE")
    from epaup_tx.publisher import Publisher
    from epaup_tx.reduce.budget import Budget

    budget = Budget(project=project, rank=rank, max_error=max_error, max_size=max_size, dtype=dtype)
    comparison = None
    if check:
        from epaup_tx.reduce.check import Check

        comparison = Check(check) if max_kl is None else Check(check, max_kl)
    with Publisher(invite=invite, key=key) as publisher:
        send = functools.partial(
            publisher.publish,
            name=name,
            base=base,
            include=include,
            budget=budget,
            check=comparison,
            canary=canary,
            of=of,
            expires=expires,
            labels=parse_labels(labels),
            reason=reason,
            wait=wait,
            timeout=timeout,
        )
        if len(adapters) > 1:
            do_each(adapters, "publishing", send, _in_one_line, as_json)
            return
        with progress_bar() as progress:
            published = send(adapters[0], progress=progress)
    if as_json:
        print_json(published)
    else:
        print_published(published)


def print_published(published: Published) -> None:
    print(_headline(published))
    if published.unchanged and not published.receivers:
        return
    for note in _notes(published):
        print(f"  {printable(note)}")


def _in_one_line(published: Published) -> str:
    return "; ".join([_headline(published), *([] if published.unchanged else _notes(published))])


def _headline(published: Published) -> str:
    version = f"{published.name}@{published.version}"
    if published.unchanged:
        return f"{version} already has this content, so nothing was published"
    if published.canary_share:
        version += f" as a canary for {100 * published.canary_share:g}% of {published.canary_of}"
    size, to_send = format_bytes(published.size_bytes), format_bytes(published.wire_bytes)
    return f"published {version}: {size}, {to_send} to send"


def _notes(published: Published) -> list[str]:
    notes = list(published.changes)
    if published.error:
        notes.append(f"relative error {published.error:.3g}")
    if published.kl is not None:
        notes.append(f"KL divergence {published.kl:.3g}")
    if published.left_behind:
        notes.append(f"left behind: {', '.join(published.left_behind)}")
    took = f"{published.seconds:.2f} s"
    live = sum(published.version in (r.version, r.canary_version) for r in published.receivers)
    if published.receivers:
        fetched = format_bytes(sum(receiver.fetched_bytes for receiver in published.receivers))
        notes.append(f"live on {count(live, 'receiver')} in {took} ({fetched} fetched)")
    else:
        notes.append(f"{count(published.followers, 'receiver')} following; took {took}")
    return notes

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from epaup.progress import format_bytes
from epaup.terminal import InviteOption, JsonOption, count, print_json, printable, progress_bar
from epaup_tx.cli.options import Key, Timeout, Wait

if TYPE_CHECKING:
    from epaup_tx.publisher import Published


def publish(
    source: Annotated[str, Argument(metavar="ADAPTER", help="A folder, a LoRA file, or a Hub id.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: made from the folder's.")
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The base model, if the adapter's config has it wrong."),
    ] = None,
    wait: Wait = False,
    timeout: Timeout = 60,
    canary: Annotated[
        str | None, Option(metavar="SHARE", help="Give it only to a share of the fleet: 10%.")
    ] = None,
    expires: Annotated[
        str | None, Option(metavar="TIME", help="How long receivers may accept it: 12h.")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Cast to bfloat16, float16 or float32.")
    ] = None,
    rank: Annotated[
        int | None, Option(metavar="R", help="Cut every layer to this rank at most.")
    ] = None,
    max_error: Annotated[
        float | None, Option(metavar="E", help="Shrink it within this relative error: 0.01.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Shrink it to this size on the wire: 2MB.")
    ] = None,
    project: Annotated[
        int | None, Option(metavar="K", help="Project it onto the embedding's top K directions.")
    ] = None,
    check: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Prompts on which to compare the reduced adapter with the original.",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(metavar="KL", help="The divergence above which --check stops. Default: 0.01."),
    ] = None,
    key: Key = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sign an adapter and send it to the fleet, byte for byte unless asked to shrink it."""
    from epaup_tx.factor import Budget
    from epaup_tx.publisher import Publisher

    budget = Budget(project=project, rank=rank, max_error=max_error, max_size=max_size, dtype=dtype)
    comparison = None
    if check:
        from epaup_tx.check import Check

        comparison = Check(check) if max_kl is None else Check(check, max_kl)
    with Publisher(invite=invite, key=key) as publisher, progress_bar() as progress:
        published = publisher.publish(
            source,
            name,
            base=base,
            budget=budget,
            check=comparison,
            canary=canary,
            expires=expires,
            wait=wait,
            timeout=timeout,
            progress=progress,
        )
    if as_json:
        print_json(published)
    else:
        print_published(published)


def print_published(published: Published) -> None:
    label = f"{published.name}@{published.version}"
    if published.unchanged:
        print(f"{label} already has this content, so nothing was published")
        if not published.receivers:
            return
    else:
        canary = (
            f" as a canary for {100 * published.canary_share:g}%" if published.canary_share else ""
        )
        sizes = (
            f"{format_bytes(published.size_bytes)}, {format_bytes(published.wire_bytes)} to send"
        )
        print(f"published {label}{canary}: {sizes}")
    notes = list(published.changes)
    if published.error:
        notes.append(f"relative error {published.error:.3g}")
    if published.kl is not None:
        notes.append(f"KL divergence {published.kl:.3g}")
    if published.left_behind:
        notes.append(f"left behind: {', '.join(published.left_behind)}")
    live = sum(receiver.version == published.version for receiver in published.receivers)
    if published.receivers and published.canary_share and not live:
        notes.append(
            f"that share holds none of the {count(published.followers, 'receiver')}; publish again with more"
        )
    elif published.receivers:
        sent = format_bytes(sum(receiver.fetched_bytes for receiver in published.receivers))
        notes.append(
            f"live on {count(live, 'receiver')} in {published.seconds:.2f} s ({sent} fetched)"
        )
    else:
        notes.append(
            f"{count(published.followers, 'receiver')} following; took {published.seconds:.2f} s"
        )
    for note in notes:
        print(f"  {printable(note)}")

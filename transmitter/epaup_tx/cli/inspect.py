from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import print_json, print_table, progress_bar, wrapped
from epaup.system.progress import format_bytes
from epaup_tx.cli.options import base_option

if TYPE_CHECKING:
    from epaup_tx.inspection import Inspection, LayerKind, Option


@command(short_help="Show what an adapter holds, and how small it could be.")
@argument("adapter")
@base_option
@invite_option
@json_option
def inspect(adapter: str, base: str | None, invite: Path | None, as_json: bool) -> None:
    """Show an adapter's form, spectra, size against error, and the engines that serve it.

    ADAPTER is a folder, a file, a Hub id, an s3:// URL, or a published NAME[@VERSION].
    """
    from epaup_tx import inspection

    with progress_bar() as progress:
        found = inspection.inspect(
            adapter, base, invite=invite, progress=progress, list_layers=as_json
        )
    if as_json:
        print_json(found)
    else:
        _print_facts(found)
        _print_tables(found)


def _print_facts(found: Inspection) -> None:
    facts = {
        "name": found.name,
        "base": found.base or "unknown",
        "form": ", ".join([found.form, *found.features]),
        "tensors": f"{found.tensors:,} in {', '.join(found.dtypes)}",
        "ships": f"{', '.join(found.files)} ({format_bytes(sum(found.files.values()))})",
        "changes": "; ".join(found.changes),
        "left behind": ", ".join(found.left_behind),
    }
    if found.not_factored:
        facts["budgets"] = f"none apply: {found.not_factored}"
    for label, fact in facts.items():
        if fact:
            print("\n".join(wrapped(fact, label.ljust(13), " " * 13)))


def _print_tables(found: Inspection) -> None:
    size = sum(found.files.values())
    if found.kinds:
        print()
        header = ("LAYERS", "COUNT", "RANK", "ENERGY", "RANK FOR 90%", "SPECTRUM")
        print_table(header, [_kind_row(kind) for kind in found.kinds])
        if found.kinds[0].estimated:
            print("These are from a sample of each kind's layers. --json factors every layer.")
    print()
    rows = [_option_row(option, size) for option in found.options]
    print_table(("PUBLISH WITH", "ERROR", "ON THE WIRE", "SMALLER"), rows)
    if found.engines:
        print()
        print_table(("ENGINE", "VERDICT"), list(found.engines.items()))


def _kind_row(kind: LayerKind) -> tuple[object, ...]:
    ranks = ", ".join(map(str, kind.ranks))
    spectrum = " ".join(f"{value:.2f}" for value in kind.spectrum[:8])
    energy = f"about {kind.energy_share:.0%}" if kind.estimated else f"{kind.energy_share:.1%}"
    rank_for_90 = _about(str(kind.rank_for_90_percent), kind.estimated)
    return kind.name, kind.count, ranks, energy, rank_for_90, spectrum


def _option_row(option: Option, size: int) -> tuple[str, ...]:
    flags = option.flags or "(as it is)"
    error = _about(f"{option.error:.3g}", option.estimated and bool(option.flags))
    sent = _about(format_bytes(option.wire_bytes), option.estimated)
    return flags, error, sent, f"{size / option.wire_bytes:.1f}x"


def _about(figure: str, estimated: bool) -> str:
    return f"about {figure}" if estimated else figure

from pathlib import Path

from click import argument, command

from epaup.cli.command import invite_option, json_option
from epaup.cli.terminal import print_json, print_table, progress_bar, wrapped
from epaup.system.progress import format_bytes
from epaup_tx.cli.options import base_option


@command(short_help="Show what an adapter holds, and how small it could be.")
@argument("adapter")
@base_option
@invite_option
@json_option
def inspect(adapter: str, base: str | None, invite: Path | None, as_json: bool) -> None:
    """Show an adapter's form, spectra, size against error, and the engines that serve it.

    ADAPTER is a folder, a file, a Hub id, or a published NAME[@VERSION].
    """
    from epaup_tx import inspection

    with progress_bar() as progress:
        found = inspection.inspect(adapter, base, invite=invite, progress=progress)
    if as_json:
        print_json(found)
        return
    size = sum(found.files.values())
    facts = {
        "name": found.name,
        "base": found.base or "unknown",
        "form": ", ".join([found.form, *found.features]),
        "tensors": f"{found.tensors:,} in {', '.join(found.dtypes)}",
        "ships": f"{', '.join(found.files)} ({format_bytes(size)})",
        "changes": "; ".join(found.changes),
        "left behind": ", ".join(found.left_behind),
        "budgets": found.not_factored and f"none apply: {found.not_factored}",
    }
    for label, fact in facts.items():
        if fact:
            print("\n".join(wrapped(fact, label.ljust(13), " " * 13)))
    layers = [
        (
            kind.name,
            kind.count,
            ", ".join(map(str, kind.ranks)),
            f"{kind.energy_share:.1%}",
            kind.rank_for_90_percent,
            " ".join(f"{value:.2f}" for value in kind.spectrum[:8]),
        )
        for kind in found.kinds
    ]
    options = [
        (
            option.flags or "(as it is)",
            f"{option.error:.3g}",
            "about " * option.estimated + format_bytes(option.wire_bytes),
            f"{size / option.wire_bytes:.1f}x",
        )
        for option in found.options
    ]
    for header, rows in (
        (("LAYERS", "COUNT", "RANK", "ENERGY", "RANK FOR 90%", "SPECTRUM"), layers),
        (("PUBLISH WITH", "ERROR", "ON THE WIRE", "SMALLER"), options),
        (("ENGINE", "VERDICT"), list(found.engines.items())),
    ):
        if rows:
            print()
            print_table(header, rows)

"""`epaup-tx inspect`."""

import shutil
import sys
from typing import Annotated

import typer

from epaup.progress import format_bytes
from epaup.terminal import (
    InviteOption,
    JsonOption,
    print_json,
    printable,
    progress_bar,
    table_lines,
)

_SPECTRUM, _VALUE_WIDTH = "SPECTRUM", len("1.00 ")


def inspect(
    adapter: Annotated[
        str, typer.Argument(help="A folder, a file, a Hub id, or a published NAME[@VERSION].")
    ],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base, if not the one that it names.")
    ] = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an adapter's form, spectra, size against error, and the engines that serve it."""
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
            print(f"{label:<12} {printable(fact)}")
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
            format_bytes(option.wire_bytes),
            f"{size / option.wire_bytes:.1f}x",
        )
        for option in found.options
    ]
    for header, rows in (
        (("LAYERS", "COUNT", "RANK", "ENERGY", "RANK FOR 90%", _SPECTRUM), layers),
        (("PUBLISH WITH", "ERROR", "ON THE WIRE", "SMALLER"), options),
        (("ENGINE", "VERDICT"), list(found.engines.items())),
    ):
        if rows:
            print()
            print("\n".join(_fitted(table_lines(header, rows), header[-1])))


def _fitted(lines: list[str], last: str) -> list[str]:
    """On a narrow terminal, the smaller singular values give way so that rows stay whole."""
    if last != _SPECTRUM or not sys.stdout.isatty():
        return lines
    start = lines[0].index(last)
    room = shutil.get_terminal_size().columns - start
    end = start + ((room + 1) // _VALUE_WIDTH * _VALUE_WIDTH - 1 if room > len(last) else 0)
    return [line[:end].rstrip() for line in lines]

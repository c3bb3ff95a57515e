"""The verbs that look at a store without owning it."""

from pathlib import Path

from click import command

from epaup.cli.command import json_option
from epaup.cli.terminal import print_json, print_table, printable
from epaup.errors import CorruptError
from epaup_rx.cli.serve import store_option


@command()
@store_option
@json_option
def status(store: Path | None, as_json: bool) -> None:
    """Show what this machine's receiver runs, and why it does not."""
    from epaup_rx.beside import local_status

    found = local_status(store)
    if as_json:
        print_json(found)
        return
    print(f"{found.store}: {'connected' if found.connected else printable(found.fault)}")
    if found.names:
        print_table(
            ["NAME", "VERSION", "STATE", "ENGINE NAME", "NOTE"],
            [
                (n.name, n.version or "-", n.state, n.engine_name or "-", n.reason or n.detail)
                for n in found.names
            ],
        )


@command(short_help="Check the signature and bytes of each live release.")
@store_option
@json_option
def verify(store: Path | None, as_json: bool) -> None:
    """Check each live release in a store, from its signature down to its bytes."""
    from epaup_rx.beside import verify_store

    verdicts = verify_store(store)
    if as_json:
        print_json(verdicts)
    else:
        print_table(
            ["NAME", "VERSION", "RESULT"],
            [(v.name, v.version, v.problem or "ok") for v in verdicts],
        )
    if failed := sum(verdict.problem is not None for verdict in verdicts):
        raise CorruptError(
            f"{failed} of {len(verdicts)} releases failed",
            "restart the receiver, which fetches them again",
        )

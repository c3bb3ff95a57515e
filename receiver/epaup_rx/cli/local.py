"""The verbs that look at a store without owning it."""

from collections import Counter
from pathlib import Path

from click import command, option

from epaup.cli.command import json_option
from epaup.cli.terminal import print_json, print_table, printable
from epaup.errors import CorruptError
from epaup_rx.cli.serve import store_option

_MOST_ROWS = 15


@command()
@option("--all", "in_full", is_flag=True, help="List every name, however many there are.")
@store_option
@json_option
def status(in_full: bool, store: Path | None, as_json: bool) -> None:
    """Show what this machine's receiver runs, and why it does not."""
    from epaup_rx.beside import local_status

    found = local_status(store)
    if as_json:
        print_json(found)
        return
    link = "connected" if found.connected else printable(found.fault)
    print(f"{found.store}: {link}")
    listed = list(found.names)
    if len(listed) > _MOST_ROWS and not in_full:
        states = Counter(each.state.replace("_", " ") for each in listed)
        counts = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        print(f"{len(listed):,} names: {counts}; --all lists them")
        listed = [each for each in listed if each.state in ("refused", "failing")][:_MOST_ROWS]
    rows = []
    for each in listed:
        note = each.reason or each.detail
        rows.append((each.name, each.version or "-", each.state, each.engine_name or "-", note))
    if rows:
        print_table(["NAME", "VERSION", "STATE", "ENGINE NAME", "NOTE"], rows)


@command(short_help="Check the signature and bytes of each live release.")
@store_option
@json_option
def verify(store: Path | None, as_json: bool) -> None:
    """Check each live release in a store, from its signature down to its bytes."""
    from epaup_rx.beside import verify_store

    checks = verify_store(store)
    if as_json:
        print_json(checks)
    else:
        rows = [(check.name, check.version, check.problem or "ok") for check in checks]
        print_table(["NAME", "VERSION", "RESULT"], rows)
    failed = sum(check.problem is not None for check in checks)
    if failed:
        raise CorruptError(
            f"{failed} of {len(checks)} releases failed",
            "restart the receiver, which fetches them again",
        )

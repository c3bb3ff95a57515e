"""The `epaup-rx` command, and its verbs that need no daemon."""

from collections import Counter
from pathlib import Path

from click import argument, command, option

from epaup.cli.command import PATH, from_option, invite_option, json_option, mirror_option, run
from epaup.cli.terminal import print_json, print_table, printable, progress_bar
from epaup.errors import CorruptError
from epaup_rx.cli.serve import serve, store_option

_MOST_ROWS = 15


@command()
@argument("name")
@option("--store", type=PATH, metavar="DIR", help="Where releases are kept. Default: in the home.")
@option("--out", type=PATH, metavar="DIR", help="Copy its files into this folder of your own.")
@from_option
@invite_option
@mirror_option
@json_option
def pull(
    name: str,
    store: Path | None,
    out: Path | None,
    from_: str | None,
    invite: Path | None,
    mirror: str | None,
    as_json: bool,
) -> None:
    """Fetch and verify an adapter once, and print its folder.

    NAME is an adapter's name, or name@version.
    """
    from epaup.client import Client

    with Client(invite=invite, mirror=mirror, from_=from_) as client, progress_bar() as progress:
        fetched = client.pull(name, store, out=out, progress=progress)
    if as_json:
        print_json(fetched)
    else:
        print(fetched.path)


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


def main() -> None:
    jobs = {"Get adapters": [serve, pull], "Check this machine": [status, verify]}
    run("Receive signed adapters, and switch them into running models.", jobs)

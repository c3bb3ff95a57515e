"""The verb that fetches once, with no daemon."""

from pathlib import Path

from click import argument, command, option

from epaup.cli.command import PATH, from_option, invite_option, json_option, mirror_option
from epaup.cli.terminal import print_json, progress_bar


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

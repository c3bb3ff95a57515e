from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epaup.terminal import InviteOption, JsonOption, MirrorOption, print_json, progress_bar


def pull(
    name: Annotated[str, Argument(metavar="NAME", help="An adapter's name, or name@version.")],
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Where releases are kept. Default: in the home.")
    ] = None,
    invite: InviteOption = None,
    mirror: MirrorOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fetch and verify an adapter once, and print its folder."""
    from epaup.client import Client

    with Client(invite=invite, mirror=mirror) as client, progress_bar() as progress:
        fetched = client.pull(name, store, progress=progress)
    if as_json:
        print_json(fetched)
    else:
        print(fetched.path)

"""Arguments and options that several verbs share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Name = Annotated[str, Argument(metavar="NAME", help="The adapter's name.")]
Wait = Annotated[
    bool, Option("--wait", help="Return once every receiver that follows the name has acted on it.")
]
Timeout = Annotated[float, Option(metavar="SECONDS", min=0, help="How long --wait waits.")]
Key = Annotated[
    Path | None,
    Option(envvar="EPAUP_KEY", metavar="FILE", help="The publisher's key. Default: the home's."),
]
RootKey = Annotated[
    Path | None,
    Option(envvar="EPAUP_ROOT_KEY", metavar="FILE", help="The root key. Default: the home's."),
]
Keep = Annotated[
    int, Option(envvar="EPAUP_KEEP", metavar="N", help="Versions of each name to keep.")
]
Label = Annotated[str, Option(metavar="TEXT", help="What lists call it.")]

from typing import Annotated

from typer import Option

from epaup.terminal import LogJsonOption, log_to_stderr
from epaup_tx.cli.options import Keep
from epaup_tx.defaults import KEEP_VERSIONS, LISTEN


def serve(
    listen: Annotated[
        str,
        Option(
            envvar="EPAUP_TX_LISTEN",
            metavar="HOST:PORT",
            help="0.0.0.0:7443 lets other machines in.",
        ),
    ] = LISTEN,
    metrics: Annotated[
        str | None,
        Option(
            envvar="EPAUP_TX_METRICS",
            metavar="HOST:PORT",
            help="Serve /metrics, /healthz and /readyz.",
        ),
    ] = None,
    keep: Keep = KEEP_VERSIONS,
    log_json: LogJsonOption = False,
) -> None:
    """Serve adapters to receivers. The first run makes keys and a catalog in EPAUP_HOME."""
    from epaup.home import find_home
    from epaup_tx.home import Home
    from epaup_tx.service import server

    log_to_stderr(log_json)
    server.serve(Home(find_home()), listen, metrics, keep)

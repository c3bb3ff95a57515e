from typing import Annotated

from typer import Option

from epaup.terminal import LogJsonOption, become_daemon
from epaup_tx.cli.options import Keep
from epaup_tx.defaults import KEEP_VERSIONS, LISTEN

Catalog = Annotated[
    str | None,
    Option(
        envvar="EPAUP_CATALOG",
        metavar="URL",
        help="postgresql://USER@HOST/DATABASE, with any password in PGPASSWORD. Default: the home's.",
    ),
]
Blobs = Annotated[
    str | None,
    Option(
        envvar="EPAUP_BLOBS",
        metavar="URL",
        help="s3://BUCKET/PREFIX, with credentials in AWS_*, or a folder. Default: the home's.",
    ),
]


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
    catalog: Catalog = None,
    blobs: Blobs = None,
    replica: Annotated[
        bool,
        Option(
            "--replica",
            envvar="EPAUP_REPLICA",
            help="Only serve a fleet that --catalog already holds, and keep nothing in the home.",
        ),
    ] = False,
    presign: Annotated[
        bool | None,
        Option(
            envvar="EPAUP_PRESIGN",
            help="Send receivers straight to the bucket. Default: if it uses HTTPS.",
        ),
    ] = None,
    mirror_listen: Annotated[
        str | None,
        Option(
            envvar="EPAUP_MIRROR_LISTEN",
            metavar="HOST:PORT",
            help="With no bucket: where a mirror fills its cache, by signed links over plain HTTP.",
        ),
    ] = None,
    keep: Keep = KEEP_VERSIONS,
    log_json: LogJsonOption = False,
) -> None:
    """Serve adapters to receivers. The first run makes keys and a catalog in EPAUP_HOME."""
    from epaup.home import find_home
    from epaup_tx.home import Home
    from epaup_tx.service import server

    become_daemon(log_json)
    options = server.Options(listen, metrics, mirror_listen, presign, keep, replica)
    server.serve(Home(find_home()).using(catalog, blobs), options)

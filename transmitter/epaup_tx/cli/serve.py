"""The `serve` verb."""

from click import command

from epaup.cli.command import become_daemon, log_json_option, setting
from epaup_tx.cli.options import blobs_option, catalog_option
from epaup_tx.defaults import KEEP_VERSIONS, LISTEN


@command()
@setting(
    "--listen",
    envvar="EPAUP_TX_LISTEN",
    default=LISTEN,
    metavar="HOST:PORT",
    help="0.0.0.0:7443 lets other machines in.",
)
@setting(
    "--metrics",
    envvar="EPAUP_TX_METRICS",
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz.",
)
@catalog_option
@blobs_option
@setting(
    "--replica",
    is_flag=True,
    help="Only serve a fleet that --catalog already holds, and keep nothing in the home.",
)
@setting(
    "--presign/--no-presign",
    default=None,
    help="Send receivers straight to the bucket. Default: if it uses HTTPS.",
)
@setting(
    "--mirror-listen",
    metavar="HOST:PORT",
    help="With no bucket: where a mirror fills its cache, by signed links over plain HTTP.",
)
@setting(
    "--keep",
    type=int,
    metavar="N",
    help=f"Versions of each name that the fleet keeps from now on. At first {KEEP_VERSIONS}.",
)
@log_json_option
def serve(
    listen: str,
    metrics: str | None,
    catalog: str | None,
    blobs: str | None,
    replica: bool,
    presign: bool | None,
    mirror_listen: str | None,
    keep: int | None,
    log_json: bool,
) -> None:
    """Serve adapters to receivers. The first run makes keys and a catalog in EPAUP_HOME."""
    from epaup.system.home import find_home
    from epaup_tx.fleet.home import Home
    from epaup_tx.server import server

    become_daemon(log_json)
    options = server.Options(listen, metrics, mirror_listen, presign, keep, replica)
    server.serve(Home(find_home()).using(catalog, blobs), options)

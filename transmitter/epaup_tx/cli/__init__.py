"""The `epaup-tx` command."""

from epaup.terminal import new_app, run
from epaup_tx.cli import heads, invites, keys, upkeep
from epaup_tx.cli.extract import extract
from epaup_tx.cli.inspect import inspect
from epaup_tx.cli.publish import publish
from epaup_tx.cli.serve import serve
from epaup_tx.cli.status import status
from epaup_tx.cli.train import train


def main() -> None:
    app = new_app("Train, sign and send adapters to a fleet of running models.")
    for verb in (serve, publish, status, train, extract, inspect):
        app.command()(verb)
    app.command("list")(heads.list_names)
    for verb in (heads.history, heads.rollback, heads.promote, heads.retire):
        app.command()(verb)
    for verb in (
        invites.invite,
        invites.invites,
        invites.uninvite,
        upkeep.gc,
        upkeep.backup,
        upkeep.move,
        upkeep.recover,
    ):
        app.command()(verb)
    app.add_typer(keys.app, name="keys")
    run(app)

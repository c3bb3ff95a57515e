"""The `epaup-tx` command."""

from collections.abc import Callable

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
    verbs: list[Callable[..., None]] = [serve, publish, status, train, extract, inspect]
    verbs += [heads.list_, heads.history, heads.rollback, heads.promote, heads.retire]
    verbs += [invites.invite, invites.invites, invites.uninvite]
    verbs += [upkeep.gc, upkeep.backup, upkeep.recover, upkeep.move]
    for verb in verbs:
        app.command(verb.__name__.rstrip("_"))(verb)
    app.add_typer(keys.app, name="keys")
    run(app)

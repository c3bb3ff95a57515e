"""The `epaup-tx` command."""

from epaup.cli.command import run
from epaup_tx.cli import heads, invites, upkeep, versions
from epaup_tx.cli.extract import extract
from epaup_tx.cli.gateway import gateway
from epaup_tx.cli.inspect import inspect
from epaup_tx.cli.keys import keys
from epaup_tx.cli.publish import publish
from epaup_tx.cli.serve import serve
from epaup_tx.cli.status import status
from epaup_tx.cli.train import train


def main() -> None:
    verbs = [serve, gateway, publish, status, train, extract, inspect]
    verbs += [heads.list_, heads.history, heads.rollback, heads.promote, heads.retire]
    verbs += [heads.delete, versions.versions, versions.pin, versions.unpin]
    verbs += [invites.invite, invites.invites, invites.uninvite, keys]
    verbs += [upkeep.export, upkeep.gc, upkeep.backup, upkeep.recover, upkeep.move]
    run("Train, sign and send adapters to a fleet of running models.", verbs)

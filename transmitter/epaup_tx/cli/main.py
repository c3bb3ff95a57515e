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
    jobs = {
        "Start here": [serve, invites.invite, publish, status, heads.rollback],
        "Make adapters": [train, extract, inspect],
        "Send them in other ways": [gateway, upkeep.export],
        "See what is published": [heads.list_, versions.versions, heads.history],
        "Manage versions": [
            heads.promote,
            versions.pin,
            versions.unpin,
            heads.retire,
            heads.delete,
        ],
        "Control access": [invites.invites, invites.uninvite, keys],
        "Look after the transmitter": [upkeep.gc, upkeep.backup, upkeep.recover, upkeep.move],
    }
    run("Train, sign and send adapters to a fleet of running models.", jobs)

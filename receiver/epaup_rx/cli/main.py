"""The `epaup-rx` command."""

from epaup.cli.command import run
from epaup_rx.cli.local import status, verify
from epaup_rx.cli.pull import pull
from epaup_rx.cli.serve import serve


def main() -> None:
    jobs = {"Get adapters": [serve, pull], "Check this machine": [status, verify]}
    run("Receive signed adapters, and switch them into running models.", jobs)

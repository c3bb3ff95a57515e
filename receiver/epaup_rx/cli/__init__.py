"""The `epaup-rx` command."""

from epaup.terminal import new_app, run
from epaup_rx.cli.local import status, verify
from epaup_rx.cli.pull import pull
from epaup_rx.cli.serve import serve


def main() -> None:
    app = new_app("Receive signed adapters, and switch them into running models.")
    for verb in (serve, pull, status, verify):
        app.command()(verb)
    run(app)

"""Making a publisher's key, on a machine that may have no fleet yet."""

from pathlib import Path

from epaup.names import digest_of
from epaup.system.home import find_home, make_home
from epaup.trust.dsse import public_bytes
from epaup_tx.fleet.home import Home
from epaup_tx.fleet.key_files import ensure_key


def make_publisher_key(path: Path | None = None) -> tuple[str, Path]:
    """Make a key, by default the home's, unless it exists. Gives its id and its public file."""
    path = path or Home(make_home(find_home())).publisher_key
    return digest_of(public_bytes(ensure_key(path))), path.with_suffix(".pub")

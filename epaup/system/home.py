"""The folder through which the programs of one account find each other."""

import os
from pathlib import Path

from epaup.system.disk import make_folder


def find_home(home: str | os.PathLike[str] | None = None) -> Path:
    """The folder given, or EPAUP_HOME, or the user's data folder."""
    if chosen := home or os.environ.get("EPAUP_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("epaup")


def make_home(home: Path) -> Path:
    """Make the home if it is new, closed to other accounts: it holds keys and weights."""
    return make_folder(home, 0o700)

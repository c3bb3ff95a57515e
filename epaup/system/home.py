"""The folder through which the programs of one account find each other."""

import contextlib
import os
import stat
from pathlib import Path

from epaup.errors import InputError, refuse_secret
from epaup.system.disk import make_folder

_LONGEST_NAME = 255
_PRIVATE = ("keys", "transmitter", "revoked", "published", "pulled", "store", "stores", "uploads")


def given_path(path: str | os.PathLike[str]) -> Path:
    """A path from the user. A secret would become a file's name, and be in the system's errors."""
    given = Path(refuse_secret(os.fspath(path), "a path"))
    if any(len(part) > _LONGEST_NAME for part in given.parts):
        raise InputError(f"{str(given)!r:.80} is too long for a file's name", "give a path")
    return given


def find_home(home: str | os.PathLike[str] | None = None) -> Path:
    """The folder given, or EPAUP_HOME, or the user's data folder."""
    chosen = home or os.environ.get("EPAUP_HOME")
    if chosen:
        return given_path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("epaup")


def make_home(home: Path) -> Path:
    """Make the home if it is new, and close it to other accounts: it holds keys and weights."""
    if not _close(make_folder(home, 0o700)):
        # Such as a volume that belongs to root. Our folders in it are closed one by one.
        for name in _PRIVATE:
            with contextlib.suppress(OSError):  # It may be read-only.
                _close(make_folder(home / name, 0o700))
    return home


def _close(folder: Path) -> bool:
    """False if it is not ours to close: it is another's, or shared on purpose, as /tmp is."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    if not mode & 0o077:
        return True
    if mode & stat.S_ISVTX or folder.stat().st_uid != os.geteuid():
        return False
    try:
        folder.chmod(mode & ~0o077)
    except OSError:
        return False
    return True

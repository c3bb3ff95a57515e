"""From what a user typed to the adapter that they mean: a path, a Hub id or an s3:// URL."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from epaup.errors import InputError
from epaup.formats.model_names import HUB_ID
from epaup.secrecy import hide_secrets
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import snapshot
from epaup_tx.read.saved.companions import check_globs
from epaup_tx.read.saved.folder import read_folder
from epaup_tx.read.saved.locate import find_adapter
from epaup_tx.read.saved.remote import download_from_bucket, download_from_hub

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?:[^/]*@)?(?P<rest>[^?]*)")
_HUB_PAGE = re.compile(r"(hf://|https://(huggingface\.co|hf\.co)/)(?P<repo>[\w.-]+/[\w.-]+)")


def read_saved(
    source: str | os.PathLike[str],
    base: str | None,
    progress: Progress,
    include: Sequence[str] = (),
) -> Adapter:
    """Read a saved adapter. `include` holds globs for more of its folder's files to ship."""
    globs = check_globs(include)
    if isinstance(source, str) and source.startswith("s3://"):
        return _read_from_bucket(source, base, progress, globs)
    return read_folder(find_adapter(_local_path(source, globs)), base, progress, globs)


def _local_path(source: str | os.PathLike[str], globs: Sequence[str]) -> Path:
    """A path that exists wins. Only text can be a Hub id."""
    if not os.fspath(source):
        raise InputError("the adapter's path is empty", "give its folder or Hub id")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        return path
    if isinstance(source, str):
        _refuse_url(source)
        hub_id = HUB_ID.fullmatch(source)
        if hub_id and not os.path.lexists(path.parts[0]):
            return download_from_hub(hub_id["repo"], hub_id["revision"], globs)
    raise InputError(f"{path} does not exist", "give an adapter's folder or Hub id")


def _refuse_url(source: str) -> None:
    url = _URL.match(hide_secrets(source))
    if not url:
        return
    hint = "download the adapter, and give its folder"
    page = _HUB_PAGE.match(source)
    if page:
        hint = f"give its Hub id, {page['repo']}"
    # A password or a signed query stays out of the message.
    shown = f"{url['scheme']}://{url['rest']}"
    raise InputError(f"{shown} is a URL, and only s3:// URLs are read", hint)


def _read_from_bucket(
    url: str, base: str | None, progress: Progress, globs: Sequence[str]
) -> Adapter:
    """The files are held in memory, so that no copy outlives the publish."""
    with tempfile.TemporaryDirectory(prefix="epaup-") as scratch:
        copy = download_from_bucket(url, Path(scratch), globs, progress)
        try:
            adapter = read_folder(find_adapter(copy.path), base, progress, globs)
        except InputError as error:
            message, hint = (t.replace(scratch, "s3:/") for t in (error.message, error.hint))
            raise InputError(message, hint) from None
        return dataclasses.replace(
            adapter,
            files={name: snapshot(file) for name, file in adapter.files.items()},
            left_behind=tuple(sorted({*adapter.left_behind, *copy.left_behind})),
            location=adapter.location.replace(os.path.realpath(scratch), "s3:/"),
            stamps={},
        )

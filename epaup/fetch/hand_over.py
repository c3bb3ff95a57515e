"""Copying a release out of a store, into a plain folder that is the user's own."""

import shutil
from pathlib import Path

from epaup.errors import InputError
from epaup.formats.file_digests import file_matches
from epaup.formats.release import SIGNATURE_FILE, Release
from epaup.store import Store
from epaup.system import disk


def replaceable_files(folder: Path, store: Store, name: str) -> set[Path]:
    """What a folder holds, provided that it is all as one of the name's last pulls left it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder", "give a new or empty folder")
    files = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    if not files:
        return files
    ledger = store.ledger(name)
    for run in (ledger.live, ledger.previous):
        release = store.release(name, run.release) if run.release.record else None
        if release and _holds_only(folder, files, release):
            return files
    raise InputError(
        f"{folder} holds other files than an unchanged recent pull of {name!r}",
        "give a new or empty folder",
    )


def hand_over(source: Path, folder: Path, replaced: set[Path]) -> None:
    """Nothing is replaced until all is copied, so a full disk leaves the folder as it was."""
    names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    with disk.scratch_folder(disk.make_folder(folder)) as scratch:
        for name in names:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, scratch / name)
            disk.sync(scratch / name)
        for path in replaced - {folder / name for name in names}:
            path.unlink()
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)
    disk.sync(folder)


def _holds_only(folder: Path, files: set[Path], release: Release) -> bool:
    signed = {folder / file.name: file for file in release.manifest.files}
    return all(
        path in signed and file_matches(path, signed[path])
        for path in files - {folder / SIGNATURE_FILE}
    )

"""An adapter's files, and no others, brought from the Hub or from an S3 bucket."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from epaup.base.fingerprint import FINGERPRINT_FILE
from epaup.errors import InputError
from epaup.formats.base_model import download_snapshot
from epaup.limits import LIMITS, check_limit
from epaup.lora import CONFIG, WEIGHTS
from epaup.system.progress import Progress
from epaup_tx.read.e_paup.settings import FACTORS
from epaup_tx.read.foreign.pissa import CONVERTED_FOLDERS, RANDOMISED_MARK
from epaup_tx.read.foreign.swift import VISION_WEIGHTS
from epaup_tx.read.foreign.torchtune import OWN_WEIGHTS
from epaup_tx.read.saved.beside import (
    ADAPTER_AGAIN,
    TENSOR_FILES,
    TRAINERS_OWN,
    WHOLE_MODEL,
    matches,
)
from epaup_tx.read.saved.companions import COMPANION_GLOBS, MODULE_GLOBS
from epaup_tx.read.saved.locate import only_choice
from epaup_tx.read.saved.weights import INDEX, SAFE_WEIGHT_FILES, WEIGHT_FILES

if TYPE_CHECKING:
    from obstore import ObjectMeta

    from epaup.transport.s3 import Bucket

_SAFE_WEIGHTS = (FACTORS, *SAFE_WEIGHT_FILES, "adapter_model-*-of-*.safetensors")
_PICKLED_WEIGHTS = tuple(name for name in WEIGHT_FILES if name not in SAFE_WEIGHT_FILES)
_USUAL = (
    CONFIG,
    INDEX,
    FINGERPRINT_FILE,
    RANDOMISED_MARK,
    VISION_WEIGHTS,
    *_SAFE_WEIGHTS,
    *COMPANION_GLOBS,
    OWN_WEIGHTS,
    "config.json",
    *(f"{folder}/{name}" for folder in CONVERTED_FOLDERS for name in (CONFIG, WEIGHTS)),
    # sentence-transformers numbers its modules' folders, as in 1_Pooling.
    *(f"[0-9]*_*/{glob}" for glob in MODULE_GLOBS),
)
# Other files of tensors are fetched to see whether they were trained. These may be very large.
_NOT_BESIDE = ("*/*", *TRAINERS_OWN, *ADAPTER_AGAIN, *WHOLE_MODEL)
_IMAGE_LORA = "*[Ll][Oo][Rr][Aa]*.safetensors"


@dataclass(frozen=True)
class BucketCopy:
    path: Path
    left_behind: set[str]


def download_from_hub(repo: str, revision: str | None, globs: Sequence[str]) -> Path:
    usual = [*_USUAL, *_as_wildcards(globs)]
    # What is fetched only if the repository has no weights at its top.
    others = [*_PICKLED_WEIGHTS, _IMAGE_LORA, *(f"*/{pattern}" for pattern in usual)]
    try:
        folder = download_snapshot(repo, revision, usual)
        if not any(any(folder.glob(glob)) for glob in _SAFE_WEIGHTS):
            download_snapshot(repo, folder.name, others)
        top = "" if (folder / CONFIG).exists() else "*/"
        download_snapshot(
            repo,
            folder.name,
            wanted=[top + glob for glob in TENSOR_FILES],
            unwanted=[top + glob for glob in _NOT_BESIDE],
        )
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        at = f" at {revision!r}" if revision else ""
        raise InputError(
            f"{repo} is no folder here, and the Hub did not give it{at} ({type(error).__name__})",
            "check the path or id, and log in with `hf auth login` if it is private",
        ) from error
    if not folder.is_dir():
        raise InputError(f"the Hub repository {repo} holds no adapter", "check the id")
    return folder


def download_from_bucket(
    url: str, scratch: Path, globs: Sequence[str], progress: Progress
) -> BucketCopy:
    """Copy the adapter at s3://BUCKET/PREFIX to scratch/BUCKET/PREFIX, all from one save."""
    from epaup.transport.s3 import Bucket

    bucket = Bucket(url)
    label = bucket.label.rstrip("/")
    inner = _adapter_prefix(label, _listing(bucket, ""))
    objects = _listing(bucket, inner)
    wanted = _wanted(objects, globs)
    check_limit(f"bytes in {label}", sum(objects[n]["size"] for n in wanted), LIMITS.release_bytes)
    folder = scratch / _safe_path(label.removeprefix("s3://")) / inner
    for done, name in enumerate(wanted):
        progress("downloading", done, len(wanted))
        _download(bucket, objects[name]["path"], folder / _safe_path(name))
    later = _listing(bucket, inner)
    if _wanted(later, globs) != wanted or any(later[name] != objects[name] for name in wanted):
        raise InputError(
            f"{label} changed while it was read, so its files may be from two saves",
            "publish once it is fully uploaded, or upload each version to a folder of its own",
        )
    return BucketCopy(folder, _top_names(objects) - _top_names(wanted))


def _listing(bucket: "Bucket", inner: str) -> "dict[str, ObjectMeta]":
    """The objects under a folder of the bucket's prefix, by their names within that folder."""
    objects = {}
    with bucket.asking():
        for page in bucket.store.list(inner or None):
            objects.update({item["path"].removeprefix(inner): item for item in page})
            check_limit(f"objects under {bucket.label}", len(objects), LIMITS.history)
    return objects


def _adapter_prefix(label: str, names: Iterable[str]) -> str:
    """The folder, ending in a slash, that holds the adapter. Empty if it is at the top."""
    paths = [PurePosixPath(name) for name in names]
    folders = {str(path.parent) for path in paths if path.name in (CONFIG, FACTORS)}
    if "." in folders:
        return ""
    near = [folder for folder in folders if folder.count("/") < 2]
    return f"{_safe_path(only_choice(label, near))}/"


def _wanted(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    names = sorted(names)
    patterns = [*_USUAL, *_as_wildcards(globs)]
    if not any(matches(name, _SAFE_WEIGHTS) for name in names):
        patterns += _PICKLED_WEIGHTS
    beside = {n for n in names if matches(n, TENSOR_FILES) and not matches(n, _NOT_BESIDE)}
    return [name for name in names if name in beside or matches(name, patterns)]


def _download(bucket: "Bucket", key: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, bucket.asking():
        for chunk in bucket.store.get(key).stream():
            file.write(chunk)


def _safe_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{name!r} cannot be a file's name", "rename it in the bucket")
    return path


def _top_names(names: Iterable[str]) -> set[str]:
    """Files by their names, and folders with a slash."""
    return {"".join(name.partition("/")[:2]) for name in names}


def _as_wildcards(globs: Sequence[str]) -> list[str]:
    """Patterns in which * also matches a slash. They match all that the globs do, or more."""
    wildcards = [glob.replace("**/", "*") for glob in globs]
    return wildcards + [f"{wildcard}/*" for wildcard in wildcards]

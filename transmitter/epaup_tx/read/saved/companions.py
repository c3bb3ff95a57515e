"""The files that ship beside an adapter, because its own loader needs them or the user asked."""

import fnmatch
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from epaup.errors import InputError
from epaup.formats.release import SIGNATURE_FILE
from epaup.formats.safetensors import FileData, write_tensors
from epaup.limits import LIMITS, check_limit
from epaup_tx.read.files import refuse_pointer
from epaup_tx.read.saved.weights import regular_file
from epaup_tx.read.torch_tensors import unpickle

TOKENIZER_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "byte_maps.json",
    "chat_template.jinja",
    "chat_template.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "prophetnet.tokenizer",
    "qwen.tiktoken",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "target.spm",
    "target_vocab.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "vocab.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
)
PROCESSOR_FILES = (
    "audio_tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
MODULES = "modules.json"
"""sentence-transformers' list of what follows the transformer: pooling, dense layers and more."""

COMPANION_GLOBS = (
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    "additional_chat_templates/*.jinja",
    # A processor keeps each further tokenizer in a folder, such as qformer_tokenizer.
    *(f"*_tokenizer/{name}" for name in TOKENIZER_FILES),
    MODULES,
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "value_head.safetensors",  # A reward model's, from LLaMA-Factory.
    "value_head.bin",
)
# No pickle ships unasked. These loaders look first for the safetensors file that replaces one.
_AS_SAFETENSORS = {
    "value_head.bin": "value_head.safetensors",
    "pytorch_model.bin": "model.safetensors",
}
MODULE_GLOBS = ("*.json", "*.txt", "model.safetensors", "pytorch_model.bin")


def check_globs(include: Sequence[str]) -> tuple[str, ...]:
    """Globs for files inside an adapter's folder. Bare text is one glob."""
    globs = (include,) if isinstance(include, str) else tuple(include)
    check_limit("globs to include", len(globs), LIMITS.files)
    for glob in globs:
        if not _is_inside(glob):
            raise InputError(
                f"--include {glob!r} does not name files inside the adapter's folder",
                "write it from that folder, as in 'extra/*.json'",
            )
    return tuple(PurePath(glob).as_posix() for glob in globs)


def companion_paths(folder: Path) -> set[Path]:
    return {*_known(folder, COMPANION_GLOBS), *_module_files(folder)}


def included_paths(folder: Path, globs: Iterable[str]) -> set[Path]:
    """The files that the user's globs match. Each glob must match one."""
    return {path for glob in globs for path in _included(folder, glob)}


def files_as_they_are(folder: Path, paths: Collection[Path]) -> dict[str, Path]:
    """The files by their names in a release, checked but not read yet."""
    check_limit(f"files to ship from {folder}", len(paths), LIMITS.files)
    for path in sorted(paths):
        _check_place(regular_file(path), folder)
        _check_whole(path)
    return {path.relative_to(folder).as_posix(): path for path in sorted(paths)}


def read_companions(folder: Path, paths: Collection[Path]) -> dict[str, FileData]:
    """Like `files_as_they_are`, but with safetensors in place of each pickle."""
    found = files_as_they_are(folder, paths)
    files: dict[str, FileData] = {}
    for name, path in found.items():
        if path.name not in _AS_SAFETENSORS:
            files[name] = path
            continue
        safe_name = name.removesuffix(path.name) + _AS_SAFETENSORS[path.name]
        if safe_name not in found:
            files[safe_name] = write_tensors(unpickle(path))
    return files


def companions(folder: Path) -> dict[str, FileData]:
    """A folder's tokenizer, processor and sentence-transformers modules."""
    return read_companions(folder, companion_paths(folder))


def _known(folder: Path, globs: Iterable[str]) -> Iterator[Path]:
    """Unlike Path.glob, this also finds a link to a file that is gone, so that it is refused."""
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    for glob in globs:
        first, _, rest = glob.partition("/")
        if "*" not in first and first not in names:
            continue  # Most are plain names, and fnmatch would compile a pattern for each.
        for name in fnmatch.filter(names, first):
            if not rest:
                yield folder / name
            elif (folder / name).is_dir():
                yield from _known(folder / name, [rest])


def _included(folder: Path, glob: str) -> list[Path]:
    """The files that match, and all those inside a folder that matches."""
    try:
        matches = list(folder.glob(glob))
    except ValueError as error:
        raise InputError(f"--include {glob!r} is not a glob: {error}", "correct it") from None
    inside = [path for match in matches if match.is_dir() for path in match.rglob("*")]
    files = [
        path
        for path in matches + inside
        if not (path.is_dir() or _is_hidden(path, folder) or path == folder / SIGNATURE_FILE)
    ]
    if not files:
        raise InputError(
            f"--include {glob!r} matches no file in {folder}",
            "write it from that folder; hidden files never ship",
        )
    return files


def _module_files(folder: Path) -> Iterator[Path]:
    if not (folder / MODULES).is_file():
        return
    for name, kind in _listed_modules(folder / MODULES):
        if (folder / name).is_dir():
            yield from _known(folder / name, MODULE_GLOBS)
        elif not kind.endswith("Normalize"):  # Its folder may be empty, and Git then drops it.
            raise InputError(
                f"{folder / MODULES} lists {name}, which is missing",
                "copy the whole folder that sentence-transformers saved",
            )


def _listed_modules(path: Path) -> list[tuple[str, str]]:
    """The folder and the class of each module but the transformer, which is the adapter itself."""
    _check_place(path, path.parent)
    refuse_pointer(path)
    check_limit(f"bytes in {path}", path.stat().st_size, LIMITS.config_bytes)
    try:
        modules = [(entry["path"], str(entry["type"])) for entry in json.loads(path.read_bytes())]
        modules = [(name, kind) for name, kind in modules if name]
        if all(_is_inside(name) for name, _ in modules):
            return modules
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise InputError(
        f"{path} is not sentence-transformers' list of the modules inside its folder",
        "save the model again, or remove that file",
    )


def _is_inside(name: str) -> bool:
    path = PurePath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(folder).parts)


def _check_place(path: Path, folder: Path) -> None:
    """A cloned repository's link could name any file of this account, and it would be shipped."""
    target = path.resolve()
    in_hub_cache = "blobs" in (target.parent.name, target.parent.parent.name)
    is_shared_tokenizer = (
        target.name == path.name and path.name in TOKENIZER_FILES + PROCESSOR_FILES
    )
    top = folder.resolve()
    is_inside = target.is_relative_to(top) and not _is_hidden(target, top)
    if not (is_inside or in_hub_cache or is_shared_tokenizer):
        raise InputError(f"{path} is a link to {target}", "put the file itself there")


def _check_whole(path: Path) -> None:
    refuse_pointer(path)
    if path.suffix != ".json" or path.name not in TOKENIZER_FILES + PROCESSOR_FILES:
        return
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        if not file.read().rstrip().endswith((b"}", b"]")):
            raise InputError(
                f"{path} is cut short", "wait until it is fully written, or save it again"
            )

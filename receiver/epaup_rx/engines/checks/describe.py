"""What this machine can learn of an engine's base: from its files, or from its config alone."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from epaup.base.config import overridden
from epaup.base.view import BaseView, describe_saved
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, find_base
from epaup.formats.chat import CHAT_FILES, ChatFormat, as_token_ids, read_chat_format
from epaup.formats.model_names import at_revision, split_revision

log = logging.getLogger("epaup.engine")


def describe_base(
    source: str, alias: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None
) -> BaseView:
    """`source` is the path or Hub id that the server was started on.

    `revision` and `overrides` are its --revision and --hf-overrides, if it tells them.
    """
    names = tuple(dict.fromkeys((source, alias)))
    unknown = BaseView(names, overrides or {}, revisions=(revision,) if revision else ())
    folder = _find_folder(at_revision(source, revision))
    if folder is None:
        log.warning("shapes go unchecked: %s is not on this machine, nor on the Hub", source)
        return unknown
    try:
        saved = SavedModel.at(folder)
    except InputError as error:
        log.warning("the base is compared by name, and shapes go unchecked: %s", error.message)
        return unknown
    base = describe_saved(source, replace(saved, config=overridden(saved.config, overrides or {})))
    if not base.shapes:
        log.warning("shapes go unchecked: the weights of %s are not on this machine", source)
    # Without `files`, transformers is never imported, which this process may well lack.
    return replace(base, names=names, chat=_chat(folder, base), files=None)


def _find_folder(source: str) -> Path | None:
    """The model's own, or else one with its config and chat files from the Hub."""
    found = find_base(source)
    if found and (found == Path(source) or any(found.glob("*.safetensors"))):
        return found
    try:
        return _download_settings(source)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        log.debug("no config for %s: %s", source, error)
        return found


def _download_settings(source: str) -> Path:
    """File by file, since only these calls give up on a Hub that does not answer."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, revision = split_revision(source)
    folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
    for name in CHAT_FILES:
        if "*" not in name:
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, name, revision=folder.name)
    return folder


def _chat(folder: Path, base: BaseView) -> ChatFormat:
    try:
        chat = read_chat_format(folder)
    except InputError as error:
        log.warning("the base's chat template is unknown: %s", error.message)
        return ChatFormat()
    if chat.end_tokens:
        return chat
    return replace(chat, end_tokens=as_token_ids(base.text_config.get("eos_token_id")))

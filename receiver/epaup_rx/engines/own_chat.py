"""An adapter's own chat template and end tokens, on an engine that was started with the base's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.chat import ChatFormat, read_chat_format, special_token_id
from epaup.transport.inference.request import ModelRequest

_GENERATE = "/inference/v1/generate"
_TAKE_STOP_TOKENS = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
_TAKE_NO_STOP_TOKENS = ("/v1/chat/completions/batch", "/v1/messages", "/cohere/v2/chat")


@dataclass(frozen=True)
class OwnChat:
    """What an adapter has that the base is not known to have. Most have nothing."""

    label: str
    templates: Mapping[str, str] = field(default_factory=dict)
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    problem: tuple[str, str] | None = None
    """Why its chats cannot be answered as it was trained to, and what to do about it."""

    @property
    def remark(self) -> str:
        """What status adds to how the adapter is served."""
        return f"; no chats, since {self.problem[0]}" if self.problem else ""

    def refusing(self, reason: str, hint: str) -> "OwnChat":
        return replace(self, problem=self.problem or (reason, hint))

    def check(self, request: ModelRequest) -> None:
        """Raises InputError for a chat that cannot be answered as it was trained to."""
        if self.problem and _is_chat(request):
            reason, hint = self.problem
            raise InputError(
                f"{self.label} cannot chat here: {reason}", f"{hint}, or use /v1/completions"
            )

    def apply(self, request: ModelRequest) -> ModelRequest:
        """The request with the fields by which vLLM and SGLang take a template and end tokens."""
        self.check(request)
        if (self.templates or self.special_tokens) and _is_chat(request):
            request = self._with_template(request)
        if self.end_tokens:
            request = self._with_end_tokens(request)
        return request

    def _with_template(self, request: ModelRequest) -> ModelRequest:
        options = {**self.special_tokens, **_object_in(request, "chat_template_kwargs")}
        template = self.templates.get("default")
        if "tool_use" in self.templates and request.get("tools"):
            template = self.templates["tool_use"]
        if template is None:
            return request.with_fields(chat_template_kwargs=options)
        # Every route reads the option. Where there is a field too, vLLM looks at it first.
        options["chat_template"] = template
        return request.with_fields(chat_template_kwargs=options, chat_template=template)

    def _with_end_tokens(self, request: ModelRequest) -> ModelRequest:
        path = request.path.removesuffix("/render")
        if path in _TAKE_NO_STOP_TOKENS:
            raise InputError(
                f"{self.label} has end tokens of its own, which {path} cannot be given",
                "use /v1/chat/completions or /v1/responses",
            )
        if path == _GENERATE:
            sampling = _object_in(request, "sampling_params")
            return request.with_fields(sampling_params=sampling | self._stop_field(sampling))
        if path in _TAKE_STOP_TOKENS:
            return request.with_fields(**self._stop_field(request))
        return request

    def _stop_field(self, given: ModelRequest | dict[str, Any]) -> dict[str, Any]:
        theirs = given.get("stop_token_ids") or []
        if given.get("ignore_eos") or not isinstance(theirs, list):
            return {}
        return {"stop_token_ids": [*theirs, *sorted(self.end_tokens)]}


def read_own_chat(label: str, folder: Path, base: ChatFormat) -> OwnChat:
    """A file that cannot be read stops the adapter's chats, and nothing else."""
    try:
        return _compare(label, folder, base)
    except InputError as error:
        return OwnChat(label).refusing(error.message, error.hint)


def refuse_clients_template(request: ModelRequest) -> None:
    """An engine that trusts adapters' templates would run a client's too, with no limit on time."""
    options = _object_in(request, "chat_template_kwargs")
    if request.get("chat_template") or options.get("chat_template"):
        raise InputError("a request cannot bring a chat template", "publish it with the adapter")


def _compare(label: str, folder: Path, base: ChatFormat) -> OwnChat:
    chat = read_chat_format(folder)
    templates = chat.templates
    if all(_is_same(text, base.templates.get(name)) for name, text in templates.items()):
        templates = {}
    special_tokens = dict(chat.special_tokens.items() - base.special_tokens.items())
    end_tokens = set(chat.end_tokens)
    if "eos_token" in special_tokens:
        token = special_token_id(folder, special_tokens["eos_token"])
        if token is None:
            raise InputError(
                f"its files do not say which token {special_tokens['eos_token']!r} is",
                "publish it with its tokenizer.json",
            )
        end_tokens.add(token)
    return OwnChat(label, templates, special_tokens, frozenset(end_tokens - base.end_tokens))


def _is_same(template: str, other: str | None) -> bool:
    # Jinja drops the newline with which an editor ends a file.
    return other is not None and template.removesuffix("\n") == other.removesuffix("\n")


def _is_chat(request: ModelRequest) -> bool:
    if "messages" in request:
        return True
    return request.path.startswith(("/v1/responses", "/v1/systemone"))


def _object_in(request: ModelRequest, key: str) -> dict[str, Any]:
    value = request.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"{key} must be a JSON object")
    return value

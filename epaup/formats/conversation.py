"""A chat's messages, and what a chat template is given for them.

Training and serving both come through here, so that a model is asked as it was taught. The rules
are vLLM's.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from epaup.errors import InputError

Message = dict[str, Any]
"""Its content is text, or a list of parts that each hold text."""

GREETING: list[Message] = [{"role": "user", "content": "Hello"}]
MESSAGES_HINT = 'write them as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'

_TEXT_TYPES = ("text", "input_text", "output_text", None)
# transformers would take these as its own arguments.
_NOT_VARIABLES = {
    *("messages", "conversation", "conversations", "chat_template", "tools", "self"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_dict", "return_tensors"),
}


def read_messages(value: Any) -> list[Message]:
    """From OpenAI's form."""
    is_chat = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    if not (is_chat and value and all(isinstance(each.get("role"), str) for each in value)):
        raise InputError("messages must be a list of objects with a role and text", MESSAGES_HINT)
    return [_message(each) for each in value]


def read_variables(value: Any) -> dict[str, Any]:
    """From `chat_template_kwargs`."""
    if not isinstance(value, dict):
        raise InputError("chat_template_kwargs must be a JSON object")
    if taken := value.keys() & _NOT_VARIABLES:
        raise InputError(f"chat_template_kwargs cannot set {min(taken)}", "leave it out")
    return without_nulls(value)


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def decoded(name: str, value: Any) -> Any:
    """A list or an object, which a table's cell and OpenAI's API hold as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{name} must be JSON, not {value!r:.60}") from None


def as_functions(name: str, value: Any) -> list[dict[str, Any]]:
    """Tools or calls of them, each as {"type": "function", "function": ...}."""
    found = decoded(name, value)
    entries = []
    for entry in found if isinstance(found, list) else [found]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(f"each of {name} must be a function with a name")
        is_bare = function is entry
        entries.append({"type": "function", "function": entry} if is_bare else entry)
    return entries


@dataclass(frozen=True)
class Template:
    """A chat template, given messages in the form that it reads."""

    source: str
    run: Callable[[list[Message], dict[str, Any]], str]
    """Takes the messages and the template's variables. Raises InputError if it fails."""

    @classmethod
    def run_by(cls, tokenizer: Any, source: str) -> "Template":
        """For a template that is trusted to run in this process."""

        def run(messages: list[Message], variables: dict[str, Any]) -> str:
            options = {"chat_template": source, "tokenize": False}
            try:
                return str(tokenizer.apply_chat_template(messages, **options, **variables))
            except Exception as error:  # A template may fail in any way that Python can.
                raise InputError(
                    f"the chat template refuses these messages: {error!s:.300}"
                ) from None

        return cls(source, run)

    def knows(self, role: str) -> bool:
        return f'"{role}"' in self.source or f"'{role}'" in self.source

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, opened: bool
    ) -> str:
        """If `opened`, the text ends where the assistant's reply would begin."""
        if any(each["role"] == "developer" for each in messages) and not self.knows("developer"):
            messages = _with_one_system(messages)
        fitted = [self._fit(message) for message in messages]
        variables = {**variables, "add_generation_prompt": opened}
        try:
            return self.run(fitted, variables)
        except InputError:
            if not any("tool_calls" in message for message in fitted):
                raise
        return self.run([_with_text_arguments(message) for message in fitted], variables)

    def _fit(self, message: Message) -> Message:
        content, text = message["content"], text_of(message)
        is_listed = isinstance(content, list) or (not content and "tool_calls" in message)
        # Some templates read parts from only these roles, and print the list for any other.
        if is_listed and message["role"] in ("user", "assistant") and self._reads_parts:
            content = content or []
        else:
            content = [_part(text)] if self._needs_parts else text
        if "reasoning_content" in message:
            message = message | {"reasoning": message["reasoning_content"]}
        return message | {"content": content}

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """A multimodal template may read only a list of parts, and drop plain text silently."""
        return "Hello" not in self._greet("Hello") and self._reads_parts

    @functools.cached_property
    def _reads_parts(self) -> bool:
        text = self._greet([_part("Hello")])
        return "Hello" in text and "'Hello'" not in text and '"Hello"' not in text

    def _greet(self, content: Any) -> str:
        try:
            return self.run([{"role": "user", "content": content}], {"add_generation_prompt": True})
        except InputError:
            return ""


def _message(given: Mapping[str, Any]) -> Message:
    """Templates expect a field that is null or unused to be absent."""
    message = without_nulls(given)
    message["content"] = _content(message.get("content", ""))
    if "reasoning" in message:
        message["reasoning_content"] = message.pop("reasoning")
    if calls := as_functions("tool_calls", message.pop("tool_calls", None) or []):
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _content(value: Any) -> str | list[dict[str, str]]:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        parts = [part if isinstance(part, dict) else _part(part) for part in value]
        if all(p.get("type") in _TEXT_TYPES and isinstance(p.get("text"), str) for p in parts):
            return [_part(part["text"]) for part in parts if part["text"]] or ""
    raise InputError("a message's content must be text, with no images, sound or other parts")


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """A template writes the arguments as JSON, so it would quote text a second time."""
    arguments = decoded("a tool call's arguments", call["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise InputError(f"a tool call's arguments must be a JSON object, not {arguments!r:.60}")
    return _with_arguments(without_nulls(call), arguments)


def _with_text_arguments(message: Message) -> Message:
    """Some of DeepSeek's templates take nothing else."""
    calls = [
        _with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_one_system(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no role of "developer", which is OpenAI's newer name."""
    texts = [text_of(each) for each in messages if each["role"] in ("system", "developer")]
    others = [each for each in messages if each["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]

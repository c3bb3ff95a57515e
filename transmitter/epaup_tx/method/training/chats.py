"""A chat as texts to learn, in which each reply follows the prompt that it would be served with.

A template may write a turn differently once others follow it, as Qwen3's drops the thinking. So
each reply is written as the last of its chat, and shares a text with the next only if that holds
it unchanged.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from epaup.errors import InputError
from epaup.formats.conversation import GREETING, Message, Template, text_of
from epaup_tx.method.training.records import Example
from epaup_tx.read.text import template_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PIECES = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)

Span = tuple[int, int]


class ChatWriter:
    def __init__(self, tokenizer: Any) -> None:
        self.ignored: set[str] = set()
        """The fields that the template leaves out."""
        self._tokenizer = tokenizer
        self._templates: dict[bool, _Format] = {}
        self._checked: set[tuple[Any, ...]] = set()

    def texts(self, example: Example) -> Iterator[tuple[str, list[Span]]]:
        """Each text, and which of its characters are learned."""
        tools = example.variables.get("tools")
        if bool(tools) not in self._templates:
            self._templates[bool(tools)] = _Format(self._tokenizer, tools)
        chat = _Chat(self._templates[bool(tools)], example.messages, example.variables)
        self._check_fields(chat, example.replies)
        text = ""
        spans: list[Span] = []
        for at in example.replies:
            prompt, reply = chat.exchange(at)
            if not prompt.startswith(text):
                yield text, spans
                spans = []
            text = prompt + reply
            spans.append((len(prompt), len(text)))
        yield text, spans

    def _check_fields(self, chat: "_Chat", replies: Sequence[int]) -> None:
        """The template leaves a field out if the text is the same without it."""
        for name in chat.variables:
            # A variable that the template names may only have been given its default.
            is_in_doubt = name == "tools" or name not in chat.format.template.source
            if is_in_doubt and self._is_new(name) and chat.without(name).is_like(chat, replies[-1]):
                self._leave_out(name, is_needed=name == "tools")
        for at, message in enumerate(chat.messages[: replies[-1] + 1]):
            role, calls = message["role"], "tool_calls" in message
            if role not in _ROLES and not chat.format.template.knows(role):
                raise InputError(
                    f"the role {role!r:.60} is not known to the base's chat template",
                    f"use {', '.join(_ROLES)}",
                )
            reply = next(each for each in replies if each >= at)
            for name in message.keys() - {"role"}:
                kind = (role, name, calls, at == 0, at == reply)
                is_needed = name == ("tool_calls" if calls else "content")
                # A template rightly drops the thinking of a reply that is only context.
                is_past = role == "assistant" and at != reply and not is_needed
                if message[name] and not is_past and self._is_new(*kind):
                    other = chat.marked(at) if name == "content" else chat.without(name, at)
                    if other.is_like(chat, reply):
                        beside = " beside tool_calls" if calls and name == "content" else ""
                        self._leave_out(f"the {role}'s {name}{beside}", is_needed)

    def _is_new(self, *kind: Any) -> bool:
        is_new = kind not in self._checked
        self._checked.add(kind)
        return is_new

    def _leave_out(self, what: str, is_needed: bool) -> None:
        if is_needed:
            raise InputError(
                f"the base's chat template leaves out {what}",
                "use a base whose template writes that, or leave it out of the data or --columns",
            )
        self.ignored.add(what)


class _Format:
    """A template, and how it ends a reply."""

    def __init__(self, tokenizer: Any, tools: Any) -> None:
        self.template: Template = template_of(tokenizer, tools)
        if not tokenizer.is_fast:
            raise InputError(
                "the base's tokenizer cannot say where in a chat each token is",
                "use a base that has a tokenizer.json, or give prompt and completion",
            )
        self.end_token: str = tokenizer.eos_token or ""
        self.added_tokens: list[str] = list(tokenizer.get_added_vocab())
        self.ending = self.end_token
        with contextlib.suppress(InputError):  # It may rightly turn down a bare greeting.
            greeted = [*GREETING, {"role": "assistant", "content": _mark(1)}]
            self.ending = self.template.render(greeted, {}, opened=False).rpartition(_mark(1))[2]


@dataclass(frozen=True)
class _Chat:
    format: _Format
    messages: Sequence[Message]
    variables: Mapping[str, Any]

    def exchange(self, at: int) -> tuple[str, str]:
        """The prompt for a reply, and the reply as the model should write it."""
        said = text_of(self.messages[at])
        try:
            prompt, reply = self._parted(at)
            # DeepSeek-R1's template cuts the thinking out of even the last reply.
            if not _holds(prompt[-100:] + reply, said):
                prompt, reply = self.marked(at)._parted(at)
                reply = reply.replace(_mark(at), said)
        except InputError:
            # A greeting that opens a chat has no prompt, but the whole chat may have its place.
            prompt, found, _ = self.marked(at).write(len(self.messages)).partition(_mark(at))
            if not found or "tool_calls" in self.messages[at]:
                raise
            reply = said + self.format.ending
        return prompt, reply if self.format.ending.strip() else reply + self._stop(at)

    def write(self, count: int, *, opened: bool = False) -> str:
        return self.format.template.render(self.messages[:count], self.variables, opened=opened)

    def marked(self, at: int) -> "_Chat":
        return self._with(at, self.messages[at] | {"content": _mark(at)})

    def without(self, name: str, at: int | None = None) -> "_Chat":
        """Without a variable, or without a field of one message."""
        fields = self.variables if at is None else self.messages[at]
        rest = {key: value for key, value in fields.items() if key != name}
        return _Chat(self.format, self.messages, rest) if at is None else self._with(at, rest)

    def is_like(self, other: "_Chat", at: int) -> bool:
        try:
            return self.exchange(at) == other.exchange(at)
        except InputError:
            return False

    def _with(self, at: int, message: Message) -> "_Chat":
        messages = [*self.messages[:at], message, *self.messages[at + 1 :]]
        return _Chat(self.format, messages, self.variables)

    def _parted(self, at: int) -> tuple[str, str]:
        if at == 0:
            raise InputError("the chat template cannot begin with the assistant's turn")
        prompt, whole = self.write(at, opened=True), self.write(at + 1)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # Mistral's template moves the system prompt, so compare only what follows the last message.
        chat = self.marked(at - 1)
        opening = chat.write(at, opened=True).rpartition(_mark(at - 1))[2]
        answered = chat.write(at + 1).rpartition(_mark(at - 1))[2]
        shared = _shared_start(opening, answered)
        return prompt.removesuffix(opening[shared:]), answered[shared:]

    def _stop(self, at: int) -> str:
        """GLM's template closes no turn. Its model stops at the token that opens the next one."""
        role = "tool" if "tool_calls" in self.messages[at] else "user"
        with contextlib.suppress(InputError):
            longer = self._with(at + 1, {"role": role, "content": _mark(at + 1)})
            before = longer.write(at + 2).rpartition(_mark(at + 1))[0]
            after = before.rpartition(self.write(at + 1)[-8:])[2]
            return next(filter(after.startswith, self.format.added_tokens), self.format.end_token)
        return self.format.end_token


def _mark(at: int) -> str:
    """Put in place of a message's text, to see where the template writes that."""
    return f"Epaup{at}Mark"


def _holds(text: str, said: str) -> bool:
    """A template may space and tag what was said in its own way."""
    return said.strip() in text or all(word in text for word in set(re.findall(r"\w+", said)))


def _shared_start(one: str, other: str) -> int:
    """It never ends inside a tag or a word."""
    pieces = [_PIECES.findall(text) for text in (one, other)]
    return sum(map(len, os.path.commonprefix(pieces)))  # noqa: RUF071 (these are no paths)

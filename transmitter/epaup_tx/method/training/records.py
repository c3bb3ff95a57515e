"""What a record asks to have learned, in the forms that TRL, LLaMA-Factory and OpenAI take.

Each field is used, or refused, or noted as ignored.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from epaup.errors import InputError
from epaup.formats.conversation import (
    MESSAGES_HINT,
    Message,
    as_functions,
    decoded,
    read_variables,
    text_of,
)
from epaup_tx.read.text import (
    CHAT_FIELDS,
    SYSTEM_FIELDS,
    chat_messages,
    checked_text,
    join_prompt,
    prompt_fields,
    reading,
    with_system,
)

_ANSWERS = ("completion", "response", "answer", "output")
_OF_CHATS = ("history", "tools", "functions", "chat_template_kwargs")
_VERDICTS = ("label", "kto_tag")
# Other trainers learn something else from a record that has one of these.
_UNSUPPORTED = {
    *("chosen", "rejected", "rejected_response", "completions"),
    *("image", "images", "video", "videos", "audio", "audios"),
    *("input_ids", "labels", "completion_mask", "assistant_masks", "loss_mask"),
    *("weight", "loss_scale", "train_detail", "training_detail"),
}
# How a message says whether it is to be learned, each with the value that means yes.
_TURN_MARKS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "step_loss_mask"), True),
    "masked": False,
}


@dataclass(frozen=True)
class Example:
    """`text` is learned as the continuation of `prompt`. A chat has neither."""

    place: str
    text: str = ""
    prompt: str = ""
    messages: Sequence[Message] = ()
    replies: Sequence[int] = ()
    """Which of the messages are learned."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, such as `tools`."""


@dataclass
class RecordReader:
    asked: Sequence[str]
    """The only fields to use, if the user chose them."""
    ignored: set[str] = field(default_factory=set)
    unwanted: int = 0
    """How many records were marked as having nothing to learn."""

    @property
    def hint(self) -> str:
        if self.asked:
            return f"--columns asks for {', '.join(self.asked)}"
        return (
            "name them text, or prompt and completion, or messages; "
            "or choose them with --columns PROMPT,COMPLETION"
        )

    def pick(self, names: Collection[str]) -> list[str]:
        """The last is learned, and those before it are its prompt. Nothing, if they make none."""
        if self.asked:
            return list(self.asked) if set(self.asked) <= set(names) else []
        system = [name for name in SYSTEM_FIELDS if name in names]
        chats = [name for name in CHAT_FIELDS if name in names]
        if chats:
            return [*system, chats[0]]
        answers = [name for name in _ANSWERS if name in names]
        prompts = prompt_fields(names) if answers else []
        if prompts != system and answers:
            return [*prompts, answers[0]]
        return [*system, "text"] if "text" in names else []

    def examples(self, records: Sequence[tuple[str, dict[str, Any]]]) -> list[Example]:
        # If some pairs have a history, those with none are chats too.
        all_chats = any(
            self._of_chats(fields) and not any(map(fields.get, CHAT_FIELDS))
            for _, fields in records
        )
        examples = []
        for place, fields in records:
            with reading(place):
                if example := self._example(place, fields, all_chats):
                    examples.append(example)
        return examples

    def _of_chats(self, fields: Mapping[str, Any]) -> list[str]:
        found = [name for name in _OF_CHATS if fields.get(name)]
        if not self.asked:
            return found
        # A column of plain text that the user chose is part of the prompt, whatever its name.
        return [n for n in found if n in self.asked and _is_structured(fields[n])]

    def _example(self, place: str, fields: dict[str, Any], all_chats: bool) -> Example | None:
        """Nothing, if the record is blank or is not to be learned."""
        unused = {name: value for name, value in fields.items() if value != ""}
        if not self.asked and (found := unused.keys() & _UNSUPPORTED):
            raise InputError(
                f"{min(found)} bears on what is learned, and train cannot honour it",
                "remove that field, or name the fields to use with --columns",
            )
        # A field called `conversation` may hold only its id or its topic.
        usable = [n for n in unused if n != "conversation" or _is_structured(unused[n])]
        names = self.pick(usable) or self.pick(unused) or self.pick(fields)
        if not names:
            raise InputError(f"its fields are {list(fields)!r:.200}", self.hint)
        of_chats = self._of_chats(fields)
        used = {name: unused.pop(name, "") for name in dict.fromkeys(names + of_chats)}
        names = [name for name in names if name not in of_chats] or names
        is_listed = any(isinstance(used[name], list | dict) for name in names if name != "text")
        is_pair = len(set(names) - set(SYSTEM_FIELDS)) > 1
        is_chat = names[-1] in CHAT_FIELDS or is_listed or (all_chats and is_pair)
        if (is_pair or is_chat) and self._is_rejected(unused):
            self.unwanted += 1
            return None
        if is_chat:
            example = self._chat(place, names, used, unused)
        else:
            example = _continuation(place, names, used)
            self.ignored |= used.keys() - set(names)
        self.ignored |= unused.keys()
        return example

    def _is_rejected(self, unused: dict[str, Any]) -> bool:
        """Data for KTO marks each answer as good or bad."""
        for name in _VERDICTS:
            verdict = str(unused.get(name, "")).strip().lower()
            if verdict in ("true", "false"):
                del unused[name]
                return verdict == "false"
            if verdict and not self.asked:
                raise InputError(
                    f"{name} is {unused[name]!r:.60}, which may or may not mark a bad answer",
                    "write true or false; or to ignore it, name the fields to use with --columns",
                )
        return False

    def _chat(
        self, place: str, names: list[str], used: dict[str, Any], unused: dict[str, Any]
    ) -> Example | None:
        *asking, last = [name for name in names[:-1] if name not in SYSTEM_FIELDS] + names[-1:]
        asking = [name for name in asking if used[name] != ""]
        options = {name: value for name, value in used.items() if name not in names}
        history = _history(options.get("history") or [])
        prompt, answer = _prompt(asking, used), _turns(last, used[last], "assistant")
        rival = next((name for name in _ANSWERS if name in unused), None)
        if rival and not self.asked and answer[-1]["role"] != "assistant":
            prompt, answer = prompt + answer, _turns(rival, unused.pop(rival), "assistant")
        if answer[: len(prompt)] == prompt:  # Data for DPO may repeat the prompt in the answer.
            answer = answer[len(prompt) :]
        turns = [*history, *prompt, *answer]
        messages = with_system(turns, used)
        if text_of(messages[0]) != join_prompt([n for n in names if n in SYSTEM_FIELDS], used):
            self.ignored |= {name for name in SYSTEM_FIELDS if used.get(name)}
        if not any(_is_reply(message) for message in answer):
            raise InputError("there is no reply of the assistant to learn", MESSAGES_HINT)
        # TRL learns no reply within a prompt, and LLaMA-Factory learns those of a history.
        prompt_end = len(messages) - len(answer)
        within_prompt = range(prompt_end - len(prompt), prompt_end)
        marked = [_take_mark(message) for message in messages]
        replies = [at for at, learned in enumerate(marked) if learned and at not in within_prompt]
        if not replies:
            self.unwanted += 1
            return None
        variables = read_variables(
            decoded("chat_template_kwargs", options.get("chat_template_kwargs") or {})
        )
        if tools := as_functions("tools", options.get("tools") or options.get("functions") or []):
            variables["tools"] = tools
        if "documents" in unused and not self.asked:
            variables["documents"] = decoded("documents", unused.pop("documents"))
        checked_text("the chat", json.dumps([messages, variables], ensure_ascii=False))
        return Example(place, messages=messages, replies=replies, variables=variables)


def _continuation(place: str, names: list[str], fields: Mapping[str, Any]) -> Example | None:
    prompt = join_prompt(names[:-1], fields)
    text = checked_text(names[-1], fields[names[-1]])
    if text.strip():
        return Example(place, text, prompt)
    if prompt.strip():
        raise InputError(f"there is an empty {names[-1]}", "fill it, or remove the example")
    return None


def _is_structured(value: Any) -> bool:
    """A list or an object, perhaps as JSON text."""
    return not isinstance(value, str | int | float) or str(value).lstrip()[:1] in ("[", "{")


def _history(value: Any) -> list[Message]:
    pairs = decoded("history", value) if str(value).startswith("[") else value
    if not (isinstance(pairs, list) and all(type(p) is list and len(p) == 2 for p in pairs)):
        raise InputError(
            "history must be a list of pairs",
            'write it as [["question", "answer"]]; if it is part of a prompt, list it in --columns',
        )
    return [
        {"role": role, "content": checked_text("history", text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _prompt(names: list[str], fields: Mapping[str, Any]) -> list[Message]:
    if any(name in CHAT_FIELDS or isinstance(fields[name], list) for name in names):
        return [message for name in names for message in _turns(name, fields[name], "user")]
    text = join_prompt(names, fields, between="\n")  # As LLaMA-Factory joins them.
    return [{"role": "user", "content": text}] if names else []


def _turns(name: str, value: Any, role: str) -> list[Message]:
    """A field's messages, or its text as one message in this role."""
    if name in CHAT_FIELDS or isinstance(value, list | dict):
        return chat_messages(value or [])
    return [{"role": role, "content": checked_text(name, value)}]


def _is_reply(message: Message) -> bool:
    says = text_of(message).strip() or message.keys() & {"tool_calls", "reasoning_content"}
    return message["role"] == "assistant" and bool(says)


def _take_mark(message: Message) -> bool:
    """Whether a message is learned. The fields that say so are taken out of it."""
    is_learned: bool = message["role"] == "assistant"
    for name in message.keys() & _TURN_MARKS:
        value = message.pop(name)
        if value not in (0, 1) or (value == _TURN_MARKS[name] and message["role"] != "assistant"):
            raise InputError(
                f"a message of the {message['role']} cannot have {name} {value!r:.60}",
                "only the assistant's turns are learned, each in full or not at all",
            )
        is_learned &= value == _TURN_MARKS[name]
    if found := {name for name in message.keys() & _UNSUPPORTED if message[name]}:
        raise InputError(f"a message has {min(found)}, which train cannot honour", "remove it")
    return is_learned

"""An OpenAI request, checked. What the engine would not honour is refused, never ignored."""

from dataclasses import dataclass
from typing import Any

from epaup.errors import InputError
from epaup.formats.conversation import Message, read_messages, read_variables, without_nulls
from epaup_rx.engines.protocol import Endpoint

_MOST_CHOICES, _MOST_STOPS, _LONGEST_STOP = 128, 16, 1024
_SHARED = {
    *("model", "max_tokens", "n", "stop", "stream", "stream_options", "logprobs", "seed"),
    *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias"),
    # These say nothing about the answer.
    *("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"),
    "parallel_tool_calls",
}
_CHAT = {"messages", "chat_template_kwargs", "max_completion_tokens", "top_logprobs"}
_KNOWN: dict[Endpoint, set[str]] = {
    "completions": _SHARED | {"prompt"},
    "chat/completions": _SHARED | _CHAT,
}
# Clients send these whether or not their user asked for anything.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    seed: int | None
    logprobs: int | None
    """How many of the likeliest tokens to report beside the chosen one, if any is wanted."""


@dataclass(frozen=True)
class Request:
    prompts: list[str | list[int]]
    messages: list[Message]
    """A chat's, which has no `prompts` until its template has been run."""
    variables: dict[str, Any]
    """For the chat template."""
    n: int
    max_tokens: int | None
    stop: list[str]
    stream: bool
    stream_usage: bool
    sampling: Sampling


def parse(endpoint: Endpoint, body: dict[str, Any]) -> Request:
    given = without_nulls(body)
    for key, value in given.items():
        if key not in _KNOWN[endpoint] and (key not in _NEUTRAL or value != _NEUTRAL[key]):
            raise InputError(
                f"the PyTorch engine does not support {key!r:.80} on /v1/{endpoint}",
                "leave it out, or serve with another engine",
            )
    chat = endpoint == "chat/completions"
    prompts = [] if chat else _prompts(given.get("prompt"))
    limit = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
    if chat:
        logprobs = _number(given, "top_logprobs", 0, 0, 20) if _flag(given, "logprobs") else None
        if logprobs is None and given.get("top_logprobs"):
            raise _wrong("logprobs", "true when top_logprobs is given")
    else:
        logprobs = _number(given, "logprobs", None, 0, 20)
    options = given.get("stream_options", {})
    if not isinstance(options, dict):
        raise _wrong("stream_options", "an object")
    sampling = Sampling(
        temperature=_number(given, "temperature", 1.0, 0.0, 2.0),
        top_p=_number(given, "top_p", 1.0, 0.0, 1.0),
        top_k=_number(given, "top_k", 0, -1, 1 << 31),
        presence_penalty=_number(given, "presence_penalty", 0.0, -2.0, 2.0),
        frequency_penalty=_number(given, "frequency_penalty", 0.0, -2.0, 2.0),
        logit_bias=_biases(given.get("logit_bias", {})),
        seed=_number(given, "seed", None, -(1 << 63), (1 << 64) - 1),
        logprobs=logprobs,
    )
    return Request(
        prompts=prompts,
        messages=read_messages(given.get("messages")) if chat else [],
        variables=read_variables(given.get("chat_template_kwargs", {})),
        n=_number(given, "n", 1, 1, _MOST_CHOICES // max(len(prompts), 1)),
        max_tokens=_number(given, limit, None if chat else 16, 1, 1 << 31),
        stop=_stops(given.get("stop", [])),
        stream=_flag(given, "stream"),
        stream_usage=_flag(options, "include_usage"),
        sampling=sampling,
    )


def _wrong(key: str, expected: str) -> InputError:
    return InputError(f"{key} must be {expected}")


def _number(given: dict[str, Any], key: str, default: Any, low: float, high: float) -> Any:
    """A whole number if `low` is one."""
    if key not in given:
        return default
    if type(given[key]) not in (int, type(low)) or not low <= given[key] <= high:
        raise _wrong(key, f"a {'whole ' * (type(low) is int)}number from {low} to {high}")
    return given[key]


def _flag(given: dict[str, Any], key: str) -> bool:
    if type(given.get(key)) not in (bool, type(None)):
        raise _wrong(key, "true or false")
    return bool(given.get(key))


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _prompts(value: Any) -> list[str | list[int]]:
    prompts = [value] if isinstance(value, str) or _is_list(value, int) else value
    if not (
        isinstance(prompts, list)
        and len(prompts) <= _MOST_CHOICES
        and all(isinstance(prompt, str) or _is_list(prompt, int) for prompt in prompts)
    ):
        raise _wrong(
            "prompt", f"text, a list of tokens, or a list of up to {_MOST_CHOICES} of them"
        )
    return prompts


def _stops(value: Any) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not _is_list(stops, str) or len(stops) > _MOST_STOPS:
        raise _wrong("stop", f"a string, or a list of up to {_MOST_STOPS}")
    if any(len(stop) > _LONGEST_STOP for stop in stops):
        raise _wrong("a stop string", f"at most {_LONGEST_STOP} characters long")
    return [stop for stop in stops if stop]


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, dict) or not all(k.isdecimal() and len(k) < 10 for k in value):
        raise _wrong("logit_bias", "an object whose keys are token numbers")
    return {int(k): _number({"a bias": v}, "a bias", 0, -100.0, 100.0) for k, v in value.items()}

"""A config's regular expressions, matched as PEFT matches them, but in bounded time."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from epaup.errors import InputError

_PLAIN = re.compile(r"\^?((?:\w|\\?\.)+)\$?")
_SECONDS_PER_NAME = 0.001


def endings(name: str) -> Iterator[str]:
    """The name, then what follows each of its dots."""
    while name:
        yield name
        name = name.partition(".")[2]


class Matcher:
    """Matches a config's regular expressions within one allowance of time, so none can hang."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._compiled: dict[str, Any] = {}

    def allow(self) -> None:
        """Add one name's share of time, so that a large model is not taken for a slow pattern."""
        self._left += _SECONDS_PER_NAME

    def match(self, pattern: str, name: str) -> Any:
        import regex

        started = time.thread_time()
        try:
            if self._left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                re.compile(pattern)  # PEFT's own dialect decides what is valid.
                self._compiled[pattern] = regex.compile(_bounded(pattern))
            return self._compiled[pattern].match(name, timeout=self._left)
        except TimeoutError:
            problem = "takes too long to match"
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            problem = f"is not a valid regular expression: {error}"
        finally:
            self._left -= time.thread_time() - started
        raise InputError(f"the config's pattern {pattern!r:.100} {problem}", "name modules plainly")


def _bounded(pattern: str) -> str:
    """The `regex` package unrolls counted repeats as it compiles, with no limit on time."""
    if math.prod(max(1, int(n)) for n in re.findall(r"\{(\d+)", pattern)) > 10_000:
        raise TimeoutError
    return pattern


class _PlainKey(NamedTuple):
    """A pattern that is only a name, such as layers.3.q_proj."""

    order: int
    key: str
    mask: str
    """The name, with "?" for each unescaped dot, which matches any character."""

    def matches(self, name: str, ending: str) -> bool:
        if self.key.startswith("^") and ending != name:
            return False
        return all(wanted in (found, "?") for wanted, found in zip(self.mask, ending, strict=True))


class PatternTable:
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a name wins."""

    def __init__(self, values: Mapping[str, Any], matcher: Matcher) -> None:
        self._values = values
        self._matcher = matcher
        # Plain names are looked up, so that a key for each of thousands of modules stays linear.
        self._plain: dict[str, list[_PlainKey]] = {}
        self._general: list[tuple[int, str]] = []
        for order, key in enumerate(values):
            plain = _PLAIN.fullmatch(key)
            if plain:
                mask = plain[1].replace(".", "?").replace("\\?", ".")
                self._plain.setdefault(_index_of(mask), []).append(_PlainKey(order, key, mask))
            else:
                self._general.append((order, key))

    def get(self, name: str, default: Any) -> Any:
        if not self._values:
            return default
        self._matcher.allow()
        plain = min(self._plain_matches(name), default=None)
        for order, key in self._general:
            if plain and order > plain.order:
                break
            if self._matcher.match(rf"(.*\.)?({key})$", name):
                return self._values[key]
        return self._values[plain.key] if plain else self._values.get(name, default)

    def _plain_matches(self, name: str) -> Iterator[_PlainKey]:
        for ending in endings(name):
            for candidate in self._plain.get(_index_of(ending), ()):
                if candidate.matches(name, ending):
                    yield candidate


def _index_of(name: str) -> str:
    """The same for a mask and the names that it matches, in which "?" is a dot or an underscore."""
    return name.replace("?", ".").replace("_", ".")

"""A config's regular expressions, matched as PEFT matches them, but in bounded time."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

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


class PatternTable:
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a name wins."""

    def __init__(self, values: Mapping[str, Any], matcher: Matcher) -> None:
        self._values, self._matcher = values, matcher
        # Plain names are looked up, so that a key for each of thousands of modules stays linear.
        self._plain: dict[str, list[tuple[int, str, str]]] = {}
        self._general: list[tuple[int, str]] = []
        for order, key in enumerate(values):
            if plain := _PLAIN.fullmatch(key):
                # "?" stands for any character, as an unescaped dot does.
                mask = plain[1].replace(".", "?").replace("\\?", ".")
                index = mask.replace("?", ".").replace("_", ".")
                self._plain.setdefault(index, []).append((order, key, mask))
            else:
                self._general.append((order, key))

    def get(self, name: str, default: Any) -> Any:
        if not self._values:
            return default
        self._matcher.allow()
        first, winner = min(
            (
                (order, key)
                for end in endings(name)
                for order, key, mask in self._plain.get(end.replace("_", "."), ())
                if (end == name or key[0] != "^")
                and all(wanted in (found, "?") for wanted, found in zip(mask, end, strict=True))
            ),
            default=(len(self._values), name),
        )
        for order, key in self._general:
            if order > first:
                break
            if self._matcher.match(rf"(.*\.)?({key})$", name):
                return self._values[key]
        return self._values.get(winner, default)

"""Tokens to text as they come, up to a stop string."""

import functools
from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 4


class Detokenizer:
    """Each token's text as it comes. A token's text depends on its neighbours."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self._window = list(before[-_CONTEXT_TOKENS:])
        self._shown = len(self._window)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self.rest()
        # Half a character waits for its other bytes.
        if not text or text.endswith("\ufffd"):
            return ""
        del self._window[: self._shown]
        self._shown = len(self._window)
        return text

    def rest(self) -> str:
        shown = self._decode(self._window[: self._shown])
        return str(self._decode(self._window)[len(shown) :])


class StopFinder:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str, last: bool) -> str:
        text = self._held + text
        places = [text.index(stop) for stop in self._stops if stop in text]
        if places:
            self.found = True
            return text[: min(places)]
        cut = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

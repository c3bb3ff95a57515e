"""The steps of a tokenizer.json, some of which can take unbounded time or memory.

A regular expression can backtrack for hours, and forty steps that each double the text fill any
machine. They run inside the receiver, so an adapter may bring only those that the base has too.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def risky_steps(tokenizer: Mapping[str, Any]) -> Counter[str]:
    """Each step that rewrites by a pattern or a table, or repeats a kind, in a form to compare."""
    risky: Counter[str] = Counter()
    for stage in _STAGES:
        kinds = set()
        for step in _flatten(tokenizer.get(stage)):
            kind = step.get("type")
            if not _swaps_a_character(step) and (
                kind in kinds or not kind or step.keys() & {"pattern", "precompiled_charsmap"}
            ):
                rule = [step.get(key) for key in ("pattern", "content", "precompiled_charsmap")]
                risky[f"{stage} {kind} {json.dumps(rule)}"] += 1
            kinds.add(kind)
    return risky


def _flatten(step: Any) -> Iterator[Mapping[str, Any]]:
    if step is None:
        return
    # The library reads a sequence by its list's name, with or without a `type`.
    lists = step.keys() & {"normalizers", "pretokenizers", "processors", "decoders"}
    for name in lists:
        for inner in step[name]:
            yield from _flatten(inner)
    if step.get("type") != "Sequence":
        yield step


def _swaps_a_character(step: Mapping[str, Any]) -> bool:
    """As for SentencePiece's spaces, which versions of transformers write in different ways."""
    found = step.get("pattern", {}).get("String", "")
    return step.get("type") == "Replace" and len(found) == 1 and len(step["content"]) <= 1

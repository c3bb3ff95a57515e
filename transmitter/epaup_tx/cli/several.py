"""Doing one verb to several adapters or names, and saying truly how far it got."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from epaup.cli.terminal import print_json, printable, progress_bar
from epaup.errors import EpaupError, TokenError, UnavailableError, WaitError

T = TypeVar("T")

# The next would meet the same, perhaps after as long a wait.
_COMMON_FAULTS = (UnavailableError, TokenError, WaitError)


def do_each(
    items: Sequence[str], task: str, act: Callable[[str], T], say: Callable[[T], str], as_json: bool
) -> None:
    """One that fails does not stop the rest. With `as_json`, the results are one list."""
    results: list[T] = []
    failures: list[EpaupError] = []
    with progress_bar() as progress:
        for number, item in enumerate(items):
            progress(f"{task} {number + 1:,} of {len(items):,}", number, len(items))
            try:
                results.append(act(item))
            except EpaupError as error:
                failures.append(error)
                print(printable(f"{item}: {error.line}"), file=sys.stderr)
                if isinstance(error, _COMMON_FAULTS):
                    break
                continue
            if not as_json:
                print(printable(say(results[-1])), flush=True)
    if as_json:
        print_json(results)
    if failures:
        untried = len(items) - len(results) - len(failures)
        left = f", and {untried:,} not tried" if untried else ""
        raise type(failures[-1])(
            f"{len(results):,} of {len(items):,} done, {len(failures):,} failed{left}",
            "mend what is said above, and run this again",
        )

"""Agreeing among the processes of a distributed run. Every rank must make the same calls."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from epaup.errors import explain

T = TypeVar("T")


def is_first_rank() -> bool:
    if not (distributed.is_available() and distributed.is_initialized()):
        return True
    return distributed.get_rank() == 0


def on_first_rank(call: Callable[[], T]) -> T:
    """Call on rank 0 alone, and give every rank its result or its error."""
    if not is_first_rank():
        received: list[Any] = [None, None]
        distributed.broadcast_object_list(received, src=0)
        result: T = received[0]
        if received[1]:
            raise received[1]
        return result
    try:
        result = call()
    except Exception as error:
        distributed.broadcast_object_list([None, explain(error)], src=0)
        raise
    distributed.broadcast_object_list([result, None], src=0)
    return result

from typing import Any


def locate(source: Any) -> Any:
    return source

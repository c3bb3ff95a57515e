"""What both ends of epaup share, and `Client`, the plain SDK."""

import contextlib
from typing import TYPE_CHECKING

from epaup.errors import EpaupError
from epaup.system.lazy import exports

if TYPE_CHECKING:
    from epaup.client import Client
else:
    __getattr__ = exports(__name__, {"Client": "epaup.client"})

# We import torch and others on first use. They import this, which fails if it comes after the
# main thread's end.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

__all__ = ["Client", "EpaupError"]

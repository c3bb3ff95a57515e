"""What both ends of epaup share, and `Client`, the plain SDK."""

from typing import TYPE_CHECKING

from epaup.errors import EpaupError
from epaup.system.lazy import exports

if TYPE_CHECKING:
    from epaup.client import Client
else:
    __getattr__ = exports(__name__, {"Client": "epaup.client"})

__all__ = ["Client", "EpaupError"]

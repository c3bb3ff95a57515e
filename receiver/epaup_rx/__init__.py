"""The receiver: verifies adapters, maps them, and switches them into running models."""

from typing import TYPE_CHECKING

from epaup.system.lazy import exports

if TYPE_CHECKING:
    from epaup_rx.beside import borrow
    from epaup_rx.lease import Lease
    from epaup_rx.receiver import Receiver
else:
    __getattr__ = exports(
        __name__,
        {"Lease": "epaup_rx.lease", "Receiver": "epaup_rx.receiver", "borrow": "epaup_rx.beside"},
    )

__all__ = ["Lease", "Receiver", "borrow"]

"""The transmitter: trains, reduces, signs and serves adapters."""

from typing import TYPE_CHECKING

from epaup.system.lazy import exports

if TYPE_CHECKING:
    from epaup_tx.admin import Admin
    from epaup_tx.callback import PublishCallback
    from epaup_tx.publisher import Published, Publisher
    from epaup_tx.reduce.budget import Budget
    from epaup_tx.reduce.check import Check
else:
    __getattr__ = exports(
        __name__,
        {
            "Admin": "epaup_tx.admin",
            "Budget": "epaup_tx.reduce.budget",
            "Check": "epaup_tx.reduce.check",
            "PublishCallback": "epaup_tx.callback",
            "Published": "epaup_tx.publisher",
            "Publisher": "epaup_tx.publisher",
        },
    )

__all__ = ["Admin", "Budget", "Check", "PublishCallback", "Published", "Publisher"]

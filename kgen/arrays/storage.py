"""What an array and its views share."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from kgen.runtime.backends.pool import Allocation

if TYPE_CHECKING:
    from kgen.arrays.autograd.backward import Leaf
    from kgen.arrays.autograd.history import Origin
    from kgen.arrays.deferred import Pending


class Storage:
    """An allocation, with what deferred work and gradients know of its content."""

    # These defaults cost a new storage nothing, as slots would.
    version = 0
    """Counts the kernel calls that wrote to it."""
    readers: set[weakref.ref[Pending]] | None = None
    """The deferred work that reads it. Some of that may have been launched or dropped since."""
    is_foreign = False
    """Whether an application may write to it unseen, so that no read of it can be deferred."""
    origin: Origin | None = None
    """Set if its content requires a gradient."""
    leaf: Leaf | None = None
    """Set if its gradient is kept."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

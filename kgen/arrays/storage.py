"""The storage that an array and its views share."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from kgen.runtime.backends.pool import Allocation

if TYPE_CHECKING:
    from kgen.arrays.autograd.backward import Leaf
    from kgen.arrays.autograd.history import Origin
    from kgen.arrays.deferred import DeferredWork


class Storage:
    """An allocation, with what deferred work and gradients know of its content."""

    # These are defaults of the class, so that a new storage need not set them.
    version = 0
    """Counts the kernel calls that wrote to it."""
    readers: set[weakref.ref[DeferredWork]] | None = None
    """The deferred work that reads it. Some of that may have been launched or dropped since."""
    is_foreign = False
    """Whether an application may write to it unseen, so that no read of it can be deferred."""
    origin: Origin | None = None
    """Where its content came from, if that requires a gradient."""
    leaf: Leaf | None = None
    """Where its gradient is kept, if it is."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

"""The hooks by which a Python function is exported: it runs on arrays with no content, and its calls are noted."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

recorder: ContextVar[Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None] = ContextVar("recorder", default=None)
"""Takes a kernel, its arguments and its constants, in place of the call."""


class Placeholder:
    """A number that only the host of an exported function will know. Ops pass it on to their kernels."""


class Symbolic(Placeholder, ABC):
    """One that is an integer, and can be computed with."""

    @abstractmethod
    def typical(self) -> int: ...

    @abstractmethod
    def is_always(self, other: Any) -> bool:
        """Whether it equals `other` at every call. Unlike `==`, this puts no condition on the calls."""


def surely_equal(a: Any, b: Any) -> bool:
    """Compares two extents for a shortcut whose general path is right for all, so that a bundle needs no guard."""
    if type(a) is int and type(b) is int:
        return a == b
    return a.is_always(b) if isinstance(a, Symbolic) else b.is_always(a) if isinstance(b, Symbolic) else bool(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """`surely_equal` for each dimension."""
    return a is b or (len(a) == len(b) and all(map(surely_equal, a, b)))


def is_unit(extent: Any) -> bool:
    """Whether a dimension broadcasts. One with a named extent never does, even in a call where that is 1."""
    return surely_equal(extent, 1)


def is_concrete(shape: Sequence[Any]) -> bool:
    """Whether no extent is symbolic."""
    return not any(isinstance(extent, Symbolic) for extent in shape)


def as_integer(value: Any) -> Any:
    """As `operator.index`, but a symbolic integer stays one."""
    return value if type(value) is int or isinstance(value, Symbolic) else operator.index(value)


def typical(shape: Sequence[Any]) -> tuple[int, ...]:
    """Extents for a choice that changes only speed. An exported function then keeps that choice at every size."""
    return tuple(extent.typical() if isinstance(extent, Symbolic) else extent for extent in shape)

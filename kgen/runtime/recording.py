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


def as_integer(value: Any) -> Any:
    """As `operator.index`, but a symbolic integer stays one."""
    return value if type(value) is int or isinstance(value, Symbolic) else operator.index(value)


def typical(shape: Sequence[Any]) -> tuple[int, ...]:
    """Extents for a choice that changes only speed. An exported function then keeps that choice at every size."""
    return tuple(extent.typical() if isinstance(extent, Symbolic) else extent for extent in shape)

"""Numbers that stand for a different value at each run of a recorded function, and how to compute with them.

Extents, strides and scalars may be such numbers. Comparing one with `==` or `<` is always right, but limits the
recording to the calls in which the answer is the same. The functions here ask what is true of every call.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

_INTEGERS = frozenset({int})


class Placeholder:
    """A number that a recording does not fix.

    Ops pass it on to their kernels. `tracing/scalars.py` has the subclasses.
    """

    __slots__ = ()

    def typical(self) -> Any:
        """Gives its value in the call that is recorded.

        Use it only for a choice that is right for every other value too.
        """
        raise NotImplementedError

    def fixed(self) -> Any:
        """Gives its value, which every run must then have. In an exported function, this raises."""
        raise NotImplementedError


class Symbolic(Placeholder):
    """A placeholder that is an integer, and may be an extent, a stride or an offset."""

    __slots__ = ()

    def is_always(self, other: Any) -> bool:
        """Whether it equals `other` at every call. Unlike `==`, this puts no condition on the calls."""
        raise NotImplementedError

    def is_unit(self) -> bool:
        """Whether a dimension of this extent broadcasts."""
        raise NotImplementedError

    def as_extent(self) -> Any:
        """Gives the same number for use in a shape. The caller knows that it is not negative."""
        raise NotImplementedError

    def identity(self) -> Hashable:
        """Gives a key that is equal only for the same expression in the same recording."""
        raise NotImplementedError

    def as_offset(self) -> Any:
        """Gives the same number for use as a stride or an offset."""
        raise NotImplementedError

    def prefer_at_most(self, limit: Any) -> None:
        """Says that a slice is meant to end within `limit`, before the two are compared."""
        raise NotImplementedError


def identity_of(value: Any) -> Hashable:
    """Gives a key for an integer, symbolic or not, and puts no condition on a recording."""
    return value.identity() if isinstance(value, Symbolic) else value


def as_extent(value: Any) -> Any:
    """Gives an integer that is not negative for use in a shape. A symbolic one can then be a key of a cache."""
    return value.as_extent() if isinstance(value, Symbolic) else value


def peek(value: Any) -> Any:
    """Gives the number behind a placeholder, and does not fix it.

    The caller must see to it that each run has its own.
    """
    return value.typical() if isinstance(value, Placeholder) else value


def plain(value: Any) -> Any:
    """Gives the number behind a placeholder, which every run must then have. It looks into tuples."""
    if isinstance(value, Placeholder):
        return value.fixed()
    return tuple(map(plain, value)) if type(value) is tuple else value


def surely_equal(a: Any, b: Any) -> bool:
    """Whether two extents are equal in every run. It leaves no guard, so use it to choose a shortcut."""
    if type(a) is int and type(b) is int:
        return a == b
    return a.is_always(b) if isinstance(a, Symbolic) else b.is_always(a) if isinstance(b, Symbolic) else bool(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are `surely_equal` in each dimension."""
    return a is b or (len(a) == len(b) and all(map(surely_equal, a, b)))


def is_unit(extent: Any) -> bool:
    """Whether a dimension broadcasts. In a bundle, one with a named extent never does, even where that is 1."""
    return extent.is_unit() if isinstance(extent, Symbolic) else bool(extent == 1)


def is_concrete(shape: Sequence[Any]) -> bool:
    """Whether no extent is symbolic."""
    return _INTEGERS.issuperset(map(type, shape)) or not any(isinstance(extent, Symbolic) for extent in shape)


def as_integer(value: Any) -> Any:
    """Gives a value as an integer, by `operator.index`. A symbolic integer stays one."""
    return value if type(value) is int or isinstance(value, Symbolic) else operator.index(value)


def typical(shape: Sequence[Any]) -> tuple[int, ...]:
    """Gives plain extents, for a choice that changes only speed.

    An exported function keeps that choice at every size.
    """
    return tuple(extent.typical() if isinstance(extent, Symbolic) else extent for extent in shape)

"""One value in every thread of a batch of workgroups, and which of its bits are undefined.

An undefined bit is no error in itself, since a select or a mask may discard it. It spreads to whatever depends on it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.ir.pointwise import Array

Mask = Array | None
"""The threads that are running. None stands for all."""


@dataclass(slots=True)
class Lanes:
    """One value in every thread.

    Its arrays broadcast to (workgroups, threads), or for a fragment to (workgroups, subgroups, rows, columns). `poison`
    has the undefined bits set, and is None if there are none. `cause` numbers the reason, in `Causes`.
    """

    data: Array
    poison: Array | None = None
    cause: Any = 0

    @property
    def bits(self) -> Array:
        """The poison, as an array even where there is none."""
        return np.zeros((1,) * self.data.ndim, bit_type(self.data)) if self.poison is None else self.poison


Value = Lanes | tuple[Lanes, ...]
"""A vector is a tuple."""


class Causes:
    """A numbered list of the reasons for undefined bits. Number 0 is memory that nothing has written."""

    def __init__(self) -> None:
        self._numbers = {"memory that was never written": 0}

    def number(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def text(self, number: int) -> str:
        return list(self._numbers)[number]


def bit_type(data: Array) -> np.dtype[Any]:
    """Gives the unsigned type as wide as the elements of `data`."""
    return data.dtype if data.dtype.kind == "b" else np.dtype(f"u{data.itemsize}")


def bits_of(data: Array) -> Array:
    return data.view(bit_type(data))


def every_bit(where: Array, data: Array) -> Array:
    """Gives poison for `data` that is all ones wherever `where` holds."""
    return where if data.dtype.kind == "b" else -where.astype(bit_type(data))


def within(mask: Mask, condition: Array) -> Array:
    """Gives the running threads for which `condition` holds."""
    return condition if mask is None else mask & condition


def tainted(data: Array, poison: Array, sources: Sequence[Lanes]) -> Lanes:
    """Gives `data` with this poison, which is blamed on the first of `sources` that has any."""
    if not poison.any():
        return Lanes(data)
    *others, last = (x for x in sources if x.poison is not None)
    cause = last.cause
    for source in reversed(others):
        cause = np.where(source.bits != 0, source.cause, cause)
    return Lanes(data, poison, cause)


def depending_on(data: Array, sources: Sequence[Lanes]) -> Lanes:
    """Gives `data`, wholly undefined wherever any bit of a source is."""
    flags = [x.poison != 0 for x in sources if x.poison is not None]
    return tainted(data, every_bit(functools.reduce(np.logical_or, flags), data), sources) if flags else Lanes(data)


def choose(condition: Array, yes: Lanes, no: Lanes) -> Lanes:
    """Selects between two values. Only the chosen one's poison is kept."""
    data = np.where(condition, yes.data, no.data)
    if yes.poison is None and no.poison is None:
        return Lanes(data)
    poison = np.where(condition, yes.bits, no.bits)
    return Lanes(data, poison, np.where(condition, yes.cause, no.cause)) if poison.any() else Lanes(data)


def gather(value: Lanes, shape: tuple[int, ...], index: Any) -> Lanes:
    """Gives `value[:, *index]`. `shape` is the value's full shape after the workgroups."""

    def take(array: Any) -> Array:
        full = np.broadcast_to(array, np.broadcast_shapes(np.shape(array), (1, *shape)))
        return np.asarray(full[:, *index])

    if value.poison is None:
        return Lanes(take(value.data))
    return Lanes(take(value.data), take(value.poison), take(value.cause))

"""The meaning, in NumPy, of atomics that give the old value. Points that meet take their turns in the order given."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from kgen.ir.pointwise import Array

UPDATES: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def take_turns(array: Array, position: tuple[Array, ...], mode: str, values: Array, expected: Array) -> Array:
    """Updates `array` at each position with its value, one after another, and gives what each point found there."""
    flat = np.ravel_multi_index(position, array.shape)
    order = np.argsort(flat, kind="stable")
    places, starts, counts = np.unique(flat[order], return_index=True, return_counts=True)
    touched = np.unravel_index(places, array.shape)
    held, values, expected = array[touched], values[order], expected[order]
    found = np.empty_like(values)
    # The points on one element form a queue. Each long queue is run whole, and the short ones all advance together, a
    # turn at a time. Either way Python takes at most the square root of the points in steps.
    is_long = counts > math.isqrt(len(flat))
    for place in np.flatnonzero(is_long):
        queue = slice(starts[place], starts[place] + counts[place])
        history = _history(held[place], mode, values[queue], expected[queue])
        found[queue], held[place] = history[:-1], history[-1]
    for turn in range(counts[~is_long].max(initial=0)):
        waiting = np.flatnonzero(~is_long & (counts > turn))
        points = starts[waiting] + turn
        found[points] = held[waiting]
        held[waiting] = _updated(held[waiting], mode, values[points], expected[points])
    array[touched] = held
    result = np.empty_like(found)
    result[order] = found
    return result


def _updated(old: Any, mode: str, value: Any, expected: Any) -> Any:
    """What an element holds after one turn."""
    if mode == "compare":
        return np.where(old == expected, value, old)
    return value if mode == "exchange" else UPDATES[mode](old, value)


def _history(first: Any, mode: str, values: Array, expected: Array) -> Array:
    """Every value that one element holds as its queue is run, beginning with `first`."""
    steps = np.concatenate([[first], values])
    if mode == "exchange":
        return steps
    if mode == "compare":
        turns = zip(values.tolist(), expected.tolist(), strict=True)
        held = itertools.accumulate(turns, lambda old, turn: turn[0] if old == turn[1] else old, initial=first.item())
        return np.array(list(held), values.dtype)
    return UPDATES[mode].accumulate(steps, dtype=values.dtype)

"""Warns of races between the elements of a loop, each of which goes at its own pace on a GPU.

Each element must keep to its own entries of a tensor that the loop writes, as `ir/pacing.py` explains.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from kgen.ir.nodes import Axis, Node, in_order, walk
from kgen.ir.pacing import own_entries, takes_turns
from kgen.ir.pointwise import Array
from kgen.ir.tensor import Tensor
from kgen.runtime.oracle.reports import points_where
from kgen.runtime.oracle.values import Dims, Value

_NOBODY = -1


def watched_tensors(loop: Node) -> dict[Tensor, tuple[Axis, ...]]:
    """Gives the tensors in which a loop may race, each with the axes that tell the elements apart.

    None can where atomics say that the order is free, or where all accesses are stores of one kind.
    """
    watched = {}
    for tensor, axes in own_entries(loop).items():
        accesses = [node for node in walk(loop.body) if node.attrs.get("tensor") is tensor]
        if len({node.attrs.get("mode") for node in accesses}) > 1 and not any(map(takes_turns, accesses)):
            watched[tensor] = in_order(axes)
    return watched


class RaceDetector:
    """The record of which element has used each position of one tensor, during one run of a loop."""

    def __init__(self, shape: tuple[int, ...], axes: tuple[Axis, ...]) -> None:
        self.axes = axes
        self._user: Array = np.full(shape, _NOBODY, np.int32)
        self._is_shared, self._is_written = np.zeros(shape, bool), np.zeros(shape, bool)
        self._has_warned = False

    def note(self, access: Node, dims: Dims, mask: Value | None, element: Value, indices: Sequence[Value]) -> None:
        """Records an access, and warns the first time that it finds a written position with two users."""
        for users, *columns in points_where(mask, dims, [element, *indices]):
            inside = np.all([(x >= 0) & (x < n) for x, n in zip(columns, self._user.shape, strict=True)], axis=0)
            users, position = users[inside], tuple(column[inside] for column in columns)
            earlier = self._user[position]
            self._user[position] = users
            meets = (self._user[position] != users) | ((earlier != _NOBODY) & (earlier != users))
            self._is_shared[tuple(column[meets] for column in position)] = True
            self._is_written[position] |= access.op == "store"
            if not self._has_warned and (self._is_shared[position] & self._is_written[position]).any():
                self._has_warned, at = True, access.at
                message = (
                    f"two elements of this loop use one position of {access.attrs['tensor'].name}, and one stores. "
                    "On a GPU each goes at its own pace, so the result depends on their order. Give each its own "
                    "entries, or use kg.atomic."
                )
                warnings.warn_explicit(message, RuntimeWarning, at.file if at else "<kernel>", at.line if at else 0)

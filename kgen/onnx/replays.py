"""Decides which calls of a model are replayed, with their work fused, and which go through the graph node by node."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from kgen.arrays.array import Array
from kgen.errors import DeviceError
from kgen.tracing import capture

_MOST_RECORDED = 64
"""The most sets of shapes to record. A captured function keeps more than this, so none is ever recorded twice."""
_RECENT_CALLS = 2
"""Shapes count as recurring if one of this many unrecorded calls before had them."""


class Replays:
    """A function of arrays, captured for the shapes that are likely to come again.

    A recording costs as much as dozens of plain calls, and the lengths of texts seldom repeat. So the first shapes are
    recorded, and others only once they recur among the latest calls.
    """

    def __init__(self, function: Callable[..., list[Array]]) -> None:
        self._function, self._captured = function, capture(function)
        self._recorded: set[Hashable] = set()
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_CALLS)
        self._is_recordable = True

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        layouts = tuple(x._layout for x in inputs)
        if layouts in self._recorded:
            return list(self._captured(*inputs))
        is_likely = not self._recorded or layouts in self._recent
        if not (is_likely and self._is_recordable and len(self._recorded) < _MOST_RECORDED):
            self._recent.append(layouts)
            return self._function(*inputs)
        try:
            results = list(self._captured(*inputs))
        except DeviceError:
            # Some node had to read an array back. If the cause is another, the plain call raises it too.
            results = self._function(*inputs)
            self._is_recordable = False
        else:
            self._recorded.add(layouts)
        return results

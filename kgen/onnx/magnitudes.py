"""Bounds the integers that a call makes from ranges, masks and constants, so that they need no check on the device.

An example is the positions from which a transformer builds its masks. A bound is a number that no element exceeds
in magnitude. While a model is exported it may be symbolic, and then the bundle's host checks that it fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kgen.arrays.array import Array
from kgen.errors import CompileError
from kgen.ir.index import INT_MAX
from kgen.ir.types import boolean, i32
from kgen.onnx.graph import OnnxNode
from kgen.onnx.values import is_host
from kgen.runtime.symbolic import peek

_LARGEST_BOUND = 1 << 24
"""A larger bound is dropped. A bundle then still takes calls that are much larger than its typical one."""

_NEVER_GROWING = (
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Gather", "GatherND",
    "GatherElements", "Cast", "Abs", "Neg", "Div",
)  # fmt: skip
"""The operators whose result is no larger than their first input."""
_RULES: dict[str, tuple[slice, Callable[[list[Any]], Any]]] = {
    **dict.fromkeys(_NEVER_GROWING, (slice(1), sum)),
    **dict.fromkeys(("Add", "Sub", "Min", "Max", "Concat"), (slice(None), sum)),
    "Mul": (slice(None), math.prod),
    "Range": (slice(2), sum),
    "Where": (slice(1, None), sum),
}
"""For each operator, the inputs that bound its result, and how their bounds combine."""


class Magnitudes:
    """The bounds that are known in one call, by the names of the values."""

    def __init__(self) -> None:
        self._bounds: dict[str, Any] = {}

    def note(self, node: OnnxNode, inputs: Sequence[Any], result: Any) -> bool:
        """Works out the bound of a node's first result, and gives whether that surely fits an i32."""
        self._bounds.pop(node.outputs[0], None)
        if node.op not in _RULES or not isinstance(result, Array) or result.dtype != i32:
            return False
        chosen, combine = _RULES[node.op]
        try:
            bounds = [self._bound(name, x) for name, x in zip(node.inputs[chosen], inputs[chosen], strict=True)]
            bound = None if any(each is None for each in bounds) else combine(bounds)
        except CompileError:  # The expression is too long to follow.
            return False
        if bound is None or peek(bound) > _LARGEST_BOUND or not bound <= INT_MAX:
            return False
        self._bounds[node.outputs[0]] = bound
        return True

    def _bound(self, name: str, x: Any) -> Any:
        if not is_host(x):
            return 1 if x.dtype == boolean else self._bounds.get(name)
        if x.dtype == object:
            return sum(map(abs, x.flat))
        return max(int(x.max(initial=0)), -int(x.min(initial=0))) if x.dtype.kind in "iub" else None

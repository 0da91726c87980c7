"""Reads an index that is an axis scaled in floats and rounded, such as `floor((i + 0.5) * 0.5 - 0.5)` of a resize.

Floats round, so such an index cannot be solved exactly. It can be solved nearly, though: the positions that give one
index lie in a short **window**, and a table of the index at each position then says which of those do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kgen.compiler.gradients.positions import Positions
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import Expr, ceil_div
from kgen.ir.nodes import Axis, Node
from kgen.ir.types import f32, i32

_ROUNDINGS = {"floor": 0.0, "round": 0.5, "ceil": 1.0}
"""What each way of rounding adds before it takes the floor, give or take a tie."""
_DEEPEST = 8
_LEAST_SLOPE, _MOST_SLOPE, _FARTHEST = 2.0**-10, 8, 2.0**12
_UNIT = 2.0**-23
"""The relative error of one op, which a driver may round either way. A division counts as four."""
_SLOPE_PARTS = 1024
MARGIN = 0.25
"""How far a window reaches past the exact solution at each end, before any `slack`."""


class _Line(NamedTuple):
    """The value `slope * (axis + shift)`, as `roundings` ops compute it, with no shift on the way beyond `farthest`."""

    slope: float
    shift: float
    roundings: int
    farthest: float


class Scaling(NamedTuple):
    """An index, `node`, that is `floor(slope * (axis + shift))`, but for rounding.

    Rounding moves a position by at most `error` times its distance from `-farthest`, there and back together.
    """

    node: Node
    axis: Axis
    slope: float
    shift: float
    error: float
    farthest: int

    @property
    def slack(self) -> Expr:
        """The whole positions that a window takes at each end besides `MARGIN`. It is 0 unless the axis is long."""
        return (extent_of(self.axis) + self.farthest + int((1 - MARGIN) / self.error)) // int(1 / self.error)

    @property
    def width(self) -> Expr:
        """The number of positions in a window."""
        return self.slack * 2 + math.floor(1 / abs(self.slope) + 2 * MARGIN) + 1

    @property
    def bounds(self) -> tuple[Expr, Expr]:
        """A number that no index is below, and one that none is above."""
        parts, start = math.ceil(abs(self.slope) * _SLOPE_PARTS), self.slope * self.shift
        wholes, rest = divmod(extent_of(self.axis), _SLOPE_PARTS)
        reach = wholes * parts + ceil_div(rest * parts, _SLOPE_PARTS)
        doubt = self.slack * math.ceil(abs(self.slope))
        low = math.floor(start - MARGIN * abs(self.slope)) - doubt
        high = math.floor(start + MARGIN * abs(self.slope)) + doubt
        return (low, high + reach) if self.slope > 0 else (low - reach, high)


def scaling_of(positions: Positions, index: Node) -> Scaling | None:
    """An index as a scaling. None unless it rounds a line along one axis, whose slope and shift are numbers."""
    if index.op != "cast" or index.type != i32 or len(index.axes) != 1 or index.args[0].type != f32:
        return None
    (axis,), value = index.axes, index.args[0]
    line = _line(positions, value.args[0] if value.op in _ROUNDINGS else value, _DEEPEST)
    # A cast alone cuts towards zero, which is the floor only of what is not negative.
    if not line or (value.op not in _ROUNDINGS and (line.slope < 0 or line.shift < 0)):
        return None
    shift = line.shift + _ROUNDINGS.get(value.op, 0) / line.slope
    farthest = max(line.farthest, abs(shift)) + 1 / abs(line.slope)
    if abs(line.slope) > _MOST_SLOPE or farthest > _FARTHEST:
        return None
    # The way back is a cast, a product with a rounded number, and a difference.
    roundings = line.roundings + (2 if _scales_exactly(line.slope) else 4)
    return Scaling(index, axis, line.slope, shift, roundings * _UNIT, math.ceil(farthest))


def _line(positions: Positions, node: Node, depth: int) -> _Line | None:
    """A float as a line along its one axis, or None if it is not one."""
    if node.op == "cast":
        form = positions.form(node.args[0])
        linear = positions.linear(form) if form is not None else None
        if not linear or len(linear[0]) != 1 or linear[1].literal is None:
            return None
        (sign,) = linear[0].values()
        if sign not in (1, -1):  # A larger coefficient may wrap.
            return None
        return _Line(sign.constant, linear[1].constant * sign.constant, 1, abs(linear[1].constant))
    numbers = [arg.attrs["value"] for arg in node.args if arg.op == "const"]
    if not depth or node.op not in ("add", "sub", "mul", "div") or len(numbers) != 1:
        return None
    is_first, number = node.args[1].op == "const", numbers[0]
    line = _line(positions, node.args[not is_first], depth - 1)
    if not line or not math.isfinite(number) or (node.op == "div" and not (is_first and number)):
        return None
    slope, shift = line.slope, line.shift
    if node.op in ("add", "sub"):
        shift += (number if node.op == "add" else -number) / slope
        slope = slope if is_first or node.op == "add" else -slope
    else:
        slope = slope * number if node.op == "mul" else slope / number
    if not _LEAST_SLOPE <= abs(slope) <= 1 / _LEAST_SLOPE:
        return None
    roundings = 0 if node.op == "mul" and _scales_exactly(number) else 4 if node.op == "div" else 1
    return _Line(slope, shift, line.roundings + roundings, max(line.farthest, abs(shift)))


def _scales_exactly(factor: float) -> bool:
    """Whether a factor is a power of two, or the negative of one."""
    return abs(math.frexp(factor)[0]) == 0.5

"""Reads an index as a **chain**: an affine source, and then steps that each map one integer to another.

The index `clip(i + u - 1, 0, n - 1)` has the source `i + u - 1`, and the steps `maximum 0` and `minimum n - 1`. Each
step can be undone by itself, which is what `folds.py` does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kgen.compiler.gradients.positions import Positions
from kgen.compiler.gradients.scalings import Scaling, scaling_of
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import Expr, at_most, maximum, minimum, total, variable
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import has_only_extents, is_extent_symbol
from kgen.ir.types import i32

_MOST_STEPS = 8
_MOST_BRANCHINGS = 3
"""Undoing a step that branches doubles the work of undoing those before it."""
_MOST_SPREAD = 8
"""How many times as wide as its number of points a chain's range may be, since all of that range is gone through."""
_SHORT_REACH = 4096
"""A term or a mask that moves an index by less than this adds little to its range, whatever its coefficient."""


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included. There are none if `high` is the less."""

    low: Expr
    high: Expr

    @property
    def length(self) -> Expr:
        return maximum(self.high - self.low + 1, 0)

    @property
    def has_scalars(self) -> bool:
        """Whether a scalar argument moves it, so that it may lie anywhere among the i32s."""
        return not all(map(has_only_extents, self))


def may_be_vast(value: Expr) -> bool:
    """Whether a period or a divisor may be far larger than any tensor, so that no sum should run along it."""
    return not has_only_extents(value) or (value.literal or 0) > _SHORT_REACH


class Step(NamedTuple):
    """The map from `t` to `op(t, operand)`. The op "mirror" gives `min(t, operand - t)`, and "scale" a `scaling`."""

    op: Literal["add", "mul", "floordiv", "mod", "xor", "minimum", "maximum", "mirror", "scale"]
    operand: Expr
    scaling: Scaling | None = None

    @property
    def branches(self) -> bool:
        """Whether it is made of two pieces."""
        return self.op in ("minimum", "maximum", "mirror")

    def is_idle(self, given: Interval) -> bool:
        """Whether it is proved to leave every position in an interval where it is."""
        (low, high), by = given, self.operand
        match self.op:
            case "add":
                return by == 0
            case "mul" | "floordiv":
                return by == 1
            case "mod":
                return at_most(0, low) and at_most(high + 1, by)
            case "minimum":
                return at_most(high, by)
            case "maximum":
                return at_most(by, low)
        return False

    def image(self, given: Interval) -> Interval:
        """An interval that holds all that the step makes of the given one."""
        (low, high), by = given, self.operand
        match self.op:
            case "add":
                return Interval(low + by, high + by)
            case "mul":
                return Interval(low * by, high * by) if by.constant > 0 else Interval(high * by, low * by)
            case "floordiv":
                return Interval(low // by, high // by)
            case "mod":
                return Interval(Expr(0), by - 1)
            case "xor":
                block = 1 << by.constant.bit_length()
                return Interval(low // block * block, high // block * block + block - 1)
            case "minimum":
                return Interval(minimum(low, by), minimum(high, by))
            case "maximum":
                return Interval(maximum(low, by), maximum(high, by))
            case "mirror":
                if given.has_scalars or not has_only_extents(by):
                    # All of the interval may lie far to one side of the mirror.
                    return Interval(minimum(low, by - high), minimum(minimum(high, by - low), by // 2))
                return Interval(minimum(low, by - high), by // 2)
            case "scale":
                assert self.scaling
                return Interval(*self.scaling.bounds)


class Chain(NamedTuple):
    """An index that is `steps` applied in order to `source`, whose values lie in `interval`."""

    source: Node
    interval: Interval
    steps: tuple[Step, ...]
    affine: tuple[dict[Axis, int], Expr] | None
    """The coefficient of each axis of the source, and its offset. None if the source is itself a chain."""

    @property
    def is_scaled(self) -> bool:
        """Whether it, or the chain that is its source, starts with a scaling."""
        return not self.affine or any(step.scaling for step in self.steps)


def chain_of(positions: Positions, index: Node, extent: Expr) -> Chain | None:
    """An index into a dimension of this extent, as a chain.

    None if it is not one, or if its points lie too thinly in its range, as those of a hash do.
    """
    source, steps, before_border = index, list[Step](), None
    while len(steps) <= _MOST_STEPS and (last := _last_steps(positions, source, extent)):
        # A step that the algebra can prove idle is kept all the same, so that all taps of a stencil have equal steps.
        if all(step.op in ("add", "mul") for step in last[1]) and _affine(positions, source):
            break
        source, steps = last[0], last[1] + steps
        if steps[0].branches:
            before_border = source, len(steps)
    affine = _affine(positions, source)
    if not affine or sum(step.branches for step in steps) > _MOST_BRANCHINGS:
        return None
    reaches = [(c, (extent_of(axis) - 1) * c) for axis, c in affine[0].items()]
    low, high = (affine[1] + total(reach for c, reach in reaches if (c > 0) == is_high) for is_high in (False, True))
    interval = Interval(low, high)
    if not _is_dense(*affine, interval, steps):
        return None
    if not (before_border and steps[0].scaling):
        return Chain(source, interval, tuple(steps), affine)
    # Each piece of the border would repeat the sum over a scaling's window, so the chain starts where they part.
    source, count = before_border
    for step in steps[:-count]:
        interval = step.image(interval)
    return Chain(source, interval, tuple(steps[-count:]), None)


def _affine(positions: Positions, index: Node) -> tuple[dict[Axis, int], Expr] | None:
    """The literal coefficient of each axis of an index, and its offset. None if it has no such form."""
    form = positions.form(index)
    linear = positions.linear(form) if form is not None else None
    if not linear or set(linear[0]) != index.axes or not all(c.literal for c in linear[0].values()):
        return None
    return {axis: c.constant for axis, c in linear[0].items()}, linear[1]


def _last_steps(positions: Positions, node: Node, extent: Expr) -> tuple[Node, list[Step]] | None:
    """The one operand of a node that has axes, and the steps that make the node of it. None if there are none such."""
    moving, negated = [arg for arg in node.args if arg.axes], Step("mul", Expr(-1))
    if node.type != i32 or node.op == "load" or not moving:
        return None
    if scaling := scaling_of(positions, node):
        return positions.graph.index(scaling.axis), [Step("scale", Expr(0), scaling)]
    if node.op in ("neg", "abs"):
        return moving[0], [negated] if node.op == "neg" else [Step("mirror", Expr(0)), negated]
    if len(node.args) != 2:
        return None
    if len(moving) == 2:
        return _mirror(positions, moving) if node.op == "minimum" else None
    is_first = node.args[0] is moving[0]
    by = positions.form(node.args[is_first])
    if by is None:
        return None
    number, steps = by.literal, None
    match node.op:
        case "add" | "minimum" | "maximum":
            steps = [Step(node.op, by)]
        case "sub":
            steps = [Step("add", -by)] if is_first else [negated, Step("add", by)]
        case "mul" if number:
            steps = [Step("mul", by)]
        case "floordiv" if is_first and by.low > 0:
            steps = [Step("floordiv", by)]
        case "mod" if is_first and _given_elements(by, extent).low >= 0:
            steps = [Step("mod", maximum(by, 1))]  # Both `% 0` and `% 1` give 0.
        case "shl" | "shr" if is_first and number is not None and 0 <= number < 24:
            steps = [Step("mul" if node.op == "shl" else "floordiv", Expr(1 << number))]
        case "and" if number is not None and number >= 0 and (number + 1).bit_count() == 1:
            steps = [Step("mod", by + 1)]
        case "xor" if number is not None and number >= 0:
            steps = [Step("xor", by)]
    return (moving[0], steps) if steps else None


def _given_elements(value: Expr, extent: Expr) -> Expr:
    """A value with the range that it has if `extent` is not 0. In an empty tensor, no index matters."""
    atom = extent.atom
    return value.substitute({atom.text: variable(atom.text, 1)}) if atom and is_extent_symbol(atom.text) else value


def _mirror(positions: Positions, operands: Sequence[Node]) -> tuple[Node, list[Step]] | None:
    """Reads the operands of a minimum as `t` and `c - t`."""
    for plain, other in operands, operands[::-1]:
        if other.op == "sub" and other.args[1] is plain and not other.args[0].axes:
            by = positions.form(other.args[0])
            return None if by is None else (plain, [Step("mirror", by)])
    return None


def _is_dense(coefficients: dict[Axis, int], offset: Expr, interval: Interval, steps: Sequence[Step]) -> bool:
    """Whether no interval along a chain is much wider than the source has points."""
    far = [abs(c) for axis, c in coefficients.items() if abs(c) * extent_of(axis).high > _SHORT_REACH]
    spread = max(far, default=1)
    if steps and interval.has_scalars and any(len(m) > 1 or abs(c) > 1 for m, c in offset.terms):
        return False  # A multiple of a scalar may wrap.
    for place, step in enumerate(steps):
        size = abs(step.operand.constant)
        if step.op == "mul" and size > 1:
            if interval.has_scalars:
                return False  # The product may wrap.
            spread *= size
        if step.scaling:
            spread *= math.ceil(abs(step.scaling.slope))
        if step.op == "xor" and size > _SHORT_REACH and place < len(steps) - 1:
            return False
        is_summed_along = any(later.op in ("mod", "minimum", "maximum") for later in steps[place + 1 :])
        if step.op == "mod" and may_be_vast(step.operand) and is_summed_along:
            return False
        interval = step.image(interval)
    return spread <= _MOST_SPREAD

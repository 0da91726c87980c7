"""Solves the indices of an access for its axes, to find which of its points fall on a given element.

Take the load `x[2 * i + r - 1]` of a convolution with stride 2, and an element `y` of `x`. The points that read it are
`r = 2 * back + (y + 1) % 2` and `i = (y + 1) // 2 - back`, for each `back` that keeps both in range.

The axis that is solved for, here `i`, is the **lead**. Its coefficient is the **stride**, and the remainder of an
element by the stride is that element's **phase**. Elements of one phase are read by the same values of `r`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kgen.compiler.gradients.positions import Positions, old_name
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import INT_MAX, Expr, at_most, ceil_div, maximum, minimum, total
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import is_extent_symbol

_LONG = 2**20
"""Axes that may be longer than this count as equally long, since such a bound says only that an extent is not known."""


class HitCondition(NamedTuple):
    """One condition for a point to fall on an element.

    If `axis` is given, `holds` is about the value of that axis. With `is_range`, it says only that the value is in
    range.
    """

    holds: Node
    axis: Axis | None = None
    is_range: bool = False


class Inversion:
    """The solution for one access, whose indices are `at`: the points that fall on each element of its tensor.

    `element_axes` has an axis for each dimension of the tensor. With `phased`, a strided dimension is instead counted
    by two new axes, the step and the phase, which keeps a product whole. `reduced` are the axes that the forward
    function reduces along, which are the better ones to sum over. If the tensor is a padded one, `read_shape` is that
    of the tensor which the forward function reads, since an axis that spans that is the better one to solve for.
    """

    def __init__(
        self,
        positions: Positions,
        at: Sequence[Node],
        element_axes: Sequence[Axis],
        reduced: set[Axis],
        phased: bool = False,
        read_shape: Sequence[Expr] | None = None,
    ) -> None:
        self._positions, self._graph, self._reduced = positions, positions.graph, reduced
        self.elements = [positions.new(axis) for axis in element_axes]
        """The element's position along each dimension, in the new variables."""
        self.overhangs: list[int] = []
        """The dimensions whose steps and phases reach outside the tensor."""
        self._own = in_order(frozenset[Axis]().union(*(node.axes for node in at)))
        self.places = {axis: positions.old(axis) for axis in self._own}
        """The value of each axis of the access at a point that falls on the element."""
        self._zeros: list[tuple[Expr, Axis | None]] = []
        """Expressions that must be 0 at such a point, each with the axis that it is about."""
        self._unsolved: list[tuple[Node, int]] = []
        """The indices that are not affine, each with its dimension. They are compared with the element at run time."""
        self._products: list[tuple[Axis, Expr, Expr]] = []
        """Axes, each with a scalar and what their product must be. It is compared in i32, where it may wrap."""
        self._summed: list[Axis] = []
        solved: set[Axis] = set()
        for d in sorted(range(len(at)), key=lambda d: (at[d].op != "index", len(at[d].axes))):
            extent = extent_of(element_axes[d])
            if self._solve_dimension(d, at[d], read_shape[d] if read_shape else extent, extent, phased):
                solved |= at[d].axes
            else:
                self._unsolved.append((at[d], d))
        self.is_gather = all(extent_of(axis) == 1 for axis in self._own if axis not in solved)
        """Whether the points are found cheaply. It is False if that would take a search through a whole axis."""
        self.over = self._sum_over_unsolved()
        """The new axes that number the points on one element."""

    def _solve_dimension(self, d: int, index: Node, extent: Expr, padded: Expr, phased: bool) -> bool:
        """Solves the index of dimension `d`, given its extent without and with padding. False if it is not affine."""
        positions, form = self._positions, self._positions.form(index)
        if form is None:
            return False
        form, target = form.substitute(self._by_name()), self.elements[d]
        divisor = form.atom.operands[1] if form.atom and form.atom.operator == "//" else None
        if form.atom and divisor is not None and divisor.literal and positions.unknowns(form):
            if not (linear := positions.linear(form.atom.operands[0])) or not self._can_solve(linear[0]):
                return False
            self._summed.append(within := self._graph.axis("within", divisor))
            self._solve(linear[0], target * divisor + positions.new(within) - linear[1], extent)
            return True
        if not (linear := positions.linear(form)) or not self._can_solve(linear[0]):
            return False
        terms, offset = linear
        lead = self._lead(terms, extent)
        if phased and lead and terms[lead] != 1 and not positions.has_axes(offset) and self._has_phases(terms, lead):
            stride = terms[lead]
            if stride.literal or offset == 0:
                self._by_phase(terms, lead, *self._count_in_strides(d, padded, stride, offset, lead), extent)
                return True
        self._solve(terms, target - offset, extent)
        return True

    def _can_solve(self, terms: dict[Axis, Expr]) -> bool:
        """Whether a sum of axes times coefficients has an axis to solve for."""
        return not terms or self._lead(terms, Expr(0)) is not None

    def _lead(self, terms: dict[Axis, Expr], extent: Expr) -> Axis | None:
        """The axis of a sum to solve for, or None. The others are summed over, so it should be the longest."""
        for axis in terms:
            if len(terms) > 1 and self._is_outermost(terms, axis):
                return axis
        symbols = set(extent.variables())

        def rank(axis: Axis) -> tuple[bool, bool, int, int]:
            length = extent_of(axis)
            spans_it = not symbols.isdisjoint(length.variables())
            return spans_it, axis not in self._reduced, min(length.high, _LONG), abs(terms[axis].constant)

        best = max((axis for axis in terms if terms[axis].literal), key=rank, default=None)
        # A stride that is a scalar costs more to divide by, so it leads only where it is plainly the better one.
        strided = max((axis for axis in terms if _is_scalar(terms[axis])), key=rank, default=None)
        return strided if strided and (not best or rank(strided)[:2] > rank(best)[:2]) else best

    def _is_outermost(self, terms: dict[Axis, Expr], lead: Axis) -> bool:
        """Whether the other terms together stay below the coefficient of `lead`, as the lower digits of a number do."""
        reach = total(c * (extent_of(axis) - 1) for axis, c in terms.items() if axis is not lead)
        canonical = self._positions.canonical
        others = {axis: c for axis, c in terms.items() if axis is not lead}
        are_digits = all(c.low >= 0 for c in terms.values()) and at_most(canonical(reach), canonical(terms[lead] - 1))
        return are_digits and self._can_solve(others)

    def _has_phases(self, terms: dict[Axis, Expr], lead: Axis) -> bool:
        """Whether the remainder by the coefficient of `lead` tells which values the other axes can have."""
        others = [c for axis, c in terms.items() if axis is not lead]
        return self._is_outermost(terms, lead) or (others == [1] and (terms[lead].literal or 0) > 1)

    def _count_in_strides(self, d: int, extent: Expr, stride: Expr, offset: Expr, lead: Axis) -> tuple[Expr, Expr]:
        """Makes dimension `d` run over steps and phases.

        Gives the quotient and remainder of `element - offset` by `stride`.
        """
        positions, graph = self._positions, self._graph
        if offset == 0 and positions.same(stride * extent_of(lead), extent):
            steps, skipped = extent_of(lead), Expr(0)
        else:
            stride = maximum(stride, 1)
            skipped = ceil_div(offset, stride) if offset != 0 else offset
            steps = maximum(ceil_div(extent - offset + skipped * stride, stride), 0)
            self.overhangs.append(d)
        step, phase = positions.new(graph.axis(lead.name, steps)), positions.new(graph.axis("phase", stride))
        self.elements[d] = (step - skipped) * stride + phase + offset
        return step - skipped, phase

    def _solve(self, terms: dict[Axis, Expr], target: Expr, extent: Expr) -> None:
        """Assigns axes so that the sum of the terms equals `target`."""
        lead = self._lead(terms, extent)
        if lead is None:
            self._zeros.append((target, None))
        elif len(terms) > 1 and terms[lead] != 1 and self._has_phases(terms, lead):
            self._by_phase(terms, lead, *divmod(target, maximum(terms[lead], 1)), extent)
        else:
            left = target - total(c * self._positions.old(axis) for axis, c in terms.items() if axis is not lead)
            if terms[lead].literal is None:
                self._by_scalar(lead, terms[lead], left)
                return
            stride = terms[lead].constant
            quotient, remainder = divmod(left if stride > 0 else -left, abs(stride))
            self._zeros.append((remainder, lead))
            self._assign(lead, quotient)

    def _by_scalar(self, lead: Axis, stride: Expr, left: Expr) -> None:
        """Solves `stride * lead == left`, for a stride that is known only at run time and may be any number.

        If it is 0, or so large that the product may wrap, several values of `lead` can fit. Then all are tried, along
        an axis that otherwise has one position.
        """
        length, sign = extent_of(lead), maximum(minimum(stride, 1), -1)
        size = maximum(maximum(stride, -maximum(stride, -INT_MAX)), 0)
        most = Expr(INT_MAX - 1) // maximum(length - 1, 1)
        divides = maximum(minimum(minimum(size, most + 1 - size), 1), 0)
        self._summed.append(tried := self._graph.axis(lead.name, maximum((1 - divides) * length, 1)))
        place = left // maximum(size, 1) * (sign * divides) + self._positions.new(tried)
        self._products.append((lead, stride, left))
        self._assign(lead, place)

    def _by_phase(self, terms: dict[Axis, Expr], lead: Axis, step: Expr, phase: Expr, extent: Expr) -> None:
        """Solves a strided sum, given the quotient and the remainder of its target by the stride."""
        others = {axis: c for axis, c in terms.items() if axis is not lead}
        if self._is_outermost(terms, lead):
            self._assign(lead, step)
            self._solve(others, phase, extent)
            return
        (tap,) = others
        self._summed.append(back := self._graph.axis(tap.name, ceil_div(extent_of(tap), terms[lead])))
        self._assign(lead, step - self._positions.new(back))
        self._assign(tap, self._positions.new(back) * terms[lead] + phase)

    def _by_name(self) -> dict[str, Expr]:
        """The places, by the names of their old variables."""
        return {old_name(axis): place for axis, place in self.places.items()}

    def _assign(self, axis: Axis, place: Expr) -> None:
        """Puts the solution for an axis into all that has been found so far."""
        values = {old_name(axis): place}
        self.places = {own: known.substitute(values) for own, known in self.places.items()}
        self._zeros = [(zero.substitute(values), about) for zero, about in self._zeros]
        self._products = [(lead, stride, left.substitute(values)) for lead, stride, left in self._products]

    def _sum_over_unsolved(self) -> list[Axis]:
        """Gives each axis that is still unsolved a new one to be summed over, and lists all such axes."""
        for axis in self._own:
            if self.places[axis] == self._positions.old(axis):
                self._summed.append(self._graph.axis(axis.name, extent_of(axis)))
                self._assign(axis, self._positions.new(self._summed[-1]))
        return self._summed

    def conditions(self) -> list[HitCondition]:
        """The conditions that all hold at exactly those points which exist, and which fall on the element."""
        positions, graph = self._positions, self._graph
        found = [HitCondition(graph.op("eq", positions.node(zero), 0), axis) for zero, axis in self._zeros if zero != 0]
        for lead, stride, left in self._products:
            reached = graph.op("mul", positions.node(self.places[lead]), graph.size(stride))
            found.append(HitCondition(graph.op("eq", reached, positions.node(left)), lead))
        for axis, place in self.places.items():
            if positions.renamed(axis, place):
                continue
            if not at_most(0, place):
                found.append(HitCondition(graph.op("le", 0, positions.node(place)), axis, True))
            if not at_most(place + 1, extent_of(axis)):
                found.append(
                    HitCondition(graph.op("lt", positions.node(place), graph.size(extent_of(axis))), axis, True)
                )
        for index, d in self._unsolved:
            sides = positions.moved(index, self.places), positions.node(self.elements[d])
            found.append(HitCondition(graph.op("eq", *sides)))
        return found


def _is_scalar(coefficient: Expr) -> bool:
    """Whether a coefficient is a scalar argument, and nothing more."""
    atom = coefficient.atom
    return atom is not None and not atom.operator and not is_extent_symbol(atom.text)

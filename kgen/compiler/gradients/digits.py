"""Splits the axes that a load sees through `// p` or `% p` into two digits each, which makes its indices affine.

With `o = 16 * high + low`, the index `o // 16 * 16 + c` of a grouped convolution is `16 * high + c`. No index has `low`
then, so the gradient is summed along it, and is a product.
"""

from __future__ import annotations

from collections.abc import Iterator

from kgen.compiler.gradients.backward_graph import GatedTerm, LoadGradient, factors_of
from kgen.compiler.gradients.positions import Positions, old_name
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import Expr, ceil_div, minimum
from kgen.ir.nodes import Axis, Node, all_axes

_MOST_SPLITS = 8


def in_digits(positions: Positions, load: LoadGradient, reduced: set[Axis]) -> LoadGradient | None:
    """The same gradient, with such axes split. None if there are none, or if some index is not a formula.

    The digits of an axis that is among `reduced` are added to those.
    """
    graph = positions.graph
    forms = [form for index in load.at if (form := positions.form(index)) is not None]
    if len(forms) < len(load.at):
        return None
    own = all_axes(load.at)
    axes, places, bounds = set(own), {axis: positions.old(axis) for axis in own}, list[Expr]()
    for _ in range(_MOST_SPLITS):
        divisions = [division for form in forms for division in _divisions(positions, form)]
        if not divisions:
            break
        axis, period = min(divisions, key=lambda division: division[1])
        extent = extent_of(axis)
        high = graph.axis(f"{axis.name}_high", ceil_div(extent, period))
        is_whole = positions.canonical(extent).divisible_by(period)
        low = graph.axis(f"{axis.name}_low", Expr(period) if is_whole else minimum(extent, period))
        axes = axes - {axis} | {high, low}
        reduced.update([high, low] if axis in reduced else [])
        values = {old_name(axis): positions.old(high) * period + positions.old(low)}
        bounds += [] if is_whole else [positions.old(axis) - extent]
        forms, bounds = ([value.substitute(values) for value in some] for some in (forms, bounds))
        places = {whole: place.substitute(values) for whole, place in places.items()}
    if axes == own:
        return None
    fresh = {old_name(axis): positions.new(axis) for axis in axes}
    places = {axis: place.substitute(fresh) for axis, place in places.items()}
    at = tuple(positions.node(form.substitute(fresh)) for form in forms)
    exists = [graph.op("lt", positions.node(bound.substitute(fresh)), 0) for bound in bounds]
    return LoadGradient(at, _summed(positions, load.term, places, exists, frozenset(axes) - all_axes(at)))


def _divisions(positions: Positions, form: Expr) -> Iterator[tuple[Axis, int]]:
    """Each bare axis that an expression divides by a number, with that number."""
    for monomial, _ in form.terms:
        for atom in monomial:
            if atom.operator in ("//", "%"):
                axis, period = positions.axis_of(atom.operands[0]), atom.operands[1].literal
                if axis and period:
                    yield axis, period
            for operand in atom.operands:
                yield from _divisions(positions, operand)


def _summed(
    positions: Positions, term: GatedTerm, places: dict[Axis, Expr], exists: list[Node], over: frozenset[Axis]
) -> GatedTerm:
    """Moves a term to the digits, and sums it along those that no index has, over the points that exist.

    A sum joins that sum, and a product is masked factor by factor, so that the whole can be tiled.
    """
    graph, value = positions.graph, term.value
    gates = tuple(positions.moved(gate, places) for gate in term.gates)
    if value in graph.sums:
        bound = {axis: graph.axis(axis.name, extent_of(axis)) for axis in value.attrs["over"]}
        places = {**places, **{axis: positions.new(fresh) for axis, fresh in bound.items()}}
        value, over = value.args[0], over.union(bound.values())
    factors = [positions.moved(factor, places) for factor in factors_of(value)]

    def can_mask(test: Node) -> bool:
        """Whether every factor that differs between the points which exist and those which do not can take the test."""
        varying = [factor for factor in factors if factor.axes & test.axes & over]
        return bool(varying) and all(test.axes <= factor.axes for factor in varying)

    inner = list(filter(can_mask, exists))
    factors = [graph.masked(factor, [test for test in inner if test.axes <= factor.axes]) for factor in factors]
    gates += tuple(test for test in exists if test not in inner)
    return graph.summed(GatedTerm(graph.fold("mul", factors), gates), over)

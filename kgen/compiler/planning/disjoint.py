"""Proves that two stores never fall on one element, so that their order does not matter."""

from collections import Counter

from kgen.compiler.planning.dataflow import HOST_DEPTH, cone, fits_i32, host_value, position
from kgen.ir.index import INT_MAX, Expr, at_most
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices, spans

_Linear = dict[Axis | None, int]
"""The coefficient of each axis, and under None the constant."""


def are_disjoint(a: Node, b: Node) -> bool:
    """True for such as `out[2 * i]` and `out[2 * i + 1]`, or `out[i]` and `out[i + 8]` where i is below 8."""
    pairs = zip(map(_linear, indices(a)), map(_linear, indices(b)), strict=True)
    return any(x is not None and y is not None and _never_equal(x, y) for x, y in pairs)


def _linear(node: Node, depth: int = 8) -> _Linear | None:
    if node.op == "index":
        return {node.attrs["axis"]: 1}
    if (value := host_value(node)) is not None:
        return None if value.literal is None else {None: value.literal}
    if node.op not in ("add", "sub", "mul") or depth == 0:
        return None
    a, b = (_linear(arg, depth - 1) for arg in node.args)
    if a is None or b is None:
        return None
    if node.op == "mul":
        a, b = (b, a) if a.keys() == {None} else (a, b)
        return {axis: c * b[None] for axis, c in a.items()} if b.keys() == {None} else None
    total = Counter(a)
    (total.update if node.op == "add" else total.subtract)(b)
    return dict(total)


def _never_equal(a: _Linear, b: _Linear) -> bool:
    terms, others = ({axis: c for axis, c in side.items() if axis and c} for side in (a, b))
    if terms != others:
        return False
    reach = {axis: abs(c) * max(axis.extent.high - 1 if axis.extent else INT_MAX, 0) for axis, c in terms.items()}
    gap = abs(a.get(None, 0) - b.get(None, 0))
    if sum(reach.values()) + gap > INT_MAX:
        return False
    # Modulo one coefficient, the terms that it does not divide must be unable to make up the gap.
    for modulus in (2**32, *map(abs, terms.values())):
        slack = sum(reach[axis] for axis, c in terms.items() if c % modulus)
        if slack < gap % modulus < modulus - slack:
            return True
    return False


def is_injective(store: Node) -> bool:
    """Whether no two points of a store can fall on one element."""
    told_apart = {axis for node in indices(store) if (axis := _monotonic_axis(node))}
    told_apart.update(*(_digits(node, "fault" in store.attrs) for node in indices(store) if len(node.axes) > 1))
    windows = {axis for span in spans(store) if "length" in span.attrs for axis in span.axes}
    return store.axes - windows <= told_apart


def keeps_apart(accesses: list[Node], axis: Axis) -> bool:
    """Whether all of a tensor's accesses have one index for some dimension, which differs all along an axis."""
    for column in zip(*map(position, accesses), strict=True):
        index = column[0]
        if len(set(column)) == 1 and (index is axis or (isinstance(index, Node) and _is_formula_of(index, axis))):
            return True
    return False


def _is_formula_of(index: Node, axis: Axis) -> bool:
    """Whether an index is such as `2 * axis + 1`, and the same in every round of any loop."""
    return _monotonic_axis(index) is axis and all(node.op not in ("load", "param") for node in cone([index]))


def _monotonic_axis(node: Node) -> object:
    while node.op in ("add", "sub", "neg", "mul") and len(moving := [a for a in node.args if a.axes]) == 1:
        if node.op == "mul" and not any(a.op == "const" and 0 < abs(a.attrs["value"]) <= 64 for a in node.args):
            return None
        node = moving[0]
    return node.attrs["axis"] if node.op == "index" else None


def _digits(node: Node, may_wrap: bool) -> set[Axis]:
    """The axes of an index like `block * n + j`, if each steps over all that the lesser ones reach."""
    steps = _steps(node, HOST_DEPTH) or {}
    reach = Expr(0)
    for axis in sorted(steps, key=lambda axis: (steps[axis].low, steps[axis].high, -axis.number)):
        if axis.extent is None or not (axis.extent == 1 or at_most(reach + 1, steps[axis])):
            return set()
        reach += steps[axis] * (axis.extent - 1)
    return set() if may_wrap and not fits_i32(reach) else set(steps)


def _steps(node: Node, depth: int) -> dict[Axis, Expr] | None:
    """What each axis is multiplied by, in a sum of such products."""
    if node.op == "index" or not node.axes:
        return dict.fromkeys(node.axes, Expr(1))
    if node.op not in ("add", "mul") or depth == 0:
        return None
    first, second = (_steps(arg, depth - 1) for arg in node.args)
    if first is None or second is None or first.keys() & second.keys():
        return None
    if node.op == "add":
        return first | second
    factor = host_value(node.args[1 if first else 0])
    return None if factor is None else {axis: step * factor for axis, step in (first | second).items()}

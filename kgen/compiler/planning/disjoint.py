"""Proves that stores never fall on the same element, so that their order does not matter.

Each test is true only if there is a proof. False means that the elements may meet, and not that they do.
"""

from collections import Counter

from kgen.compiler.planning.dataflow import HOST_DEPTH, cone, fits_i32, host_value, is_window, position
from kgen.ir.index import INT_MAX, Expr, at_most
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices, spans

_Linear = dict[Axis | None, int]
"""An index as a sum: the coefficient of each axis, and under the key None the constant."""
_LINEAR_DEPTH = 8
"""How many ops deep an index is followed to find its linear form."""
_LARGEST_STEP = 64
"""The largest factor by which an index may be scaled and still count as monotonic. A hash's is large, and wraps."""


def are_disjoint(a: Node, b: Node) -> bool:
    """Whether two accesses of one tensor never touch the same element.

    It is true of `out[2 * i]` and `out[2 * i + 1]`, and of `out[i]` and `out[i + 8]` where `i` is below 8.
    """
    pairs = zip(map(_linear, indices(a)), map(_linear, indices(b)), strict=True)
    return any(x is not None and y is not None and _never_equal(x, y) for x, y in pairs)


def _linear(node: Node, depth: int = _LINEAR_DEPTH) -> _Linear | None:
    """An index as a sum of axes with literal coefficients, or None if it is not one."""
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
    if node.op == "add":
        total.update(b)
    else:
        total.subtract(b)
    return dict(total)


def _never_equal(a: _Linear, b: _Linear) -> bool:
    """Whether two linear indices differ at any two points.

    They must have the same terms, and differ in the constant.
    """
    terms, others = ({axis: c for axis, c in side.items() if axis and c} for side in (a, b))
    if terms != others:
        return False
    reach = {axis: abs(c) * max(axis.extent.high - 1 if axis.extent else INT_MAX, 0) for axis, c in terms.items()}
    gap = abs(a.get(None, 0) - b.get(None, 0))
    if sum(reach.values()) + gap > INT_MAX:
        return False
    # Work modulo one coefficient, or modulo 2**32, which keeps every term. The terms that the modulus divides vanish,
    # and the others can move the index by at most `slack`. The indices never meet if that cannot make up the gap.
    for modulus in (2**32, *map(abs, terms.values())):
        slack = sum(reach[axis] for axis, c in terms.items() if c % modulus)
        if slack < gap % modulus < modulus - slack:
            return True
    return False


def is_injective(store: Node) -> bool:
    """Whether no two points of a store can fall on one element."""
    told_apart = {axis for node in indices(store) if (axis := _monotonic_axis(node))}
    told_apart.update(*(_digits(node, "fault" in store.attrs) for node in indices(store) if len(node.axes) > 1))
    # The axis that numbers the windows needs no index, since different windows cover different positions.
    windows = {axis for span in spans(store) if is_window(span) for axis in span.axes}
    return store.axes - windows <= told_apart


def keeps_apart(accesses: list[Node], axis: Axis) -> bool:
    """Whether different positions along an axis always touch different elements, through any of a tensor's accesses.

    That is so if, in some dimension, all the accesses have the same index and it is a one-to-one function of the axis.
    """
    for column in zip(*map(position, accesses), strict=True):
        index = column[0]
        if len(set(column)) == 1 and (index is axis or (isinstance(index, Node) and _is_formula_of(index, axis))):
            return True
    return False


def _is_formula_of(index: Node, axis: Axis) -> bool:
    """Whether an index is a one-to-one function of an axis, such as `2 * axis + 1`, that no loop's round changes."""
    return _monotonic_axis(index) is axis and all(node.op not in ("load", "param") for node in cone([index]))


def _monotonic_axis(node: Node) -> Axis | None:
    """The axis along which an index only rises or only falls, if it depends on no other. Otherwise None."""
    while node.op in ("add", "sub", "neg", "mul") and len(moving := [a for a in node.args if a.axes]) == 1:
        if node.op == "mul" and not any(
            a.op == "const" and 0 < abs(a.attrs["value"]) <= _LARGEST_STEP for a in node.args
        ):
            return None
        node = moving[0]
    return node.attrs["axis"] if node.op == "index" else None


def _digits(node: Node, may_wrap: bool) -> set[Axis]:
    """The axes of an index such as `block * n + j`, if they act as the digits of a number. Otherwise none.

    They do if one step along each axis goes further than all the lesser ones can reach together. `may_wrap` says that
    the index is not known to be in range, so that it must also be proved to fit an i32.
    """
    steps = _steps(node, HOST_DEPTH) or {}
    reach = Expr(0)
    for axis in sorted(steps, key=lambda axis: (steps[axis].low, steps[axis].high, -axis.number)):
        if axis.extent is None or not (axis.extent == 1 or at_most(reach + 1, steps[axis])):
            return set()
        reach += steps[axis] * (axis.extent - 1)
    return set() if may_wrap and not fits_i32(reach) else set(steps)


def _steps(node: Node, depth: int) -> dict[Axis, Expr] | None:
    """The coefficient of each axis, in an index that is a sum of axes times extents. None for any other index."""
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

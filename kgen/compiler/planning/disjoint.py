"""Proves that two stores never fall on one element, so that their order does not matter."""

from collections import Counter

from kgen.compiler.planning.graph import host_value
from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices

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

"""Tells whether the positions of a store may repeat, for a warning. The planner has proofs of its own."""

from kgen.compiler.frontend.values import NO_AXES
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices

_DEEPEST = 16
"""An index that is nested deeper than this is taken to be data."""


def may_repeat(store: Node) -> bool:
    """Whether some axis of a store moves none of its indices in steps."""
    return not store.axes <= NO_AXES.union(*(_stepping_axes(index, _DEEPEST) for index in indices(store)))


def _stepping_axes(index: Node, depth: int) -> frozenset[Axis]:
    """The axes along which an index looks to take each value once, as in `n - i` or `i * n + j`, but not `i + j`."""
    # A parameter with axes is taken to count through an element's own entries, as in a ragged row.
    if index.op in ("index", "param"):
        return index.axes
    moving = [arg for arg in index.args if arg.axes]
    if index.op not in ("add", "sub", "neg", "mul") or not depth:
        return NO_AXES
    if len(moving) == 1:
        return _stepping_axes(moving[0], depth - 1)
    if index.op != "mul" and any(arg.op == "mul" for arg in moving):
        return NO_AXES.union(*(_stepping_axes(arg, depth - 1) for arg in moving))
    return NO_AXES

"""Finds stores whose positions seem to repeat by mistake, to warn of them.

These are guesses, and no plan relies on them.
"""

from collections.abc import Iterator

from kgen.compiler.frontend.values import NO_AXES
from kgen.errors import Source
from kgen.ir.nodes import Axis, Node, in_order, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Function, Tensor, carried, indices, initial_values

_DEEPEST = 16
"""An index that is nested deeper than this is taken to be data."""


def may_repeat(store: Node) -> bool:
    """Whether a store seems to write some element more than once, since one of its axes steps through no index."""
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


def shared_local_arrays(function: Function) -> Iterator[tuple[str, Source | None]]:
    """Yields a warning for each tensor that looks meant as a local array, but has no dimension for the elements.

    Such a tensor is made, read and not returned, and all elements of a loop begin by storing at the same position of
    it.
    """
    nodes = list(walk(function.body))
    suspects = {node.attrs["tensor"] for node in nodes if node.op == "load"} & {*function.made} - {*function.returns}
    if not suspects:
        return
    # The values with axes that are the same for all elements in a first round.
    alike: set[Node] = set()

    def is_alike(node: Node) -> bool:
        return not node.axes or node in alike

    for node in nodes:
        if node.op in ("range", "while"):
            starts = zip(carried(node), initial_values(node), strict=True)
            alike.update(param for param, start in starts if is_alike(start))
            alike.update(node.body.params[:1] if node.op == "range" and is_alike(node.args[0]) else ())
        elif node.op in POINTWISE and all(map(is_alike, _sources(node))):
            alike.add(node)
        elif node.op == "store" and node.attrs["mode"] == "set" and node.attrs["tensor"] in suspects:
            varying = [index for index in indices(node) if index.axes]
            if varying and all(map(is_alike, varying)) and _follows_a_loop(varying):
                suspects.remove(tensor := node.attrs["tensor"])
                remedy = local_array_remedy(tensor, node.axes)
                yield f"all elements store at the same positions of {tensor.name}, and any one wins. {remedy}", node.at


def _sources(node: Node) -> tuple[Node, ...]:
    """The operands of a pointwise op, less one that only chooses between the others."""
    return node.args[1:] if node.op == "where" else node.args


def _follows_a_loop(values: list[Node]) -> bool:
    """Whether some of these are computed from a loop's own variables, and not merely chosen among numbers."""
    pending, seen = list(values), set(values)
    while pending:
        node = pending.pop()
        if node.op == "param":
            return True
        fresh = [arg for arg in _sources(node) if arg.axes and arg not in seen]
        seen.update(fresh)
        pending += fresh
    return False


def local_array_remedy(tensor: Tensor, axes: frozenset[Axis]) -> str:
    """How to give each element along some axes its own part of a tensor."""
    names = ", ".join(axis.name for axis in in_order(axes))
    return f"For an array of each element's own, give it a dimension for {names}, and use {tensor.name}[{names}, ...]."

"""Reads an element once where several arms of an `if` read it, as a parser does with `text[at]`."""

from kgen.compiler.planning.dataflow import cone, replace
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Block, Node, all_axes, walk
from kgen.ir.tensor import Tensor, checked_where, fill_of, indices, written_tensors

_Loads = dict[tuple[Tensor, tuple[Node, ...]], tuple[Node, ...]]
"""The checked loads so far, by their tensor and indices."""


def share_loads(state: PlanningState) -> None:
    """Replaces a masked load by an earlier one of the same element, if that is checked wherever this one is.

    It must run before `check_bounds`, which then has fewer checks to make.
    """
    written = written_tensors(walk(state.body))
    if shared := _share_in(state.body, {}, written):
        replace(state.body, shared)


def _share_in(block: Block, known: _Loads, written: set[Tensor]) -> dict[Node, Node]:
    """Drops a block's needless loads, and gives the earlier load that stands for each."""
    shared: dict[Node, Node] = {}
    for node in block.nodes:
        if node.block:
            shared |= _share_in(node.block, known.copy(), written)
        elif node.op == "load" and node.attrs["tensor"] not in written and _is_checked_by_element(node):
            key = node.attrs["tensor"], tuple(shared.get(index, index) for index in indices(node))
            if earlier := next((load for load in known.get(key, ()) if _covers(load, node)), None):
                shared[node] = earlier
            else:
                known[key] = (*known.get(key, ()), node)
    block.nodes = [node for node in block.nodes if node not in shared]
    return shared


def _is_checked_by_element(load: Node) -> bool:
    """Whether a load raises on a bad index, and has no axes but those of its indices."""
    return (fill_of(load) is None or checked_where(load) is not None) and load.axes == all_axes(indices(load))


def _covers(earlier: Node, later: Node) -> bool:
    """Whether the later load is masked, and its mask holds only where the earlier one's does."""
    wider, narrower = checked_where(earlier), checked_where(later)
    return narrower is not None and (wider is None or wider in cone([narrower], lambda node: node.op == "and"))

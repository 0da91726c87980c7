"""Takes out of each reduction the axes that its term does not have.

Along such an axis the term only repeats, so a sum is the term times the extent, and a maximum is the term. Nothing in
memory runs along the axis either, so no schedule would share it among threads, and one thread would loop over it all.
"""

from kgen.compiler.planning.identities import identity_of, reducing_op
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import clamped
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.tensor import spans
from kgen.ir.types import boolean

_KINDS = "sum", "max", "min", "any", "all"


def drop_repeated_terms(state: PlanningState) -> None:
    """Rewrites the reductions. It must run after `check_bounds`, which needs to see when they are empty."""
    for block in [state.body, *(node.block for node in walk(state.body) if node.block)]:
        write = Writer()
        for node in block.nodes:
            if repeating := _repeating_axes(node):
                write.redefine(node, _without(node, repeating, write))
            else:
                write.nodes.append(node)
        block.nodes = write.nodes


def _repeating_axes(node: Node) -> list[Axis]:
    """The axes of a reduction that have an extent, and that neither its term nor its spans depend on."""
    if node.op != "reduce" or node.attrs["kind"] not in _KINDS:
        return []
    return [a for a in node.attrs["over"] if a.extent is not None and all(a not in arg.axes for arg in node.args)]


def _without(node: Node, repeating: list[Axis], write: Writer) -> Node:
    """Writes a reduction over its other axes, and then what the `repeating` ones do to that. Gives the last node."""
    kind, dtype, result = node.attrs["kind"], node.dtype, node.args[0]
    if rest := tuple(axis for axis in node.attrs["over"] if axis not in repeating):
        result = write.add("reduce", dtype, result, *spans(node), **node.attrs | {"over": rest})
        result.at = node.at
    nothing = write.add("const", dtype, value=identity_of(reducing_op(kind, dtype), dtype))
    for axis in repeating:
        assert axis.extent is not None
        count = write.size(clamped(axis.extent))
        if kind == "sum":
            result = write.add("mul", dtype, result, write.cast(count, dtype))
        result = write.add("where", dtype, write.add("lt", boolean, write.size(0), count), result, nothing)
    return result

"""Replaces a `tiles` loop by its body, run once on the whole span, wherever going chunk by chunk saves nothing.

The language says that the result of such a loop may not depend on its chunk size, so one chunk is always a right way to
run it. Attention keeps its loop, since the scores would otherwise go through memory. A running maximum does not.
"""

from kgen.compiler.planning.dataflow import host_value, replace
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.ownership import coupled_axes
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import maximum
from kgen.ir.nodes import Block, Node, in_order, walk
from kgen.ir.tensor import bound_axes, carried, checked_where, indices, initial_values, next_values, stored
from kgen.ir.types import boolean, i32

_KEEPS = Topic("{} makes one pass, a chunk at a time", "{} is taken as a single chunk")


def flatten_tiles(state: PlanningState) -> None:
    """Replaces each `tiles` loop that is not worth keeping by its body.

    It needs `check_bounds` to have run, and leaves no `tiles` loop that has a store.
    """
    new: dict[Node, Node] = {}

    def visit(block: Block) -> None:
        write = Writer()
        finals: dict[Node, list[Node]] = {}
        for node in block.nodes:
            if node.block:
                visit(node.block)
            if node.op == "tiles" and not _is_worth_keeping(state, node):
                finals[node] = _inline(node, write, new)
                state.flattened[bound_axes(node)[0]] = node.args[0]
            elif node.op == "result" and node.args[0] in finals:
                new[node] = finals[node.args[0]][node.attrs["position"]]
            else:
                write.nodes.append(node)
        block.nodes = write.nodes
        if finals:
            replace(block, new)

    visit(state.body)
    replace(state.body, new)


def _is_worth_keeping(state: PlanningState, loop: Node) -> bool:
    """Whether a loop can stay and should. It pays only with a product, whose results then never go through memory."""
    inside = list(walk(loop.body))
    if coupled_axes(loop) or any(n.op in ("store", "scan") or (n.block and coupled_axes(n)) for n in inside):
        return False
    return any(find_product(state, node) for node in inside) and state.decisions.decide(_KEEPS, loop, guess=True)


def _inline(loop: Node, write: Writer, new: dict[Node, Node]) -> list[Node]:
    """Writes a loop's body in its place, and gives its results.

    It adds to `new` what replaces the loop's parameters.
    """
    span, chunk = loop.args[0], loop.body.params[0]
    start, stop = map(host_value, span.args)
    # If it runs from 0 to a stop that the host knows, the axis becomes an ordinary one and needs no span.
    whole = start == 0 and stop is not None
    if whole and stop is not None:
        span.attrs["over"][0].extent = maximum(stop, 0)
    runs = write.add("lt", boolean, *span.args)
    blocks = [loop.body, *(node.block for node in walk(loop.body) if node.block)]
    for block, node in [(inner, node) for inner in blocks for node in inner.nodes]:
        if node.op == "store" and chunk not in node.args:
            value, where = stored(node)
            guard = Node("and", boolean, (where, runs), axes=where.axes | runs.axes)
            node.args = (*indices(node), value, guard, *node.args[len(indices(node)) + 2 :])
            block.nodes.insert(block.nodes.index(node), guard)
        if node.op == "load" and "fault" in node.attrs and node.axes.isdisjoint(span.attrs["over"]):
            _check_only_if(runs, node, block)
        if whole and chunk in node.args:
            node.args = tuple(arg for arg in node.args if arg is not chunk)
    new[chunk] = span
    new.update(zip(carried(loop), initial_values(loop), strict=True))
    write.nodes += loop.body.nodes
    pairs = zip(next_values(loop), initial_values(loop), strict=True)
    return [write.add("where", last.dtype, runs, last, first) for last, first in pairs]


def _check_only_if(runs: Node, load: Node, block: Block) -> None:
    """Makes a load's bounds check depend on `runs`, the condition that its loop had any round.

    The body now runs even where the span is empty, and a load that never happened must raise nothing.
    """
    write, lacked = Writer(), in_order(runs.axes - load.axes)
    if not is_storable(lacked):
        return
    if lacked:
        runs = write.add("reduce", boolean, runs, kind="any", over=lacked)
    if where := checked_where(load):
        runs = write.add("and", boolean, where, runs)
    load.args = (*indices(load), runs, write.cast(write.add("const", i32, value=0), load.dtype))
    write.insert_before(load, block)

"""Saves trips through memory, by removing loads of what was just stored, and stores that nothing reads."""

from kgen.compiler.planning.dataflow import host_blocks, position, replace, stores_in, used_only_by
from kgen.compiler.planning.disjoint import is_injective
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Block, Node, remove_dead, walk
from kgen.ir.tensor import Tensor, fill_of, reads_memory, spans, stored


def forward_stores(state: PlanningState) -> None:
    """Gives a load the value that was just stored at its position, and drops the stores that nothing then reads.

    This is what fuses `tmp[i] = f(x[i])` with `out[i] = g(tmp[i])`. It needs loops to be placed, and leaves the loops
    inside a dispatch as they are.
    """
    forwarded: dict[Node, Node] = {}
    for block in host_blocks(state.body):
        forwarded |= _forward(block)
    replace(state.body, forwarded)
    remove_unused(state)


def _forward(block: Block) -> dict[Node, Node]:
    """Drops the overwritten stores of a block, and gives the stored value for each load that needs no memory."""
    latest: dict[Tensor, Node] = {}
    sources: dict[Node, Node] = {}
    replaced, read_elsewhere, read_in_loops = set[Node](), set[Node](), set[Node]()
    for node in block.nodes:
        store = latest.get(node.attrs["tensor"]) if "tensor" in node.attrs else None
        if node.block:
            tensors = {inner.attrs["tensor"] for inner in walk(node.block) if inner.op == "load"}
            read_in_loops.update(latest[tensor] for tensor in tensors if tensor in latest)
        elif store and node.op == "load":
            if fill_of(node) is None and position(store) == position(node):
                sources[node] = store
            else:
                read_elsewhere.add(store)
        for written in stores_in(node):
            latest.pop(written.attrs["tensor"], None)
        if node.op == "store" and always_lands(node):
            if store and position(store) == position(node) and store.axes == node.axes:
                replaced.add(store)
            latest[node.attrs["tensor"]] = node
    unread = replaced - read_elsewhere - read_in_loops
    block.nodes = [node for node in block.nodes if node not in unread]
    # If a store is also read at other positions, all of its loads stay. Otherwise each step in a chain of stencils
    # would compute all the steps before it again.
    values = {load: stored(store)[0] for load, store in sources.items()}
    return {load: value for load, value in values.items() if sources[load] not in read_elsewhere or value.op == "const"}


def always_lands(store: Node) -> bool:
    """Whether every point of a store sets an element of its own, with no condition, span or bounds check."""
    unconditional = stored(store)[1].attrs.get("value") is True and not spans(store) and "fault" not in store.attrs
    return unconditional and store.attrs["mode"] == "set" and is_injective(store)


def remove_unused(state: PlanningState) -> None:
    """Drops the values that nothing uses, and the stores to scratch that nothing reads."""
    remove_dead(state.body, lambda node: node.op == "store")
    read = {node.attrs["tensor"] for node in walk(state.body) if reads_memory(node)} | state.returned
    # A loop writes its results to their homes only if it has stores. So if a home is read, those stores must stay.
    feeding = [node for node in walk(state.body) if not read.isdisjoint(node.attrs.get("homes", {}).values())]
    read |= {store.attrs["tensor"] for loop in feeding for store in stores_in(loop)}

    def matters(node: Node) -> bool:
        tensor = node.attrs.get("tensor")
        return node.op == "store" and (
            tensor in read or "fault" in node.attrs or not state.placement[node.attrs["tensor"]].made
        )

    # A bad index must be found even if only such a store uses what it loads.
    unread = {node for node in walk(state.body) if node.op == "store" and not matters(node)}
    checking = {
        store for store, own in used_only_by(unread, state.body).items() if any("fault" in n.attrs for n in own)
    }
    remove_dead(state.body, lambda node: matters(node) or node in checking)

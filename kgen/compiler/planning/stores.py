"""Rewrites of stores that save atomics, rounding and trips through memory."""

from kgen.compiler.planning.graph import host_blocks, is_injective, position, replace, stores_in
from kgen.compiler.planning.work import Work, Writer, dense_strides
from kgen.errors import CompileError
from kgen.ir.nodes import Block, Node, remove_dead, walk
from kgen.ir.tensor import Tensor, fill_of, indices, spans, stored
from kgen.ir.types import boolean, carrier, f32, i64

_LARGEST_TALLY = 2048


def combining_op(store: Node) -> str:
    """The pointwise op with which an accumulating store joins its value to the old one."""
    on_bools = store.attrs["tensor"].dtype == boolean
    ops = {"add": "or", "max": "or", "min": "and"} if on_bools else {"add": "add", "max": "maximum", "min": "minimum"}
    return ops[store.attrs["mode"]]


def is_tally(work: Work, node: Node) -> bool:
    """Whether a statement accumulates very many values into a small, dense tensor."""
    if node.op != "store" or node.attrs["mode"] == "set":
        return False
    tensor, storage = node.attrs["tensor"], work.storage[node.attrs["tensor"]]
    is_dense = storage.offset == 0 and storage.strides == dense_strides(tensor.shape)
    is_small = tensor.dtype.itemsize == 4 and 0 < tensor.size.high <= _LARGEST_TALLY
    return is_dense and is_small and work.points(node.axes) >= 64 * work.typical(tensor.size)


def avoid_atomics(block: Block) -> None:
    """Turns an accumulating store that has no duplicate positions into a load and a plain store."""
    write = Writer()
    for node in block.nodes:
        if node.block:
            avoid_atomics(node.block)
        elif node.op == "store" and node.attrs["mode"] != "set":
            tensor: Tensor = node.attrs["tensor"]
            if is_injective(node):
                value, where = stored(node)
                operands = [write.cast(v, carrier(tensor.dtype)) for v in (write.load(tensor, indices(node)), value)]
                joined = write.cast(write.add(combining_op(node), carrier(tensor.dtype), *operands), tensor.dtype)
                node.args = (*indices(node), joined, where, *spans(node))
                node.attrs["mode"] = "set"
            elif tensor.dtype == i64:
                remedy = "Accumulate into an i32, u32 or f32 tensor."
                raise CompileError("devices cannot accumulate i64 at positions that may repeat", node.at, remedy)
        write.nodes.append(node)
    block.nodes = write.nodes


def widen_accumulation(work: Work) -> None:
    """Sums into f16 and bf16 through an f32 copy, so that they are rounded once and not at every term."""
    for block in host_blocks(work.body):
        write = Writer()
        for node in block.nodes:
            tensor = node.attrs["tensor"] if node.op == "store" and node.attrs["mode"] == "add" else None
            if tensor and tensor.dtype.kind == "f" and tensor.dtype != f32:
                wide = node.attrs["tensor"] = work.scratch(tensor.name, f32, tensor.shape)
                write.copy(work, tensor, wide)
                value, where = stored(node)
                node.args = (*indices(node), write.cast(value, f32), where, *spans(node))
                write.nodes.append(node)
                write.copy(work, wide, tensor)
            else:
                write.nodes.append(node)
        block.nodes = write.nodes


def forward_stores(work: Work) -> None:
    """Gives a load the value that was just stored at its position, and drops stores that nothing then reads."""
    forwarded: dict[Node, Node] = {}
    for block in host_blocks(work.body):
        forwarded |= _forward(block)
    replace(work.body, forwarded)
    remove_unused(work)


def _forward(block: Block) -> dict[Node, Node]:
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
        if node.op == "store" and _always_lands(node):
            if store and position(store) == position(node) and store.axes == node.axes:
                replaced.add(store)
            latest[node.attrs["tensor"]] = node
    unread = replaced - read_elsewhere - read_in_loops
    block.nodes = [node for node in block.nodes if node not in unread]
    # What must be read from memory anyway is not also computed afresh: a chain of stencils would redo all before it.
    values = {load: stored(store)[0] for load, store in sources.items()}
    return {load: value for load, value in values.items() if sources[load] not in read_elsewhere or value.op == "const"}


def _always_lands(store: Node) -> bool:
    unconditional = stored(store)[1].attrs.get("value") is True and not spans(store) and "fault" not in store.attrs
    return unconditional and store.attrs["mode"] == "set" and is_injective(store)


def remove_unused(work: Work) -> None:
    remove_dead(work.body, lambda node: node.op == "store")
    read = {node.attrs["tensor"] for node in walk(work.body) if node.op == "load"} | work.returned
    # A loop gives its results through memory only for as long as it has stores.
    feeding = [node for node in walk(work.body) if not read.isdisjoint(node.attrs.get("homes", {}).values())]
    read |= {store.attrs["tensor"] for loop in feeding for store in stores_in(loop)}

    def matters(node: Node) -> bool:
        tensor = node.attrs.get("tensor")
        return node.op == "store" and (
            tensor in read or "fault" in node.attrs or not work.storage[node.attrs["tensor"]].made
        )

    remove_dead(work.body, matters)

"""Two passes over accumulating stores, such as `out[i] += v`, and the tests that recognise such stores."""

from kgen.compiler.planning.dataflow import host_blocks
from kgen.compiler.planning.disjoint import is_injective, keeps_apart
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.errors import CompileError
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.pacing import is_self_paced, takes_turns
from kgen.ir.tensor import Tensor, dense_strides, indices, spans, stored
from kgen.ir.types import boolean, carrier, f32, i64

_LARGEST_TALLY = 2048
"""The most elements of a tally. They take 8 KiB, which is half of the shared memory that every device has."""


def combining_op(store: Node) -> str:
    """The pointwise op with which an accumulating store combines its value with the old one."""
    on_bools = store.attrs["tensor"].dtype == boolean
    ops = {"add": "or", "max": "or", "min": "and"} if on_bools else {"add": "add", "max": "maximum", "min": "minimum"}
    mode: str = store.attrs["mode"]
    return ops.get(mode, mode)


def accumulates(node: Node) -> bool:
    """Whether a node is a store that only combines values with those in memory, so that their order does not matter."""
    return node.op == "store" and node.attrs["mode"] not in ("set", "report") and not takes_turns(node)


def is_tally(state: PlanningState, node: Node) -> bool:
    """Whether a store accumulates very many values into a small, dense tensor, as a histogram does.

    Lowering gives each workgroup a copy of such a tensor in shared memory.
    """
    if not accumulates(node) or node.attrs["mode"] not in ("add", "min", "max"):
        return False
    tensor, placement = node.attrs["tensor"], state.placement[node.attrs["tensor"]]
    is_dense = placement.offset == 0 and placement.strides == dense_strides(tensor.shape)
    is_small = tensor.dtype.itemsize == 4 and 0 < tensor.size.high <= _LARGEST_TALLY
    return is_dense and is_small and state.points(node.axes) >= state.sizes.tally_updates * state.typical(tensor.size)


def avoid_atomics(state: PlanningState) -> None:
    """Turns each accumulating store whose positions never repeat into a load and a plain store.

    It must run before `place_loops`, which judges a loop by the loads and stores in it. Every accumulating store that
    it leaves becomes an atomic, so it refuses those of i64, for which devices have none.
    """
    _avoid_atomics_in(state.body, None)


def _avoid_atomics_in(block: Block, paced: Node | None) -> None:
    """Rewrites one block. `paced` is the outermost self-paced loop around it, if there is one."""
    write = Writer()
    for node in block.nodes:
        if node.block:
            _avoid_atomics_in(node.block, paced or (node if is_self_paced(node) else None))
        elif accumulates(node):
            tensor: Tensor = node.attrs["tensor"]
            if is_injective(node) and (paced is None or tensor.dtype == i64 or _stays_apart(paced, node)):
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


def _stays_apart(loop: Node, store: Node) -> bool:
    """Whether no point of a store touches the elements of another point, in any round of a loop."""
    accesses = [node for node in walk(loop.body) if node.attrs.get("tensor") is store.attrs["tensor"]]
    return all(keeps_apart(accesses, axis) for axis in store.axes)


def widen_accumulation(state: PlanningState) -> None:
    """Makes each atomic sum into f16 or bf16 go through an f32 copy, so that it is rounded once and not at every term.

    It needs loops to be placed, since the copies in and out are dispatches of their own.
    """
    for block in host_blocks(state.body):
        write = Writer()
        for node in block.nodes:
            tensor = node.attrs["tensor"] if node.op == "store" and node.attrs["mode"] == "add" else None
            if tensor and tensor.dtype.kind == "f" and tensor.dtype != f32:
                wide = node.attrs["tensor"] = state.scratch(tensor.name, f32, tensor.shape)
                write.copy(state, tensor, wide)
                value, where = stored(node)
                node.args = (*indices(node), write.cast(value, f32), where, *spans(node))
                write.nodes.append(node)
                write.copy(state, wide, tensor)
            else:
                write.nodes.append(node)
        block.nodes = write.nodes

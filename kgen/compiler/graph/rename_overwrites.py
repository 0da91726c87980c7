"""Turns an update in place, such as `y += x`, into a call that makes a new buffer, so that it can be fused."""

from kgen.compiler.graph.accesses import covering_stores, is_inlinable, ratio
from kgen.compiler.graph.drop_calls import with_buffers
from kgen.compiler.graph.splicing import Splice
from kgen.ir.graph import Buffer, Call, Graph
from kgen.ir.index import product
from kgen.ir.nodes import Node
from kgen.ir.tensor import Tensor


def rename_overwrites(graph: Graph) -> None:
    """Rewrites each call that sets every element of a buffer which the graph made.

    The last version must stay the original buffer, since that may be a result. So the pass goes backwards, and it is
    the earlier calls that get a new buffer.
    """
    earlier: dict[Buffer, Buffer] = {}
    calls = []
    for recorded in reversed(graph.calls):
        call = with_buffers(recorded, earlier)
        if tensor := _overwritten(call):
            buffer = call.views[tensor].buffer
            before = earlier[recorded.views[tensor].buffer] = Buffer(buffer.dtype, buffer.shape)
            call = _returning(with_buffers(call, {buffer: before}), tensor, buffer)
        calls.append(call)
    graph.calls = calls[::-1]


def _overwritten(call: Call) -> Tensor | None:
    """The argument whose whole buffer a call overwrites, if that is all that it updates. Otherwise None."""
    if call.runner or len(call.updates) != 1 or call.updates[0].role not in ("scratch", "result"):
        return None
    ((tensor, view),) = ((tensor, view) for tensor, view in call.views.items() if view.buffer is call.updates[0])
    is_whole = view.is_dense and view.offset == 0 and ratio(product(view.shape), product(view.buffer.shape)) == 1
    is_alike = view.dtype == view.buffer.dtype
    return tensor if is_whole and is_alike and is_inlinable(call) and covering_stores(call, tensor) else None


def _returning(call: Call, tensor: Tensor, buffer: Buffer) -> Call:
    """The call, with its stores to `tensor` going to a new result in `buffer`."""
    splice = Splice()
    part = splice.part(call)
    result = splice.result(tensor.name, buffer)
    result.shape = tensor.shape

    def redirected(node: Node) -> Node | None:
        if node.op != "store" or node.attrs["tensor"] is not tensor:
            return None
        store = part.copy(node)
        store.attrs["tensor"] = result
        return splice.add(store)

    part.copy_all(redirected)
    return splice.finish()

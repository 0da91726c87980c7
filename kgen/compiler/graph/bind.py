"""Makes the calls that a graph starts from: a kernel bound to its arguments, and a plain copy."""

from collections.abc import Collection, Mapping, Sequence

from kgen.compiler.graph.splicing import Splice
from kgen.ir.graph import Buffer, Call, View
from kgen.ir.index import Expr
from kgen.ir.nodes import Block, Node
from kgen.ir.tensor import Function, Tensor
from kgen.ir.types import boolean


def bound_function(call: Call, values: Mapping[str, Expr], settled: Collection[Node]) -> Function:
    """A kernel's function specialised to one call: with `values` for its symbols, and without the `settled` asserts.

    The parameters keep their names. Those that it does not use are dropped, and so is one that repeats another.
    """
    splice = Splice()
    part = splice.part(call, lambda value: value.substitute(values))

    def dropped(node: Node) -> Node | None:
        """The node itself if it is an assert to leave out. `copy_all` then appends no copy of it."""
        if node.op != "assert":
            return None
        condition = part.copies[node.args[0]]
        is_trivial = condition.op == "eq" and condition.args[0] is condition.args[1] and condition.args[0].op == "size"
        return node if is_trivial or node in settled else None

    part.copy_all(dropped)
    return splice.finish().function


def copying(view: View, buffer: Buffer, order: Sequence[int], sources: tuple[str, ...] = ()) -> Call:
    """Makes a call that copies `view` into `buffer`, with its dimensions in `order`."""
    splice = Splice()
    source, target = Tensor("source", view.dtype, view.shape), Tensor("copy", view.dtype, buffer.shape)
    positions = [splice.index(splice.axis(f"d{d}", extent)) for d, extent in enumerate(view.shape)]
    value = splice.emit("load", view.dtype, *positions, tensor=source)
    always = splice.emit("const", boolean, value=True)
    splice.emit("store", None, *(positions[d] for d in order), value, always, tensor=target, mode="set")
    return Call(Function("copy", (source,), [target], Block(splice.nodes), (target,)), (view,), (buffer,), sources)

"""The small functions through which code on vectors reaches scalar routines and scalar memory."""

from collections.abc import Sequence

from kgen.codegen.tidy.functions import Function
from kgen.ir.emit import Emitter
from kgen.ir.nodes import Block, Node
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, Type, Vector, boolean, i32


def _finished(name: str, emitter: Emitter, params: Sequence[Node], result: Node) -> Function:
    return Function(name, Block(emitter.root.nodes, tuple(params), (result,)))


def for_each_element(function: Function, types: Sequence[Type | None], width: int) -> Function:
    """A function that calls a scalar one on each element of those arguments that are vectors."""
    emitter = Emitter()
    params = [Node("param", type, name=param.name) for param, type in zip(function.body.params, types, strict=True)]
    calls = [
        emitter.add("call", function.type, *(emitter.extract(param, n) for param in params), function=function)
        for n in range(width)
    ]
    name = f"{function.name}_x{width}" if function.name[-1].isdigit() else f"{function.name}{width}"
    return _finished(name, emitter, params, emitter.vector(calls))


def gather(buffer: Buffer, width: int, lane_guards: bool) -> Function:
    """A function that loads an element for each of a vector of indices. One whose guard is false is zero."""
    emitter, name = Emitter(), f"gather_{buffer.name}"
    index = Node("param", Vector(i32, width), name="i")
    if not lane_guards:
        items = [emitter.load(buffer, emitter.extract(index, n)) for n in range(width)]
        return _finished(name, emitter, [index], emitter.vector(items))
    guards = Node("param", Vector(boolean, width), name="in_range")
    found = emitter.var(emitter.vector([emitter.const(0, buffer.element)] * width), "items")
    for n in range(width):
        with emitter.when(emitter.extract(guards, n)):
            emitter.add("set", None, found, emitter.load(buffer, emitter.extract(index, n)), position=n)
    return _finished(name, emitter, [index, guards], emitter.get(found))


def fold_of_four(root: Node, dtype: DType) -> Function:
    """A function that combines the four elements of a vector in pairs, with the op of `root`."""
    emitter, vector = Emitter(), Node("param", Vector(dtype, 4), name="v")

    def combine(a: Node, b: Node) -> Node:
        return emitter.add(root.op, dtype, a, b, **root.attrs)

    x, y, z, w = (emitter.extract(vector, n) for n in range(4))
    name = root.attrs["function"].name if root.op == "call" else {"add": "sum", "mul": "product"}.get(root.op, root.op)
    return _finished(f"{name}_of_4", emitter, [vector], combine(combine(x, y), combine(z, w)))

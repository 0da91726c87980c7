"""A graph: the kernel calls that a Python function made, in order, and the buffers that they use.

`kg.capture` and `kg.compile` both record one, and `compiler/graph` rewrites it. Sizes are `Expr`s over the graph's
symbols, whose names start with `@`. A symbol stands for a named extent, or for an integer that changes from run to run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from kgen.ir.index import Expr, product
from kgen.ir.nodes import Node, walk
from kgen.ir.tensor import Function, Tensor, dense_strides, written_tensors
from kgen.ir.types import DType

Role = Literal["argument", "weight", "state", "result", "constant", "scratch"]
"""What a buffer is for.

argument    The caller gives it to each run.
weight      It is there before the graph runs, and is only read.
state       It is there before, and is written: by the graph, or by an application at any time.
result      The graph makes it, and it outlives the run.
constant    The graph makes it from weights alone, so it is computed once.
scratch     The graph makes it, and nothing else sees it.
"""


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of a row-major tensor. A view may see it with any other shape and strides."""

    dtype: DType
    shape: tuple[Expr, ...]
    role: Role = "scratch"

    @property
    def bytes(self) -> Expr:
        return product(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> View:
        """The view of the whole buffer, in its own shape."""
        return View(self, self.dtype, self.shape, dense_strides(self.shape), Expr(0))


@dataclass(frozen=True, slots=True)
class View:
    """A tensor in a buffer. The strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr

    @property
    def is_dense(self) -> bool:
        """Whether it is row-major, wherever it starts."""
        triples = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in triples)


@dataclass(frozen=True, slots=True)
class RunTimeScalar:
    """A scalar that is given to each run and cannot be an index expression, such as a float."""

    name: str


Operand = View | Expr | RunTimeScalar | float | bool
"""The argument of a call. Integers are `Expr`s."""


@dataclass(eq=False)
class Call:
    """A function, applied to views and scalars.

    The function's extents are numbers, or are in terms of the graph's symbols. It returns only tensors that it makes,
    each into its buffer in `results`. No call reads and writes one buffer through different arguments.
    """

    function: Function
    args: tuple[Operand, ...]
    results: tuple[Buffer, ...]
    sources: tuple[str, ...] = ()
    """The ops that it stands for, each with the user's line, such as "relu (model.py:12)"."""
    runner: object = None
    """An opaque way to run the call, which its recorder may set. No pass may change or fuse a call that has one."""

    @cached_property
    def views(self) -> dict[Tensor, View]:
        """The views of the tensor arguments."""
        pairs = zip(self.function.params, self.args, strict=True)
        return {param: arg for param, arg in pairs if isinstance(param, Tensor) and isinstance(arg, View)}

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes of the function, at any depth."""
        return list(walk(self.function.body))

    @cached_property
    def reads(self) -> list[Buffer]:
        """The buffers of all its arguments. One that it writes counts too, since part of the old content may remain."""
        return list(dict.fromkeys(view.buffer for view in self.views.values()))

    @cached_property
    def updates(self) -> list[Buffer]:
        """The buffers of the arguments that it writes."""
        stored = written_tensors(self.nodes)
        return [view.buffer for tensor, view in self.views.items() if tensor in stored]

    @property
    def writes(self) -> list[Buffer]:
        """The buffers that it updates or makes."""
        return [*self.updates, *self.results]

    def expressions(self) -> Iterator[Expr]:
        """Every index expression in its function and its arguments."""
        for tensor in (*self.views, *self.function.made):
            yield from tensor.shape
        for node in self.nodes:
            if node.op == "size":
                yield node.attrs["expr"]
            yield from (axis.extent for axis in (*node.axes, *node.attrs.get("over", ())) if axis.extent is not None)
        for arg in self.args:
            if isinstance(arg, View):
                yield from (*arg.strides, arg.offset)
            elif isinstance(arg, Expr):
                yield arg

    @cached_property
    def symbols(self) -> list[str]:
        """The graph's symbols that it depends on."""
        return sorted({atom.text for value in self.expressions() if value.terms for atom in value.variables()})


@dataclass(eq=False)
class Graph:
    """Calls that run in order. Its inputs and outputs are the buffers that have those roles."""

    calls: list[Call]
    typical: dict[str, int] = field(default_factory=dict)
    """The value of each symbol to be fast at."""
    setup: list[Call] = field(default_factory=list)
    """The calls that fill the constants. They run before the first run, and again after a weight is written."""

    def size(self, extents: Sequence[Expr]) -> int:
        """The typical product of some extents."""
        return math.prod(max(extent.evaluate(self.typical), 0) for extent in extents)

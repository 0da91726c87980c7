"""Makes the tensors of a kernel's own: `kg.empty`, `kg.zeros` and `.order`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kgen.compiler.frontend.limits import MAX_RANK
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.values import NO_AXES, TensorValue, Value, axis_names
from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import DType, boolean, f32, i32

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

UNNAMED_TENSOR = "out"


class Tensors:
    """Makes tensors, and fills them. A new tensor is filled whole, whichever elements are running."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._operands, self._axes = builder, builder.graph, builder.operands, builder.axes
        self.made: dict[Tensor, None] = {}

    def empty(self, shape: object, dtype: object = f32) -> TensorValue:
        """Builds `kg.empty(shape, dtype)`."""
        builder = self._builder
        extents = [builder.statics.extent(x) for x in _as_sequence(shape)]
        for size in map(self._operands.size, extents):
            message = "a tensor cannot have the negative extent {0}"
            builder.shape_checks.require(builder.arithmetic.apply("le", 0, size), message, [size])
        return TensorValue(builder, self._make([index.maximum(e, 0) for e in extents], self._operands.dtype(dtype)))

    def zeros(self, shape: object, dtype: object = f32) -> TensorValue:
        """Builds `kg.zeros(shape, dtype)`."""
        made = self.empty(shape, dtype)
        indices = [self._operands.convert(self._axes.new(extent, "i"), i32) for extent in made.tensor.shape]
        self._fill(made.tensor, indices, self._operands.convert(0, made.dtype))
        return made

    def order(self, thing: object, dimensions: Sequence[object]) -> TensorValue:
        """Builds `thing.order(*dimensions)`."""
        operand = self._operands.check(thing)
        groups = [self._axes.check(dimension, ".order") for dimension in dimensions]
        named = self._axes.check(list(itertools.chain(*map(_as_sequence, dimensions))), ".order")
        if isinstance(operand, Value) and (missing := operand.axes.difference(named)):
            self._graph.fail(
                f"the value has {axis_names(missing)}, which .order does not name",
                "Name every axis, or reduce the others first, as with kg.sum(v, over=...).",
            )
        shape = [index.product(map(self._axes.extent_of, group)) for group in groups]
        tensor = self._make(shape, typing_of(operand)[0])
        indices = [self._flat_index(group) for group in groups]
        value = self._operands.convert(operand, tensor.dtype)
        self._builder.masks.require_whole(value, named, ".order")
        self._fill(tensor, indices, value)
        return TensorValue(self._builder, tensor)

    def spill(self, value: Node, axes: Sequence[Axis]) -> Tensor:
        """A new tensor that holds a node, with a dimension for each of its `axes`."""
        tensor = self._make(list(map(self._axes.extent_of, axes)), value.dtype)
        tensor.name = value.name or "saved"
        self._fill(tensor, list(map(self._graph.index, axes)), value)
        return tensor

    def check_rank(self, rank: int) -> None:
        """Refuses a tensor with too many dimensions."""
        if rank > MAX_RANK:
            self._graph.fail(f"a tensor has {rank} dimensions, and the limit is {MAX_RANK}", "Merge some of them.")

    def _make(self, shape: Sequence[Expr], dtype: DType) -> Tensor:
        graph = self._graph
        self.check_rank(len(shape))
        graph.forbid_in_scan("a new tensor")
        if graph.loop_axes():
            graph.fail(
                f"a tensor cannot be made in a loop whose bounds vary along {axis_names(graph.loop_axes())}",
                "Make it before the loop, with a dimension for each such axis, and store into it.",
            )
        tensor = Tensor(UNNAMED_TENSOR, dtype, tuple(shape))
        self.made[tensor] = None
        graph.undo.append(self.made.popitem)
        return tensor

    def _flat_index(self, axes: Sequence[Axis]) -> Node:
        """The row-major position along several axes."""
        graph = self._graph
        flat = graph.index(axes[0]) if axes else graph.constant(0, i32)
        for axis in axes[1:]:
            extent = self._operands.convert(self._operands.size(self._axes.extent_of(axis)), i32)
            flat = graph.emit("add", i32, graph.emit("mul", i32, flat, extent), graph.index(axis))
        return flat

    def _fill(self, tensor: Tensor, indices: Sequence[Node], value: Node) -> None:
        graph, axes = self._graph, NO_AXES.union(*(node.axes for node in indices))
        graph.emit("store", None, *indices, value, graph.constant(True, boolean), axes=axes, tensor=tensor, mode="set")


def _as_sequence(thing: object) -> Sequence[object]:
    return thing if isinstance(thing, tuple | list) else [thing]

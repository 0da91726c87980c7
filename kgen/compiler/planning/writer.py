"""Builds the nodes that planning passes add."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from kgen.compiler.planning.state import PlanningState
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor, axes_of
from kgen.ir.types import DType, boolean, i32


class Writer:
    """Makes nodes of the tensor IR, and keeps them in order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, op: str, type: DType | None, *args: Node, **attrs: Any) -> Node:
        node = Node(op, type, args, attrs)
        node.axes = axes_of(node)
        self.nodes.append(node)
        return node

    def size(self, value: Expr) -> Node:
        return self.add("size", i32, expr=value)

    def index(self, axis: Axis) -> Node:
        return self.add("index", i32, axis=axis)

    def cast(self, value: Node, dtype: DType) -> Node:
        return value if value.type == dtype else self.add("cast", dtype, value)

    def load(self, tensor: Tensor, at: Iterable[Axis | Node]) -> Node:
        return self.add("load", tensor.dtype, *self._indices(at), tensor=tensor)

    def store(self, tensor: Tensor, at: Iterable[Axis | Node], value: Node, *rest: Node) -> Node:
        """`rest` is the store's `where`, then its spans."""
        rest = rest or (self.add("const", boolean, value=True),)
        return self.add("store", None, *self._indices(at), value, *rest, tensor=tensor, mode="set")

    def copy(self, state: PlanningState, source: Tensor, target: Tensor, order: Sequence[int] | None = None) -> Node:
        """Fills `target`, whose dimensions are those of `source` in `order`."""
        axes = [state.axis(f"d{d}", extent) for d, extent in enumerate(source.shape)]
        value = self.cast(self.load(source, axes), target.dtype)
        return self.store(target, axes if order is None else [axes[d] for d in order], value)

    def fill(self, state: PlanningState, tensor: Tensor, value: Node) -> Node:
        """Sets every element of a tensor."""
        return self.store(tensor, [state.axis(f"d{d}", extent) for d, extent in enumerate(tensor.shape)], value)

    def _indices(self, at: Iterable[Axis | Node]) -> list[Node]:
        return [self.index(x) if isinstance(x, Axis) else x for x in at]

"""Builds the nodes that planning passes add."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from kgen.compiler.planning.dataflow import become
from kgen.compiler.planning.state import PlanningState
from kgen.ir.index import Expr, as_expr
from kgen.ir.nodes import Axis, Block, Node, remove_dead, walk
from kgen.ir.tensor import Tensor, axes_of, has_effect
from kgen.ir.types import DType, boolean, i32


class Writer:
    """Makes nodes of the tensor IR, and collects them in order in `nodes`.

    A pass usually rebuilds a block with one: it appends the nodes that it keeps, adds new ones between them, and then
    gives `nodes` to the block.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, op: str, type: DType | None, *args: Node, **attrs: Any) -> Node:
        """Appends a new node, whose axes follow from its arguments."""
        node = Node(op, type, args, attrs)
        node.axes = axes_of(node)
        self.nodes.append(node)
        return node

    def redefine(self, node: Node, latest: Node) -> None:
        """Makes `node` compute what the `latest` node written does, and puts it in that one's place.

        The users of `node` get the new value, and need no change themselves.
        """
        assert latest is self.nodes[-1]
        become(node, latest)
        self.nodes[-1] = node

    def size(self, value: Expr | int) -> Node:
        """Appends an i32 that the host can work out."""
        return self.add("size", i32, expr=as_expr(value))

    def index(self, axis: Axis) -> Node:
        """Appends the position along an axis."""
        return self.add("index", i32, axis=axis)

    def index_op(self, op: str, a: Node, b: Node | int) -> Node:
        """Appends a binary op on i32. The second operand may be a number."""
        return self.add(op, i32, a, b if isinstance(b, Node) else self.size(b))

    def cast(self, value: Node, dtype: DType) -> Node:
        """Gives a value in `dtype`, and appends a cast only if it has another type."""
        return value if value.type == dtype else self.add("cast", dtype, value)

    def load(self, tensor: Tensor, at: Iterable[Axis | Node]) -> Node:
        """Appends a load. An axis among the indices stands for the position along it."""
        return self.add("load", tensor.dtype, *self._indices(at), tensor=tensor)

    def store(self, tensor: Tensor, at: Iterable[Axis | Node], value: Node, *rest: Node) -> Node:
        """Appends a plain store. `rest` is its `where` and then its spans; with none, it is unconditional."""
        rest = rest or (self.add("const", boolean, value=True),)
        return self.add("store", None, *self._indices(at), value, *rest, tensor=tensor, mode="set")

    def copy(self, state: PlanningState, source: Tensor, target: Tensor) -> Node:
        """Appends a copy of a whole tensor into another of the same shape, and gives the store."""
        axes = state.axes_along(source.shape)
        return self.store(target, axes, self.cast(self.load(source, axes), target.dtype))

    def fill(self, state: PlanningState, tensor: Tensor, value: Node) -> Node:
        """Appends a store of one value to every element of a tensor."""
        return self.store(tensor, state.axes_along(tensor.shape), value)

    def insert_before(self, node: Node, block: Block) -> None:
        """Puts all that has been written into a block, just ahead of one of its nodes."""
        place = block.nodes.index(node)
        block.nodes[place:place] = self.nodes

    def _indices(self, at: Iterable[Axis | Node]) -> list[Node]:
        return [self.index(x) if isinstance(x, Axis) else x for x in at]


def rewrite_values(body: Block, rewrite: Callable[[Node, Writer], Node | None]) -> None:
    """Offers each node, at any depth, to `rewrite`, and then removes the nodes that nothing uses any more.

    To replace a node, that writes the same value in another way and gives its last node. With None, the node stays.
    """
    for block in [body, *(node.block for node in walk(body) if node.block)]:
        nodes = []
        for node in block.nodes:
            trial = Writer()
            if latest := rewrite(node, trial):
                trial.redefine(node, latest)
            nodes += trial.nodes if latest else [node]
        block.nodes = nodes
    remove_dead(body, has_effect)

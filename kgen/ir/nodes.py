"""The structure that both IRs share: ordered SSA with nested blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kgen.errors import Source
from kgen.ir.index import Expr
from kgen.ir.types import DType, Type


@dataclass(eq=False, slots=True)
class Axis:
    """A named dimension of values, over `0..extent-1`. Only the axis of a `tiles` loop has no extent.

    `number` is unique in a function, and orders axes wherever output must be deterministic.
    """

    number: int
    name: str
    extent: Expr | None = None

    def __repr__(self) -> str:
        return f"{self.name}.{self.number}"


class Routine(NamedTuple):
    """Says that a node of the thread IR is a known function of some others, so that a printer may give it as a call."""

    name: str
    args: tuple[Node, ...]
    summary: str
    """A sentence for the comment over the function, if its name does not say enough."""
    parameters: tuple[str, ...]
    """A name for each of `args`."""


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operation, and the value that it gives.

    `tensor.py` and `thread.py` list the ops of each IR, with their arguments and attributes. `type` is None for a
    statement. `axes` is empty in the thread IR. `at` is where the user wrote it. `name` is a hint for readers, taken
    from the user's variable where there is one; it need not be unique or valid in any language.
    """

    op: str
    type: Type | None = None
    args: tuple[Node, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    axes: frozenset[Axis] = frozenset()
    block: Block | None = None
    at: Source | None = None
    name: str = ""
    role: str = ""
    """In the thread IR, what to call a value that has no `name`, if it needs a variable."""
    phase: str = ""
    """In the thread IR, a sentence on the step of a product or reduction that the node is part of."""
    routines: tuple[Routine, ...] = ()
    """In the thread IR, those that the node is the result of, from the innermost out."""

    def copied(self, copies: dict[Node, Node]) -> Node:
        """A new node like this one, with no block, that uses the `copies` of other nodes. It is added to those."""
        args = tuple(copies.get(arg, arg) for arg in self.args)
        copy = Node(self.op, self.type, args, dict(self.attrs), self.axes, None, self.at, self.name)
        copy.role, copy.phase = self.role, self.phase
        if self.routines:
            copy.routines = tuple(r._replace(args=tuple(copies.get(a, a) for a in r.args)) for r in self.routines)
        copies[self] = copy
        return copy

    def replace_args(self, replaced: Mapping[Node, Node]) -> None:
        """Uses the nodes that stand in for some of its arguments."""
        self.args = tuple(replaced.get(arg, arg) for arg in self.args)

    @property
    def dtype(self) -> DType:
        """The element type of a node that is known to be a scalar."""
        assert isinstance(self.type, DType), f"{self} is no scalar"
        return self.type

    @property
    def body(self) -> Block:
        """The block of a node that is known to have one."""
        assert self.block is not None, f"{self} has no block"
        return self.block

    def __repr__(self) -> str:
        return f"<{self.op} {self.name} {self.type}>"


@dataclass(eq=False, slots=True)
class Block:
    """A sequence of nodes, such as the body of a function or of a loop.

    A node may use `params`, and any node that comes before it in this block or in one around it. `results` are the
    values that the block hands to the node that owns it.
    """

    nodes: list[Node] = field(default_factory=list)
    params: tuple[Node, ...] = ()
    results: tuple[Node, ...] = ()


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes sorted by their numbers, which gives a set of them a deterministic order."""
    return tuple(sorted(axes, key=lambda axis: axis.number))


def all_axes(nodes: Iterable[Node]) -> frozenset[Axis]:
    """The axes that any of the nodes has."""
    return frozenset[Axis]().union(*(node.axes for node in nodes))


def walk(block: Block) -> Iterator[Node]:
    """Every node at any depth, each before the parameters and nodes of its own block."""
    for node in block.nodes:
        yield node
        if node.block:
            yield from node.block.params
            yield from walk(node.block)


def contents(node: Node) -> list[Node]:
    """The nodes at any depth in a node's block, or just the node itself if it has no block."""
    return list(walk(node.block)) if node.block else [node]


def users_in(block: Block) -> dict[Node, list[Node]]:
    """For each node at any depth, those that have it as an argument, once for each time that they do."""
    users: dict[Node, list[Node]] = {node: [] for node in (*block.params, *walk(block))}
    for node in list(users):
        for arg in node.args:
            users[arg].append(node)
    return users


def remove_dead(block: Block, has_effect: Callable[[Node], bool]) -> None:
    """Drops the nodes that no effect and no result of `block` needs."""
    live = set(block.results)

    def needed(node: Node) -> bool:
        return node in live or has_effect(node) or (node.block is not None and any(map(has_effect, walk(node.block))))

    def sweep(inner: Block) -> None:
        kept = []
        for node in reversed(inner.nodes):
            if needed(node):
                kept.append(node)
                live.update(node.args)
                if node.block:
                    live.update(node.block.results)
                    sweep(node.block)
        inner.nodes = kept[::-1]

    sweep(block)

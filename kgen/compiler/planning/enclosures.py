"""Wraps a run of statements in a loop of one round, so that one thread runs them all, in order, for each owner.

Top-level statements may each become a dispatch, and then can pass values only through device memory. Inside one loop
they can use registers and private memory. `keep_local_arrays` and `enclose_atomics` both need that.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.compiler.planning.dataflow import cone, inputs, replace, stores_in
from kgen.compiler.planning.ownership import REGISTER_POINTS, by_threads, coupled_axes, most_points
from kgen.compiler.planning.stages import fits_bindings
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Block, Node, contents, in_order
from kgen.ir.tensor import LOOPS, Tensor
from kgen.ir.types import f32, i32


@dataclass(eq=False)
class Enclosure:
    """A proposed loop of one round, which could take the place of some statements at the top level."""

    state: PlanningState
    loop: Node
    owners: frozenset[Axis]
    nodes: list[Node]
    """The function's body as it would be, with the loop in it."""
    exports: dict[Node, Node]
    """For each enclosed value that is still needed after the loop, the load that gives it there."""

    def apply(self) -> None:
        """Rewrites the function's body to have the loop."""
        state = self.state
        state.body.nodes, state.rounds[self.loop] = self.nodes, 1
        self.loop.attrs["owners"] = self.owners
        self.loop.attrs["alone"] = any(node.attrs.get("alone") for node in self.loop.body.nodes)
        replace(Block(self.nodes[self.nodes.index(self.loop) + 1 :]), self.exports)


def enclosures(state: PlanningState, seeds: set[Node]) -> Iterator[Enclosure]:
    """The possible loops around the top-level nodes `seeds`: first one with all of their users, then the shortest."""
    nodes = state.body.nodes
    places = [place for place, node in enumerate(nodes) if node in seeds]
    shortest = longest = places[-1] + 1
    while (end := nodes.index(_tied(nodes, seeds, places[0], longest)[-1]) + 1) > longest:
        longest = end
    for end in dict.fromkeys((longest, shortest)):
        if enclosure := _enclose(state, _tied(nodes, seeds, places[0], end), end):
            yield enclosure


def _tied(nodes: list[Node], seeds: set[Node], first: int, end: int) -> list[Node]:
    """The nodes that must be inside a loop around the seeds in `nodes[first:end]`, followed by their later users.

    A node is tied if it is a seed, uses a tied node, or has an access that conflicts with a tied one. Others can move
    ahead of the loop.
    """
    tied: dict[Node, None] = {}
    touched, written = set[Tensor](), set[Tensor]()
    for place, node in enumerate(nodes[first:], first):
        accessed = {each.attrs["tensor"] for each in contents(node) if "tensor" in each.attrs}
        stored = {store.attrs["tensor"] for store in stores_in(node)}
        must_wait = node in seeds or accessed & written or stored & touched
        if (must_wait and place < end) or any(operand in tied for operand in inputs(node)):
            tied[node] = None
            touched, written = touched | accessed, written | stored
    return list(tied)


def _enclose(state: PlanningState, tied: list[Node], end: int) -> Enclosure | None:
    """Builds the loop around the `tied` nodes that come before `end`. None unless single threads can run it."""
    nodes, head, tail, after = state.body.nodes, Writer(), Writer(), Writer()
    while end < len(nodes) and nodes[end].op == "result":
        end += 1
    later = set(nodes[end:])
    inside = dict.fromkeys(node for node in tied if node not in later)
    needed = dict.fromkeys(operand for node in nodes[end:] for operand in inputs(node) if operand in inside)
    if any(value.type is None or not is_storable(value.axes) for value in needed) or any(map(_is_widened, inside)):
        return None
    exports = {}
    for value in needed:
        axes = in_order(value.axes)
        home = state.scratch_over(value.name, value.dtype, axes)
        tail.store(home, axes, value)
        exports[value] = after.load(home, axes)
    bounds = tuple(head.add("const", i32, value=bound) for bound in (0, 1))
    body = Block([*inside, *tail.nodes], (Node("param", i32),))
    loop = Node("range", None, bounds, {"step": 1, "once": True}, block=body, at=next(iter(inside)).at)
    holds_much = any(most_points(coupled_axes(node)) > REGISTER_POINTS for node in cone([loop]) if node.op in LOOPS)
    ownership = by_threads(loop, []) if stores_in(loop) and not holds_much and fits_bindings(state, loop, 0) else None
    # A local array in an earlier enclosure has one part for each of that one's owners.
    if ownership is None or any(node.attrs.get("owners", ownership.owners) != ownership.owners for node in inside):
        return None
    before = [node for node in nodes[:end] if node not in inside]
    arranged = [*before, *head.nodes, loop, *after.nodes, *nodes[end:]]
    return Enclosure(state, loop, ownership.owners, arranged, exports)


def _is_widened(node: Node) -> bool:
    """Whether a statement sums into f16 or bf16. `widen_accumulation` cannot reach one that is inside a loop."""
    dtype = node.attrs["tensor"].dtype if node.op == "store" and node.attrs["mode"] == "add" else f32
    return dtype.kind == "f" and dtype != f32

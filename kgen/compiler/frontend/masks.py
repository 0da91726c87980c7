"""Tracks which elements are running the code that is being built.

The tensor IR has no `if`. Both arms are built, one after the other, each under a **mask**: the condition on which an
element is in that arm. Stores, checks and loops take the mask as an argument. Other values are computed regardless, and
chosen afterwards. Lowering turns a costly arm back into a real branch, by the `branch` node that marks its condition.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.values import NO_AXES, axis_names
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import checked_where, indices
from kgen.ir.types import boolean


@dataclass(slots=True)
class _Level:
    """One level of nesting. A condition of None holds everywhere."""

    whole: Node | None
    """The conditions of this level and all around it."""
    own: Node | None = None
    """The conditions of this level alone."""
    first_partial: int = 0
    """How many partial nodes there were when this level got its first condition."""


class Masks:
    """A stack of conditions, one level for each construct that elements may enter or leave on their own."""

    def __init__(self, graph: BodyGraph) -> None:
        self._graph = graph
        self._levels = [_Level(None)]
        self._partial: dict[Node, int] = {}
        """The partial nodes, which are checked or computed only under a mask, numbered in order."""
        self._wider: dict[Node, Node | None] = {}
        """For each mask, the one that was narrowed to give it."""
        self.has_widened = False
        """Whether some load has lost part of its mask. It and its users may then list axes that they no longer have."""

    @property
    def live(self) -> Node | None:
        """The condition on which an element is running. None if all are."""
        return self._levels[-1].whole

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes along which elements may differ in whether they are running."""
        return self.live.axes if self.live else NO_AXES

    @property
    def depth(self) -> int:
        return len(self._levels)

    def push(self, inherits: bool = True) -> None:
        """Opens a level. Unless it `inherits`, all elements run in it."""
        self._levels.append(_Level(self.live if inherits else None))

    def pop_to(self, depth: int) -> None:
        """Closes all levels but the first `depth`."""
        del self._levels[depth:]

    def narrow(self, condition: Node) -> None:
        """Keeps only the elements where a condition holds, for the rest of the innermost level."""
        level = self._levels[-1]
        if level.own is None:
            level.first_partial = len(self._partial)
        whole = self.restrict(condition)
        if whole is not level.whole:
            self._wider[whole] = level.whole
        level.own = whole if level.own is level.whole else self._both(level.own, condition)
        level.whole = whole

    def since(self, depth: int) -> Node | None:
        """The conditions of all levels but the first `depth`, joined. None if they have none."""
        conditions = [level.own for level in self._levels[depth:] if level.own]
        return self._graph.chain("and", conditions) if conditions else None

    def restrict(self, condition: Node) -> Node:
        """The condition that an element is running and `condition` holds."""
        if self.live and condition.op == "const" and condition.attrs["value"]:
            return self.live
        # The running elements already meet each mask that was narrowed to give theirs.
        wider = self.live
        while wider and wider is not condition:
            wider = self._wider.get(wider)
        return self.live if wider and self.live else self._both(self.live, condition)

    def _both(self, first: Node | None, second: Node) -> Node:
        return self._graph.emit("and", boolean, first, second) if first else second

    def note_partial(self, node: Node) -> None:
        """Records a load that is checked, or a loop or an atomic that is run, only where the mask holds."""
        if self.live:
            self._partial[node] = len(self._partial)

    def require_whole(self, value: Node, along: Collection[Axis], what: str) -> None:
        """Makes sure that `value` is right at every position `along` some axes, whether or not that is running.

        A reduction in an arm covers all of its axes. So the loads behind it must be checked everywhere after all, and a
        value that was computed only under the mask, such as the result of a loop, is refused.
        """
        shared = self.axes.intersection(along)
        if not shared:
            return
        first = min(level.first_partial for level in self._levels if level.own and level.own.axes & shared)
        pending, seen = [value], {value}
        while pending:
            node = pending.pop()
            if self._partial.get(node, -1) >= first and not self._check_everywhere(node, shared):
                self._graph.fail(
                    f"{what} runs along {axis_names(shared)}, but reads what only some of those positions computed",
                    "Assign that to a variable under the condition, and use the variable afterwards.",
                )
            fresh = [arg for arg in node.args if arg not in seen and arg.axes & shared]
            seen.update(fresh)
            pending += fresh

    def _check_everywhere(self, node: Node, along: frozenset[Axis]) -> bool:
        """Removes from a load's mask the conditions that vary `along` some axes.

        False if the node cannot do without them.
        """
        if node.op != "load":
            return False
        index_axes = NO_AXES.union(*(index.axes for index in indices(node)))
        mask = checked_where(node)
        if index_axes.isdisjoint(along) or mask is None:
            return True
        while mask and mask.axes & along:
            if mask not in self._wider:
                return False
            mask = self._wider[mask]
        node.args = (*indices(node), mask, node.args[-1]) if mask else indices(node)
        self.has_widened = True
        return True

"""Evaluates a costly arm inside an `if`, which a thread enters if any of its registers takes the arm.

`arms` finds the arms. Each value that is used outside its arm gets a variable, which starts at 0 and is set inside the
`if`. A thread that skips the arm keeps the 0, which the `where` that follows never chooses.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kgen.compiler.lowering.arms import Arm, Arms
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.planning.dataflow import HEAVY, cone
from kgen.ir.nodes import Node
from kgen.ir.types import carrier

if TYPE_CHECKING:
    from kgen.compiler.lowering.context import Context

_MOST_EXITS = 64
"""The most other exits of an arm that are computed along with the one asked for. The limit keeps lowering linear."""


class Branches:
    """Emits the branches of one shader, as `Context.evaluate` comes to values that are in arms."""

    def __init__(self, context: Context) -> None:
        self._context, self._arms = context, Arms(context.planning, context.stage)
        self._is_known = context.is_known
        self._open: set[Arm] = set()
        """The arms whose `if` is being emitted now."""

    def is_interior(self, node: Node) -> bool:
        """Whether only the arm that a node is in uses it."""
        return node in self._arms.around and node not in self._arms.around[node][0].exits

    def conditions_around(self, nodes: Iterable[Node]) -> list[Node]:
        """The conditions of the branches that some nodes are evaluated in. The nodes wait for those too."""
        return [arm.condition.node for node in nodes for arm in self._arms.around.get(node, ())]

    def enter(self, node: Node, frame: Frame) -> list[Node] | None:
        """Evaluates a node inside a new branch, if it is in an arm that is not open yet.

        Returns None if the node needs no new branch, and an empty list once it has been evaluated. Otherwise it returns
        the values that the caller must evaluate first, outside the branch, before it calls again.
        """
        arm = next((arm for arm in self._arms.around.get(node, ()) if arm not in self._open), None)
        if arm is None:
            return None
        wanted = [node, *self._companions(arm, node, frame)]
        missing = [x for x in self._inputs(arm, wanted, frame) if not self._is_known(x, frame)]
        if not missing:
            self._emit(arm, wanted, frame)
        return missing

    def _inputs(self, arm: Arm, wanted: Iterable[Node], frame: Frame) -> list[Node]:
        """What some members need from outside their arm: their operands, and the conditions of the arms inside."""
        reached = dict.fromkeys(wanted)
        pending = list(reached)
        while pending:
            node = pending.pop()
            if node in arm.members and not self._is_known(node, frame):
                conditions = (each.condition.node for each in self._arms.around[node])
                fresh = [x for x in dict.fromkeys((*conditions, *node.args)) if x not in reached]
                reached.update(dict.fromkeys(fresh))
                pending += fresh
        return [node for node in reached if node not in arm.members]

    def _companions(self, arm: Arm, node: Node, frame: Frame) -> list[Node]:
        """The other exits of an arm that can be computed now, so that what they share with `node` is computed once."""
        stage = self._context.stage
        if stage.statements[0].block and not node.axes <= stage.grid:
            return []  # A loop computes such values at their stores, and may since have written what they load.
        others = [other for other in arm.exits if other is not node and not self._is_known(other, frame)]
        others = [x for x in others[:_MOST_EXITS] if self._can_come_first(arm, self._inputs(arm, [x], frame), frame)]
        if (outermost := self._arms.around[node][0]) is arm:
            return others
        # Inside a branch, nothing may start that other threads must take part in.
        return [x for x in others if all(self._is_known(value, frame) for value in self._inputs(outermost, [x], frame))]

    def _can_come_first(self, arm: Arm, values: list[Node], frame: Frame) -> bool:
        """Whether values can be evaluated ahead of an arm: they wait for no later arm, and need no other layout."""
        arms, first = self._arms, next(iter(arm.members))
        for node in cone(values, lambda node: node.op not in HEAVY and not self._is_known(node, frame)):
            is_late = node in arms.around and arms.order[node] >= arms.order[first]
            is_earlier_loop = node.op in ("range", "while") and arms.order[node] < arms.order[first]
            if is_earlier_loop and node.axes <= first.axes:
                continue
            if (is_late or node.op in HEAVY or node.op in ("param", "sample")) and not self._is_known(node, frame):
                return False
        return True

    def _emit(self, arm: Arm, wanted: list[Node], frame: Frame) -> None:
        """Emits the `if` of an arm, and defines the `wanted` values as what it leaves in their variables."""
        context, emitter = self._context, self._context.emitter
        dims = context.dims_of(wanted[0])
        registers = range(context.count(dims, frame))
        variables = [[emitter.var(emitter.const(0, carrier(x.dtype)), x.name) for _ in registers] for x in wanted]
        self._open.add(arm)
        with emitter.when(self._is_taken(arm, frame)):
            for node, own in zip(wanted, variables, strict=True):
                for variable, value in zip(own, context.nodes(node, dims, frame), strict=True):
                    emitter.set(variable, value)
        self._open.remove(arm)
        for node, own in zip(wanted, variables, strict=True):
            context.define(node, frame, list(map(emitter.get, own)))

    def _is_taken(self, arm: Arm, frame: Frame) -> Node:
        """The condition that some register of this thread takes an arm.

        An absent register may hold padding, and does not count.
        """
        context, (condition, holds) = self._context, arm.condition
        dims = context.dims_of(condition)
        tests = (x if holds else context.emitter.op("not", x) for x in context.nodes(condition, dims, frame))
        pairs = zip(context.present(dims, dims, frame), tests, strict=True)
        return context.index.join("or", (context.index.holds((*present, test)) for present, test in pairs))

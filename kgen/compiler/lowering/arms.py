"""Recovers the arms of the user's conditions: the values that matter only to the elements which take them.

The tensor IR has no `if`. It computes both arms, and chooses afterwards. So `if x > 0: y = slow(x)` has become `y =
where(branch(x > 0), slow(x), y)`. Going back from each store, this module finds the conditions without which a value
could be anything. Here `slow(x)` matters only where `x > 0`, so `branches` may put it inside an `if` again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kgen.compiler.planning.dataflow import INDEX_OPS, stores_in
from kgen.compiler.planning.products import find_contraction
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Block, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import checked_where, stored
from kgen.ir.types import boolean, i32

_DEEPEST = 8
"""The most conditions that are kept for one value. They are the outermost ones."""
_WORTH_A_BRANCH = 16
"""The cost of the cheapest arm that gets a branch, in instructions."""
_LOAD_COST, _FUNCTION_COST = 6, 8
"""What a load and a function such as `exp` are taken to cost, in instructions."""
_FREE_OPS = frozenset({"branch", "bitcast", "not"})
_SINGLE_OPS = INDEX_OPS - {"floordiv", "mod"} | {"or", "xor", "lt", "le", "eq", "ne", "where", "abs", "cast", "floor"}
"""The ops that take about one instruction."""


class Condition(NamedTuple):
    """The claim that a `branch` node has the value `holds`."""

    node: Node
    holds: bool


Conditions = frozenset[Condition]
"""Conditions that must all hold."""
_ALWAYS: Conditions = frozenset()


@dataclass(eq=False)
class Arm:
    """Values that matter only on one condition, and can be computed inside one `if`.

    They are in the same block and have the same axes, and no store comes between them.
    """

    condition: Condition
    members: dict[Node, None] = field(default_factory=dict)
    """The values, in the order of the function."""
    exits: dict[Node, None] = field(default_factory=dict)
    """The members that something outside the arm uses."""


class Arms:
    """Finds the arms of a stage that are costly enough to be worth a branch."""

    def __init__(self, state: PlanningState, stage: Stage) -> None:
        self._state, self._ours = state, set(stage.nodes)
        self.order: dict[Node, int] = {}
        """The place of each node of the stage in the function."""
        self.around: dict[Node, list[Arm]] = {}
        """The arms of each member, from the outermost in."""
        self._implied: dict[Node, tuple[Conditions, bool]] = {}
        """What holds where a bool is true, and whether it is true wherever all that holds."""
        self._needs: dict[Node, Conditions] = {}
        """What must hold for a value to matter."""
        self._users: dict[Node, list[Node | None]] = {}
        if any(node.op == "branch" for node in stage.nodes):
            self._read_conditions(state.body)
            self._find_needs(state.body)
            self._group()

    def _read_conditions(self, block: Block) -> None:
        """Numbers the stage's nodes in order, and works out what each bool implies."""
        for node in block.nodes:
            if node in self._ours:
                self.order[node] = len(self.order)
                if node.type == boolean:
                    self._implied[node] = self._implications(node)
            if node.block and (node in self._ours or node.op == "repeat"):
                self._read_conditions(node.block)

    def _implications(self, node: Node) -> tuple[Conditions, bool]:
        """The conditions that hold where a bool is true, and whether they are also enough to make it true."""
        if node.op == "branch":
            return frozenset([Condition(node, True)]), True
        if node.op == "not" and node.args[0].op == "branch":
            return frozenset([Condition(node.args[0], False)]), True
        if node.op not in ("and", "or"):
            return _ALWAYS, False
        (first, is_first_exact), (second, is_second_exact) = (self._implied.get(x, (_ALWAYS, False)) for x in node.args)
        if node.op == "or":
            return first & second, False
        kept = frozenset(self._outermost(first | second))
        return kept, is_first_exact and is_second_exact and kept == first | second

    def _outermost(self, conditions: Conditions) -> list[Condition]:
        return sorted(conditions, key=lambda each: (self.order[each.node], each.holds))[:_DEEPEST]

    def _if_true(self, value: Node | None) -> Conditions:
        """The conditions that hold where a bool is true."""
        return self._implied[value][0] if value in self._implied else _ALWAYS

    def _if_false(self, value: Node, known: Conditions) -> Conditions:
        """The conditions that hold where a bool is false although the `known` conditions hold.

        If `a and b` is false and `a` is known, then `b` is false. With two unknown parts, nothing follows.
        """
        conditions, is_exact = self._implied.get(value, (_ALWAYS, False))
        unknown = conditions - known
        if not is_exact or len(unknown) != 1:
            return _ALWAYS
        return frozenset(Condition(node, not holds) for node, holds in unknown)

    def _use(self, value: Node, user: Node | None, conditions: Conditions) -> None:
        """Records a use of a value that matters only on some conditions. The value keeps those that all its uses share.

        A condition counts only if it is computed before the value, and has no axis that the value lacks.
        """
        place = self.order.get(value, -1)
        own = (each for each in conditions if self.order[each.node] < place and each.node.axes <= value.axes)
        kept = frozenset(self._outermost(frozenset(own)))
        self._needs[value] = self._needs.get(value, kept) & kept
        self._users.setdefault(value, []).append(user)

    def _find_needs(self, block: Block) -> None:
        """Goes backwards through a block, and hands each node's conditions on to its operands."""
        for node in reversed(block.nodes):
            if node.op == "repeat":
                self._find_needs(node.body)
            elif node in self._ours:
                if node.op == "load" and "fault" in node.attrs:
                    # A bad index counts even where its value does not.
                    self._needs[node] = self._needs.get(node, _ALWAYS) & self._if_true(checked_where(node))
                for operand, conditions in self._operand_needs(node, self._needs.get(node, _ALWAYS)):
                    self._use(operand, node, conditions)
                if node.block:
                    self._find_needs(node.block)

    def _operand_needs(self, node: Node, need: Conditions) -> Iterator[tuple[Node, Conditions]]:
        """Each value that a node uses, and the conditions on which that use matters."""
        if node.op == "where":
            test, yes, no = node.args
            yield from ((test, need), (yes, need | self._if_true(test)), (no, need | self._if_false(test, need)))
        elif node.op == "and" and node.type == boolean:
            yield from ((node.args[0], need), (node.args[1], need | self._if_true(node.args[0])))
        elif node.op == "store":
            where = stored(node)[1]
            yield from ((x, _ALWAYS if x is where or x.type is None else self._if_true(where)) for x in node.args)
        elif node.block:
            # A loop that began with anything might never end, so it needs its first values wherever it has a round.
            entry = self._entry(node)
            fixed = node.body.results[:1] if node.op == "while" else node.args[:2]
            yield from ((x, _ALWAYS if x in fixed else need & entry) for x in node.args)
            yield from ((x, _ALWAYS if x in fixed else entry) for x in node.body.results)
        else:
            passes = _is_plain(node) or node.op == "result" or self._is_plain_reduction(node)
            yield from ((x, need if passes and x.op != "span" else _ALWAYS) for x in node.args)

    def _is_plain_reduction(self, node: Node) -> bool:
        return node.op == "reduce" and not find_contraction(self._state, node)

    def _entry(self, loop: Node) -> Conditions:
        """The conditions that hold for every element that takes a round of a loop."""
        if loop.op == "while":
            return self._if_true(loop.body.results[0])
        is_masked = loop.op == "range" and loop.args[1].op == "where" and loop.args[1].args[2] is loop.args[0]
        return self._if_true(loop.args[1].args[0]) if is_masked else _ALWAYS

    def _group(self) -> None:
        """Gathers the values that need the same conditions into arms, and keeps the costly arms."""
        arms: dict[object, Arm] = {}
        for node, segment, assumed in self._segments(self._state.body, _ALWAYS, is_in_dispatch=False):
            # An index that is a formula stays outside, where its range is known.
            is_formula = node.type == i32 and node.op in INDEX_OPS and not any(x in self.around for x in node.args)
            if is_formula or not _is_plain(node):
                continue
            conditions = self._outermost(self._needs.get(node, _ALWAYS) - assumed)
            for depth, condition in enumerate(conditions):
                arm = arms.setdefault((segment, node.axes, *conditions[: depth + 1]), Arm(condition))
                arm.members[node] = None
                self.around.setdefault(node, []).append(arm)
        costly = {arm for arm in arms.values() if sum(map(_cost, arm.members)) >= _WORTH_A_BRANCH}
        self.around = {node: kept for node, own in self.around.items() if (kept := [x for x in own if x in costly])}
        for arm in costly:
            arm.exits = {node: None for node in arm.members if any(x not in arm.members for x in self._users[node])}

    def _segments(
        self, block: Block, assumed: Conditions, is_in_dispatch: bool
    ) -> Iterator[tuple[Node, object, Conditions]]:
        """Yields each node of the stage, with its segment and the conditions that the loops around it imply.

        A segment is the part of a block between two statements, and is identified by a token. An arm must lie within
        one.
        """
        segment = object()
        for node in block.nodes:
            if node.op == "repeat":
                yield from self._segments(node.body, assumed, is_in_dispatch)
            elif node in self._ours:
                yield node, segment, assumed
                if node.block:
                    yield from self._segments(node.block, assumed | self._entry(node), is_in_dispatch=True)
                if is_in_dispatch and stores_in(node):
                    segment = object()


def _is_plain(node: Node) -> bool:
    """Whether a node is evaluated by each thread alone, so that it can stand in a branch."""
    return node.op in POINTWISE or node.op == "load"


def _cost(node: Node) -> int:
    if node.op == "load":
        return _LOAD_COST
    if node.op in _FREE_OPS:
        return 0
    return 1 if node.op in _SINGLE_OPS else _FUNCTION_COST

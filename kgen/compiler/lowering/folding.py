"""Turns the masks of a finished shader back into the control flow that its author wrote.

Lowering guards each access and chooses each value on its own. In a loop whose length depends on data, those tests and
selects can be a third of the time, and most repeat what a `break` or an `if` has settled already. For example, after
`break_if(not c)`, `select(c, a, b)` is just `a`.
"""

from collections import Counter

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.types import boolean

_Known = dict[Node, bool]
"""The conditions whose values follow from having got to some place in the shader."""


def fold_conditions(body: Block) -> None:
    """Drops the tests that the control flow has decided, and lets each branch assign its own results, in place."""
    folder = _Folder()
    folder.fold(body, {})
    body.nodes[:0] = folder.constants.values()
    _merge_selects(body)


class _Folder:
    """Goes through a shader in order, and replaces each node that what is known there makes trivial."""

    def __init__(self) -> None:
        self.constants = {value: Node("const", boolean, attrs={"value": value}) for value in (False, True)}
        self._replaced: dict[Node, Node] = {}

    def fold(self, block: Block, known: _Known) -> None:
        """Rewrites a block. It adds to `known` what holds at the block's end."""
        kept: list[Node] = []
        for node in block.nodes:
            node.args = tuple(self._current(arg, known) for arg in node.args)
            if simpler := self._simpler(node):
                self._replaced[node] = simpler
            elif node.op == "if" and _is_always(node.args[0], True):
                self.fold(node.body, known)
                kept += node.body.nodes
            elif not (node.op in ("if", "break_if", "exit_if") and _is_always(node.args[0], False)):
                kept.append(node)
                self._follow(node, known)
        block.nodes = kept

    def _follow(self, node: Node, known: _Known) -> None:
        """Learns what a node that is kept says about the code after it, and folds its block if it has one."""
        if node.op in ("break_if", "exit_if"):
            _assume(node.args[0], False, known)
        elif node.op == "load" and node.args[1:] and _is_always(node.args[1], True):
            node.args = node.args[:1]
        elif node.block:
            inside = dict(known)
            if node.op == "if":
                _assume(node.args[0], True, inside)
            self.fold(node.block, inside)

    def _current(self, node: Node, known: _Known) -> Node:
        """What stands for a node now: its replacement, or a constant if its value is known."""
        node = self._replaced.get(node, node)
        return self.constants[known[node]] if node in known else node

    def _simpler(self, node: Node) -> Node | None:
        """The operand or constant that a node equals, if one of its conditions is a constant."""
        if node.op == "select" and node.args[0].op == "const":
            return node.args[1 if node.args[0].attrs["value"] else 2]
        if node.op == "not" and node.type == boolean and node.args[0].op == "const":
            return self.constants[not node.args[0].attrs["value"]]
        if node.op in ("and", "or") and node.type == boolean:
            for fixed, other in node.args, node.args[::-1]:
                if fixed.op == "const":
                    return other if _is_always(fixed, node.op == "and") else fixed
        return None


def _is_always(condition: Node, value: bool) -> bool:
    return condition.op == "const" and condition.attrs["value"] == value


def _assume(condition: Node, value: bool, known: _Known) -> None:
    """Records the value of a condition, and those of its parts that follow from it."""
    pending = [(condition, value)]
    while pending:
        node, holds = pending.pop()
        if node not in known and node.op != "const":
            known[node] = holds
            if node.op == "not":
                pending.append((node.args[0], not holds))
            elif node.op == ("and" if holds else "or"):
                pending += ((part, holds) for part in node.args)


def _merge_selects(body: Block) -> None:
    """Rewrites `var v = 0; if c { v = new }; select(c, v, old)` as `var v = old; if c { v = new }; v`."""
    order = {node: place for place, node in enumerate(walk(body))}
    uses = Counter(arg for node in order for arg in node.args)
    merged: dict[Node, Node] = {}
    for block in (body, *(node.body for node in order if node.block)):
        setters = _lone_setters(block, uses)
        for select in (node for node in block.nodes if node.op == "select"):
            condition, yes, no = select.args
            for holds, new, old in (True, yes, no), (False, no, yes):
                branch = setters.get(new.args[0]) if new.op == "get" and uses[new] == 1 else None
                if not branch or _without_nots(branch.args[0], True) != _without_nots(condition, holds):
                    continue
                variable = new.args[0]
                if order[old] < order[variable] and order[branch] < order[new]:
                    variable.args, merged[select] = (old,), new
                    break
    for node in order:
        node.args = tuple(merged.get(arg, arg) for arg in node.args)


def _lone_setters(block: Block, uses: Counter[Node]) -> dict[Node, Node]:
    """For each variable of a block that is set once and read once, the `if` of that block which sets it."""
    variables = {node for node in block.nodes if node.op == "var" and uses[node] == 2}
    branches = (node for node in block.nodes if node.op == "if")
    sets = ((node, branch) for branch in branches for node in branch.body.nodes if node.op == "set")
    return {node.args[0]: branch for node, branch in sets if node.args[0] in variables}


def _without_nots(condition: Node, holds: bool) -> tuple[Node, bool]:
    """Restates "`condition` has the value `holds`" without negations, so that two such claims can be compared."""
    while condition.op == "not":
        condition, holds = condition.args[0], not holds
    return condition, holds

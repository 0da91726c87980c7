"""Removes the steps that do nothing, such as `x + 0`, `!!c` and `select(true, false, c)`, as any driver would.

It works on scalars. After vectors are made, a new constant could reach an op that validators refuse to fold.
"""

import operator
from collections.abc import Callable
from typing import Any

from kgen.codegen.analysis import opposite
from kgen.codegen.expressions import COMPARISONS
from kgen.ir.emit import Emitter
from kgen.ir.nodes import Block, Node, users_in
from kgen.ir.types import DType, Type, boolean, f32, i32

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = _ARITHMETIC | {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "convert": int,
    "bitcast": int,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0}
"""The integer that changes nothing as an op's right operand, or as its left unless it is a subtraction."""
_FLOAT_RANGE = 2.0**-126, 2.0**127
"""Between these magnitudes, a float neither overflows nor is flushed to zero on any device."""


def drop_trivia(body: Block) -> None:
    """Rewrites a body in place. Nodes that are no longer needed are left behind, to be pruned."""
    _Simplifier(body).block(body)


class _Simplifier:
    """Goes through a body in order, and replaces each node that has a plainer equal."""

    def __init__(self, body: Block) -> None:
        self._users = users_in(body)
        self._replaced: dict[Node, Node] = {}

    def block(self, block: Block) -> None:
        """Rewrites a block and those inside it."""
        members, kept = set(block.nodes), list[Node]()
        held: dict[Node, Node] = {}
        """The value of each variable that is not needed."""
        sign_tests: dict[Node, Node] = {}
        for node in block.nodes:
            node.replace_args(self._replaced)
            if node.block:
                self.block(node.block)
            if node.op == "var" and _only_passes_values(self._users[node], members):
                held[node] = node.args[0]
            elif node.op == "set" and node.args[0] in held:
                held[node.args[0]] = node.args[1]
            elif node.op == "get" and node.args[0] in held:
                self._replace(node, held[node.args[0]], node.name or node.args[0].name)
            elif (tested := _tested_for_sign(node)) and sign_tests.setdefault(tested, node) is not node:
                self._replace(node, sign_tests[tested], node.name)
            elif node.op == "if" and _constant(node.args[0]):
                kept += node.body.nodes
            elif not (node.op in ("if", "break_if", "exit_if") and _constant(node.args[0]) is False):
                kept += self._plainer_nodes(node)
        block.nodes = kept
        block.results = tuple(self._replaced.get(result, result) for result in block.results)

    def _plainer_nodes(self, node: Node) -> list[Node]:
        """The nodes that take the place of one, which may be just itself."""
        if node.type is None or not node.args:
            return [node]
        if node.op == "extract" and node.args[0].op == "vector":
            # A constant must be seen to be one, or the printer would not hide it from the validators' folding.
            self._replace(node, node.args[0].args[node.attrs["position"]], node.name)
            return []
        emitter = Emitter()
        with emitter.line(node.at), emitter.phase(node.phase):
            plainer = _folded(emitter, node) or _without_neutral(node) or self._logic(emitter, node)
        if plainer is None:
            return [node]
        self._replace(node, plainer, node.name)
        return emitter.root.nodes

    def _replace(self, node: Node, plainer: Node, name: str) -> None:
        self._replaced[node] = plainer
        self._users.setdefault(plainer, []).extend(self._users[node])
        if plainer.op != "param" and not plainer.name:
            plainer.name, plainer.role = name, plainer.role or node.role

    def _logic(self, emitter: Emitter, node: Node) -> Node | None:
        """The plainer form of a negation, a choice or a junction of conditions, if it has one."""
        if node.op == "select":
            return self._choice(emitter, node)
        if node.op == "not" and node.type == boolean:
            return self._negation(emitter, node.args[0])
        if node.op in ("and", "or") and node.type == boolean and any(arg.op == "const" for arg in node.args):
            return emitter.op(node.op, *node.args)
        return None

    def _negation(self, emitter: Emitter, condition: Node) -> Node | None:
        """The opposite of a condition, if that needs no `not`. A comparison that has other uses is not repeated."""
        if condition.op == "const":
            return emitter.const(not condition.attrs["value"], boolean)
        if condition.op == "not":
            return condition.args[0]
        if len(self._users.get(condition, ())) == 1 and not condition.name and (turned := opposite(condition)):
            return emitter.add(turned.op, boolean, *turned.args)
        return None

    def _choice(self, emitter: Emitter, select: Node) -> Node | None:
        """The plainer form of a `select`. One between conditions is logic if either is a constant."""
        condition, yes, no = select.args
        if condition.op == "const" or yes is no:
            return yes if _constant(condition) else no
        if select.type == boolean and "const" in (yes.op, no.op):
            fixed, other = (yes, no) if yes.op == "const" else (no, yes)
            if _constant(fixed) != (fixed is yes):
                condition = self._negation(emitter, condition) or emitter.op("not", condition)
            return emitter.op("or" if _constant(fixed) else "and", condition, other)
        if condition.op == "not":
            return emitter.add("select", select.type, condition.args[0], no, yes)
        return None


def _only_passes_values(users: list[Node], members: set[Node]) -> bool:
    """Whether a variable with these users is touched by no inner block. A total of products reads best as one still."""
    return members.issuperset(users) and not any(user.args[-1].op == "fma" for user in users)


def _constant(node: Node) -> Any:
    """The value of a scalar constant, or None for any other node."""
    return node.attrs["value"] if node.op == "const" else None


def _tested_for_sign(node: Node) -> Node | None:
    """The `x` of `0 <= x`, as users write it, or of `-1 < x`, as guards do. None for any other node."""
    if node.op not in ("le", "lt") or node.args[1].type != i32 or node.args[1].op == "const":
        return None
    return node.args[1] if _constant(node.args[0]) == (0 if node.op == "le" else -1) else None


def _is_integer(type: Type | None) -> bool:
    return isinstance(type, DType) and type.kind in "iu"


def _folded(emitter: Emitter, node: Node) -> Node | None:
    """The constant that an op on constants gives, if every device would give the same."""
    if not isinstance(node.type, DType) or any(arg.op != "const" for arg in node.args):
        return None
    values = [arg.attrs["value"] for arg in node.args]
    if node.op in _ON_INTEGERS and _is_integer(node.args[0].type) and node.type != f32:
        return emitter.const(_ON_INTEGERS[node.op](*values), node.type)
    if node.op in _ARITHMETIC and node.args[0].type == f32 and all(map(_is_ordinary, values)):
        result = _ARITHMETIC[node.op](*values)
        return emitter.const(result, node.type) if node.op in COMPARISONS or _is_ordinary(result) else None
    return None


def _is_ordinary(value: float) -> bool:
    """Whether a float is a normal number or a positive zero."""
    return _FLOAT_RANGE[0] <= abs(value) <= _FLOAT_RANGE[1] or repr(value) == "0.0"


def _without_neutral(node: Node) -> Node | None:
    """The operand that an op on integers leaves as it is, as in `x + 0`. On floats, even that may change a value."""
    if node.op in _NEUTRAL and _is_integer(node.type):
        for kept, other in [node.args] if node.op == "sub" else [node.args, node.args[::-1]]:
            if _constant(other) == _NEUTRAL[node.op]:
                return kept
    return None

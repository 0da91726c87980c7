"""Chooses names for the conditions of a shader, which say what they test."""

from collections.abc import Callable

from kgen.ir.nodes import Node
from kgen.ir.types import element_of, i32

_IN_RANGE, _OUT_OF_RANGE = "in_range", "is_outside"
_LONGEST = 24
"""The most characters of a name that is put together from others."""
_LARGEST_SPELLED = 999
"""A larger number is called a limit in a name, where its digits would tell a reader nothing."""
_RELATIONS = {"lt": "below", "le": "at_most", "eq": "is", "ne": "is_not"}
_MIRRORED = {"lt": "above", "le": "at_least", "eq": "is", "ne": "is_not"}
_WITH_ZERO = {"below": "is_negative", "above": "is_positive", "is": "is_zero", "is_not": "is_not_zero"}
_JUNCTIONS = "and", "or", "not", "vector", "extract", "swizzle"
"""The ops through which a condition becomes part of another."""


def is_guard(condition: Node, users: list[Node], guards: set[Node]) -> bool:
    """Whether a condition keeps an access or a padded value in range, by itself or as a part of one of `guards`."""

    def is_guarded(user: Node) -> bool:
        if user.op == "if":
            return any("buffer" in inner.attrs for inner in user.body.nodes)
        is_masked = user.op == "select" and user.args[0] is condition and user.args[2].op in ("const", "vector")
        return is_masked or "buffer" in user.attrs or (user.op in _JUNCTIONS and user in guards)

    return any(map(is_guarded, users))


def name_condition(node: Node, guards: set[Node], name_of: Callable[[Node], str]) -> str:
    """A name for a condition, from the names of its operands. It is empty if they give no short one."""
    if node in guards and _is_range_test(node):
        return _IN_RANGE
    if node.op in _RELATIONS:
        name = _comparison(node, name_of)
    elif node.op == "not":
        name = _negated(name_of(node.args[0]))
    elif node.op in _JUNCTIONS:
        name = _joined(node.op, [name_of(arg) for arg in node.args])
    else:
        return ""
    return name if len(name) <= _LONGEST else ""


def _is_range_test(node: Node) -> bool:
    """Whether a node has the form of a guard: `index < bound`, `-1 < index`, `0 <= index` or `0 < extent`."""
    if node.op not in ("lt", "le") or node.args[0].type is None or element_of(node.args[0].type) != i32:
        return False
    left, right = node.args
    if left.op == "const":
        return right.op == "uniform" or bool(left.attrs["value"] == (-1 if node.op == "lt" else 0))
    return node.op == "lt" and not (left.op in ("load", "gather") and left.name)


def _comparison(node: Node, name_of: Callable[[Node], str]) -> str:
    """A name such as `ch_is_positive` or `x_above_limit`, with the operand that varies first."""
    subject, other = node.args
    relation = _RELATIONS[node.op]
    if subject.op in ("const", "uniform") and other.op != "const":
        subject, other, relation = other, subject, _MIRRORED[node.op]
    if other.op != "const":
        return f"{name_of(subject)}_{relation}_{name_of(other)}" if name_of(subject) and name_of(other) else ""
    value = other.attrs["value"]
    if value == 0 and relation in _WITH_ZERO:
        test = _WITH_ZERO[relation]
    elif abs(value) <= _LARGEST_SPELLED and value % 1 == 0:
        test = f"{relation}_{int(value)}".replace("-", "minus_")
    else:
        test = f"{relation}_limit"
    return f"{name_of(subject)}_{test}".lstrip("_")


def _negated(name: str) -> str:
    if name in (_IN_RANGE, _OUT_OF_RANGE):
        return _IN_RANGE if name == _OUT_OF_RANGE else _OUT_OF_RANGE
    if not _is_single(name):
        return ""
    for plain, negated in ("is_not_", "is_"), ("is_", "is_not_"):
        if f"_{plain}" in f"_{name}":
            return f"_{name}".replace(f"_{plain}", f"_{negated}", 1)[1:]
    return name.removeprefix("not_") if name.startswith("not_") else f"not_{name}"


def _joined(op: str, names: list[str]) -> str:
    """The name of a junction. Where an index is outside, the other tests go without saying."""
    distinct = list(dict.fromkeys(names))
    if op == "and" and _OUT_OF_RANGE in distinct:
        return _OUT_OF_RANGE
    if len(distinct) == 1:
        return distinct[0]
    if op == "and" and distinct[-1] == _IN_RANGE:
        distinct.reverse()
    if op not in ("and", "or") or not _is_single(distinct[-1]):
        return ""
    if _is_single(distinct[0]) and distinct[0] != _IN_RANGE and len(whole := f"_{op}_".join(distinct)) <= _LONGEST:
        return whole
    # The mask of a branch is that of the code around it, and then the branch's own test.
    return f"if_{distinct[-1]}" if op == "and" else ""


def _is_single(name: str) -> bool:
    """Whether a name stands for one test, so that more words around it cannot be misread."""
    return bool(name) and not ("_and_" in name or "_or_" in name or name.startswith("if_"))

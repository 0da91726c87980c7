"""Chooses what to call the values of a shader that the user did not name."""

from kgen.codegen.conditions import is_guard, name_condition
from kgen.ir.nodes import Node
from kgen.ir.types import DType, boolean, element_of, f32

_BY_OP = {
    "add": "sum",
    "fma": "sum",
    "sub": "difference",
    "mul": "product",
    "div": "quotient",
    "rem": "remainder",
    "neg": "negated",
    "abs": "magnitude",
    "min": "least",
    "max": "greatest",
    "select": "chosen",
    "convert": "converted",
    "sqrt": "root",
    "rsqrt": "inverse_root",
    "unpack_half": "halves",
    "fetch": "previous",
    **dict.fromkeys(("and", "or", "xor", "not", "shl", "shr", "pack_half"), "bits"),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "rounded"),
    **dict.fromkeys(("exp", "exp2"), "exponential"),
    **dict.fromkeys(("log", "log2"), "logarithm"),
    **dict.fromkeys(("matrix", "matrix_load", "matrix_multiply"), "fragment"),
}
_INDEX_OPS = frozenset({"add", "sub", "mul", "div", "rem", "and", "shr", "min", "max", "bitcast", "vector", "select"})


def names_for(nodes: list[Node], users: dict[Node, list[Node]]) -> dict[Node, str]:
    """A name for each value, should it need a variable: the user's, else its role, else what its op makes.

    `nodes` are those of one function, in order. The names need not be distinct.
    """
    names: dict[Node, str] = {}
    addressing, guards = set[Node](), set[Node]()
    for node in reversed(nodes):
        if node.op in _INDEX_OPS and any(_addresses(user, node) or user in addressing for user in users[node]):
            addressing.add(node)
        if _element(node) == boolean and is_guard(node, users[node], guards):
            guards.add(node)
        if node.type is not None:
            names[node] = node.name or _from_users(node, users, names) or _from_op(node, node in addressing)
    for node in nodes:
        if names.get(node) == "":
            names[node] = name_condition(node, guards, lambda operand: _as_operand(operand, names))
    return {node: name or _from_decision(users[node]) for node, name in names.items()}


def _as_operand(node: Node, names: dict[Node, str]) -> str:
    """What to call a value within the name of a condition on it."""
    if node.op == "get" and not node.name:
        return node.args[0].name
    if node.op in ("uniform", "builtin"):
        return str(node.attrs["name"]).partition("#")[0]
    return names.get(node, node.name)


def _from_decision(users: list[Node]) -> str:
    """The name of a condition that is too long to describe, by what it decides."""
    ops = {user.op for user in users}
    return "is_done" if "break_if" in ops else "is_taken" if ops & {"if", "select"} else "holds"


def _addresses(user: Node, node: Node) -> bool:
    return "buffer" in user.attrs and user.args[0] is node


def _element(node: Node) -> DType | None:
    return None if node.type is None else element_of(node.type)


def _from_users(node: Node, all_users: dict[Node, list[Node]], names: dict[Node, str]) -> str:
    """The name that a value gets from its elements, its own role, or where it goes. Empty if none of them tells."""
    users = all_users[node]
    if named := next((user.name for user in users if user.op == "extract" and user.name), ""):
        return named
    if node.role:
        return node.role
    if node.op == "var":
        found = (get.name or _from_users(get, all_users, names) for get in users if get.op == "get")
        return next(filter(None, found), "")
    for user in users:
        if user.op == "set" and user.args[1] is node and user.args[0].name:
            return f"new_{user.args[0].name}"
    if node.op in _INDEX_OPS:
        buffers = {user.attrs["buffer"].name for user in users if _addresses(user, node)}
        if buffers:
            return f"{buffers.pop()}_index" if len(buffers) == 1 else "index"
        for user in users:
            is_shifted = user.op in ("add", "sub") and all(a is node or _is_constant(a) for a in user.args)
            if is_shifted and names[user].endswith("index"):
                return names[user]
    return ""


def _is_constant(node: Node) -> bool:
    return all(part.op == "const" for part in (node.args if node.op == "vector" else [node]))


def _from_op(node: Node, is_addressing: bool) -> str:
    """The name that a value gets from its op. Empty for a condition, which is named after its operands."""
    if node.op == "get":
        return f"old_{node.args[0].name or 'value'}"
    if "buffer" in node.attrs and node.op in ("load", "gather"):
        return f"{node.attrs['buffer'].name}_item"
    if node.op == "unpack_half" and (item := _loaded_item(node.args[0])):
        return f"{item.attrs['buffer'].name}_halves"
    if _element(node) == boolean:
        return "is_swapped" if node.op == "exchange" else ""
    if node.op == "call":
        return f"{node.attrs['function'].name.partition('_')[0].removesuffix('4')}_result"
    if is_addressing:
        return "offset"
    if node.op == "bitcast":
        return "value" if _element(node) == f32 else "bits"
    if node.op == "select" and sum(map(_is_constant, node.args[1:])) == 1:
        return "masked"
    return _BY_OP.get(node.op, "value")


def _loaded_item(word: Node) -> Node | None:
    """The load that a word comes straight from, if any."""
    item = word.args[0] if word.op == "extract" else word
    return item if item.op in ("load", "gather") else None

"""Reduces a function's bytecode to a few kinds of token, which look the same in every version of Python."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any, Literal, NamedTuple

TokenKind = Literal[
    "const", "load", "store", "attribute", "store attribute", "item", "store item", "call", "import",
    "increment", "compare", "is", "format", "match by name", "match by position", "other",
]  # fmt: skip

_IGNORED = ("COPY", "SWAP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")
_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "cell", "FAST": "local"}
_KINDS: dict[str, TokenKind] = {
    "LOAD_CONST": "const",
    "LOAD_SMALL_INT": "const",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "IMPORT_FROM": "attribute",
    "STORE_ATTR": "store attribute",
    "DELETE_ATTR": "store attribute",
    "BINARY_SUBSCR": "item",
    "STORE_SUBSCR": "store item",
    "IMPORT_NAME": "import",
    "COMPARE_OP": "compare",
    "CONTAINS_OP": "compare",
    "IS_OP": "is",
    "FORMAT_VALUE": "format",
    "FORMAT_SIMPLE": "format",
    "FORMAT_WITH_SPEC": "format",
}
_BINARY_KINDS: dict[str, TokenKind] = {"[]": "item", "+=": "increment", "%": "format", "%=": "format"}


class Token(NamedTuple):
    """One instruction. The `value` of a load or a store is the variable's scope and name.

    `depth` is the height of Python's stack after it. It is summed in the order of the code, without following jumps,
    so only the differences within one expression mean anything.
    """

    kind: TokenKind
    value: Any
    depth: int

    def loads_global(self, *names: str) -> bool:
        """Whether it loads a global or built-in variable that has one of these names."""
        return self.kind == "load" and self.value[0] == "global" and self.value[1] in names


def tokens_of(code: CodeType) -> list[Token]:
    """The tokens of one code object. Two more of the kind "other" end them, so a reader can always look ahead."""
    tokens: list[Token] = []
    depth = 0
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            # What is on the stack here may have come from elsewhere than the token before.
            tokens.append(Token("other", None, depth))
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if op in _IGNORED:
            continue
        if variables := _variable_tokens(op, value, depth):
            tokens += variables
        elif op == "MATCH_CLASS":
            # The constant before it has the attributes that are matched by name, and `value` counts the others.
            names = tokens.pop().value
            tokens += (Token("match by name", name, depth) for name in names)
            tokens.append(Token("match by position" if value else "other", None, depth))
        elif op == "BINARY_OP":
            tokens.append(Token(_BINARY_KINDS.get(instruction.argrepr, "other"), None, depth))
        else:
            tokens.append(Token("call" if op.startswith("CALL") else _KINDS.get(op, "other"), value, depth))
    return [*tokens, Token("other", None, depth), Token("other", None, depth)]


def _variable_tokens(op: str, value: Any, depth: int) -> list[Token]:
    """The tokens of an instruction that loads or stores variables. From Python 3.13 on, one may take two."""
    words = op.split("_")
    scope = _SCOPES.get(words[1]) if len(words) > 1 else None
    kinds: list[TokenKind] = ["load" if w == "LOAD" else "store" for w in words if w in ("LOAD", "STORE", "DELETE")]
    if not scope or not kinds:
        return []
    if not isinstance(value, tuple):
        return [Token(kinds[0], (scope, value), depth)]
    depth_between = depth - 1 if kinds[1] == "load" else depth + 1
    return [Token(kinds[0], (scope, value[0]), depth_between), Token(kinds[1], (scope, value[1]), depth)]


def receiving_call(tokens: list[Token], position: int) -> Token | None:
    """The call that takes the value which `tokens[position]` leaves, as it is, for an argument. None if none does."""
    depth = tokens[position].depth
    consumer = next((tokens[n] for n in range(position + 1, len(tokens)) if tokens[n].depth <= depth), None)
    # A call's result takes the place of two slots below its first argument: the function, and its `self` or a null.
    return consumer if consumer and consumer.kind == "call" and consumer.depth <= depth - 2 else None

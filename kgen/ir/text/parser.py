"""Reads IR from text. It checks only what it takes to build the nodes; `ir/verify` checks the rest."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from kgen.errors import CompileError, Source
from kgen.ir.index import OPERATORS, Expr, product, total, variable
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.tensor import Function, Scalar, Tensor
from kgen.ir.text.printer import PLAIN_NAME, VERSION
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import DTYPES, DType, Fragment, Type, Vector

if TYPE_CHECKING:
    from lark import Lark, Token

_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_LABEL = rf"(?:(?:{PLAIN_NAME}|{_STRING})\.)?-?[0-9]{{1,18}}"
_GRAMMAR = rf"""
function: _header "function" STRING options [position] (argument | scalar | tensor | axis | returns)* block
argument: "argument" MEMORY ":" NAME "[" _listed{{expr}} "]"
tensor: "tensor" MEMORY ":" NAME "[" _listed{{expr}} "]"
scalar: "scalar" STRING ":" NAME
axis: "axis" AXIS ["<" expr]
returns: "returns" MEMORY

shader: _header "shader" STRING options (buffer | shared | private | uniform)* block
buffer: "buffer" MEMORY ":" type options
shared: "shared" MEMORY ":" type options
private: "private" MEMORY ":" type options
uniform: "uniform" STRING ":" NAME

_header: "kgen" "ir" _VERSION
options: ("(" _listed{{attribute}} ")")?
block: "{{" node* results "}}"
results: ("->" NODE ("," NODE)*)?
node: [NODE "="] NAME operands [":" type] axes [position] [block]
operands: "(" _listed{{_operand}} ")"
_operand: NODE | attribute
axes: ("[" _listed{{AXIS}} "]")?
position: "^" STRING ":" integer ":" integer ":" integer STRING
type: NAME | "vector" "<" NAME "," integer ">" -> vector
    | "fragment" "<" NAME "," integer "," integer "," NAME "," integer ">" -> fragment

attribute: NAME "=" value
?value: STRING | MEMORY | AXIS | "<" expr ">" | [MINUS] (NUMBER | NAME) -> literal | "[" _listed{{value}} "]" -> tuple
expr: [MINUS] term ((PLUS | MINUS) term)*
term: _factor ("*" _factor)*
_factor: NUMBER | symbol | call
symbol: (NAME | STRING) ["[" integer ":" integer "]"]
call: NAME "(" expr "," expr ")"
integer: [MINUS] NUMBER
_listed{{item}}: (item ("," item)*)?

NODE: /%{_LABEL}/
MEMORY: /@{_LABEL}/
AXIS: /\${_LABEL}/
NAME: /{PLAIN_NAME}/
STRING: /{_STRING}/
NUMBER: /[0-9]{{1,300}}(\.[0-9]+)?(e[+-]?[0-9]+)?/
_VERSION: /[0-9]+/
PLUS: "+"
MINUS: "-"
%ignore /\s+/
%ignore /#[^\n]*/
"""

_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}
_CALLS = {"div": OPERATORS["//"], "mod": OPERATORS["%"], "min": OPERATORS["min"], "max": OPERATORS["max"]}


def parse_function(text: str) -> Function:
    """The function that `print_function` wrote as this text. Bad text raises a CompileError."""
    function: Function = _Reader(text).read("function")
    return function


def parse_shader(text: str) -> Shader:
    """The shader that `print_shader` wrote as this text. Bad text raises a CompileError."""
    shader: Shader = _Reader(text).read("shader")
    return shader


@functools.cache
def _parser() -> Lark:
    """The parser of IR text. Lark is imported here, since a plain kernel call does not need it."""
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", start=["function", "shader"])


class _Reader:
    """Builds IR from one text. A method that is named for a rule of the grammar builds what that rule matched."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._labels: dict[str, Any] = {}

    def read(self, start: str) -> Any:
        """Parses the text as a "function" or a "shader"."""
        from lark import UnexpectedInput, UnexpectedToken

        if not isinstance(self._text, str):
            raise CompileError(f"IR text is a string, not {type(self._text).__name__}")
        header = re.match(r"\s*kgen\s+ir\s+([0-9]+)", self._text)
        if not header:
            raise CompileError(f'IR text starts with "kgen ir {VERSION}"', self._source(0, 1))
        if header[1] != str(VERSION):
            message = f"this IR text has version {header[1]}, and kgen reads version {VERSION}"
            raise CompileError(message, self._source(header.start(1), len(header[1])), "Print it again.")
        try:
            parts: list[Any] = _parser().parse(self._text, start).children
            return self.function(*parts) if start == "function" else self.shader(*parts)
        except RecursionError:
            raise CompileError("the IR text is nested too deeply") from None
        except UnexpectedInput as problem:
            if isinstance(problem, UnexpectedToken) and problem.token.type == "$END":
                raise CompileError("the IR text ends too soon", self._source(len(self._text.rstrip()), 1)) from None
            first = problem.pos_in_stream or 0
            found = str(problem.token) if isinstance(problem, UnexpectedToken) else self._text[first]
            raise CompileError(f"the IR text has an unexpected {found!r}", self._source(first, len(found))) from None

    def _source(self, first: int, length: int) -> Source:
        """The source position of `length` characters, from the offset `first` in the text."""
        start = self._text.rfind("\n", 0, first) + 1
        line = self._text[start:].partition("\n")[0]
        return Source("IR", self._text.count("\n", 0, first) + 1, line, first - start, first - start + length)

    def _error(self, message: str, token: Token) -> CompileError:
        return CompileError(message, self._source(token.start_pos or 0, len(token)))

    def _choice(self, token: Token, choices: Collection[str]) -> Any:
        """The text of a token that must be one of `choices`."""
        if token not in choices:
            raise self._error(f"{token} is not one of {', '.join(choices)}", token)
        return str(token)

    def _define(self, label: Token, thing: Any) -> Any:
        """Gives a new label its meaning, and returns that."""
        if label in self._labels:
            raise self._error(f"{label} is defined twice", label)
        self._labels[label] = thing
        return thing

    def _find(self, label: Token) -> Any:
        """What a label was defined as."""
        if label not in self._labels:
            raise self._error(f"{label} is not defined yet", label)
        return self._labels[label]

    def function(self, name: Token, options: Any, position: Any, *parts: Any) -> Function:
        given = self.options(options, {"fast_math": bool, "doc": str})
        function = Function(json.loads(name), (), [], Block(), (), at=self.position(position), **given)
        for part in parts[:-1]:
            label, *rest = part.children
            if part.data == "scalar":
                function.params += (Scalar(json.loads(label), self._choice(rest[0], ("f", "i", "b"))),)
            elif part.data == "axis":
                number = int(label[1:].rpartition(".")[2])
                extent = None if rest[0] is None else self.expr(rest[0])
                self._define(label, Axis(number, _name(label), extent))
            elif part.data == "returns":
                function.returns += (self._find(label),)
            else:
                tensor = self._define(label, Tensor(_name(label), self.dtype(rest[0]), tuple(map(self.expr, rest[1:]))))
                if part.data == "argument":
                    function.params += (tensor,)
                else:
                    function.made.append(tensor)
        function.body = self.block(parts[-1])
        return function

    def shader(self, name: Token, options: Any, *parts: Any) -> Shader:
        given = self.options(options, {"threads": int, "addressed": bool, "subgroup_width": int, "notes": tuple})
        if "threads" not in given or not all(isinstance(note, str) for note in given.get("notes", ())):
            raise self._error("a shader states its threads, and its notes are strings", name)
        shader = Shader(json.loads(name), buffers=[], shared=[], uniforms=[], body=Block(), **given)
        for part in parts[:-1]:
            if part.data == "uniform":
                shader.uniforms.append(Uniform(json.loads(part.children[0]), self.dtype(part.children[1])))
            elif part.data == "buffer":
                shader.buffers.append(self.buffer(*part.children))
            elif part.data == "private":
                shader.private.append(self.buffer(*part.children))
            else:
                shader.shared.append(self.buffer(*part.children))
        shader.body = self.block(parts[-1])
        return shader

    def buffer(self, label: Token, type: Any, options: Any) -> Any:
        item, given = self.type(type), self.options(options, {"access": str, "length": int, "note": str})
        if isinstance(item, Fragment) or given.get("access") not in ("read", "write", "atomic", "private"):
            raise self._error(
                "a buffer holds scalars or vectors, and its access is read, write, atomic or private", label
            )
        element, width = (item.element, item.width) if isinstance(item, Vector) else (item, 1)
        return self._define(label, Buffer(_name(label), element, width, **given))

    def options(self, tree: Any, types: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a declaration, each of which must be in `types` and have that type."""
        given = self.attributes(tree.children)
        for key, _ in (attribute.children for attribute in tree.children):
            if type(given[key]) is not types[self._choice(key, types)]:
                raise self._error(f"{key} must be of type {types[key].__name__}", key)
        return given

    def attributes(self, trees: list[Any]) -> dict[str, Any]:
        given = {}
        for key, value in (tree.children for tree in trees):
            if key in given:
                raise self._error(f"{key} is given twice", key)
            given[str(key)] = self.value(value)
        return given

    def block(self, tree: Any) -> Block:
        *trees, results = tree.children
        nodes = [self.node(*node.children) for node in trees]
        params = tuple(itertools.takewhile(lambda node: node.op == "param", nodes))
        return Block(nodes[len(params) :], params, tuple(map(self._find, results.children)))

    def node(self, label: Any, op: Token, operands: Any, type: Any, axes: Any, position: Any, block: Any) -> Node:
        node = Node(
            op=str(op),
            type=None if type is None else self.type(type),
            args=tuple(self._find(operand) for operand in operands.children if _is_token(operand)),
            attrs=self.attributes([operand for operand in operands.children if not _is_token(operand)]),
            axes=frozenset(map(self._find, axes.children)),
            block=None if block is None else self.block(block),
            at=self.position(position),
            name=_name(label) if label else "",
        )
        if label:
            self._define(label, node)
        return node

    def position(self, tree: Any) -> Source | None:
        if tree is None:
            return None
        file, *numbers, text = tree.children
        line, start, stop = map(self.integer, numbers)
        return Source(json.loads(file), line, json.loads(text), start, stop)

    def dtype(self, token: Token) -> DType:
        return DTYPES[self._choice(token, DTYPES)]

    def type(self, tree: Any) -> Type:
        element, rest = self.dtype(tree.children[0]), tree.children[1:]
        if tree.data == "fragment":
            rows, columns, use, length = rest
            shape = self.integer(rows), self.integer(columns)
            return Fragment(element, *shape, self._choice(use, ("a", "b", "c")), self.integer(length))
        return Vector(element, self.integer(rest[0])) if rest else element

    def value(self, tree: Any) -> Any:
        if _is_token(tree):
            return json.loads(tree) if tree.type == "STRING" else self._find(tree)
        if tree.data == "tuple":
            return tuple(map(self.value, tree.children))
        if tree.data == "expr":
            return self.expr(tree)
        minus, token = tree.children
        if token.type == "NUMBER":
            number = int(token) if token.isdigit() else float(token)
            return -number if minus else number
        return -float(self._choice(token, ("inf", "nan"))) if minus else _WORDS[self._choice(token, _WORDS)]

    def integer(self, tree: Any) -> int:
        minus, digits = tree.children
        return -self._unsigned(digits) if minus else self._unsigned(digits)

    def _unsigned(self, token: Token) -> int:
        if not token.isdigit():
            raise self._error(f"{token} is no integer", token)
        return int(token)

    def expr(self, tree: Any) -> Expr:
        # Signs and terms alternate. The sign of the first term is None if it has none.
        terms = []
        for sign, term in zip(tree.children[::2], tree.children[1::2], strict=True):
            value = product(map(self.factor, term.children))
            terms.append(-value if sign == "-" else value)
        return total(terms)

    def factor(self, tree: Any) -> Expr:
        if _is_token(tree):
            return Expr(self._unsigned(tree))
        name, first, second = tree.children
        if tree.data == "call":
            function, a, b = _CALLS[self._choice(name, _CALLS)], self.expr(first), self.expr(second)
            if name in ("div", "mod") and b.low < 0:
                raise self._error("the divisor may be negative", name)
            return function(a, b)
        limits = [self.integer(first), self.integer(second)] if first else []
        if limits != sorted(limits):
            raise self._error(f"the range of {name} is empty", name)
        return variable(json.loads(name) if name.type == "STRING" else str(name), *limits)


def _is_token(part: Any) -> bool:
    """Whether a part of the parse tree is a leaf. Lark's tokens are strings."""
    return isinstance(part, str)


def _name(label: str) -> str:
    """The name in a label, between its sigil and its number."""
    name = label[1:].rpartition(".")[0]
    return str(json.loads(name)) if name.startswith('"') else name

"""Writes IR as text. It need not be valid, so that a broken pass's output can be read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kgen.errors import Source
from kgen.ir.index import INT_MAX, Atom, Expr
from kgen.ir.nodes import Axis, Block, Node, in_order, walk
from kgen.ir.tensor import Function, Tensor
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import Fragment, Type, Vector

VERSION = 1
PLAIN_NAME = r"[^\W\d][\w.]*"


def print_function(function: Function, positions: bool = False) -> str:
    """The text of a function. With `positions`, it also says where in the user's source each node comes from."""
    printer = _Printer(function.body, positions)

    def declare(keyword: str, tensor: Tensor) -> str:
        return f"{keyword} {printer.label(tensor)}: {tensor.dtype}[{', '.join(map(_expr, tensor.shape))}]"

    lines = [
        declare("argument", param) if isinstance(param, Tensor) else f"scalar {_string(param.name)}: {param.kind}"
        for param in function.params
    ]
    lines += [declare("tensor", tensor) for tensor in function.made]
    body = list(printer.block(function.body, "  "))
    for axis in in_order(printer.axes):
        lines.append(f"axis {printer.label(axis)}" + ("" if axis.extent is None else f" < {_expr(axis.extent)}"))
    lines += [f"returns {printer.label(tensor)}" for tensor in function.returns]
    options = printer.options(fast_math=function.fast_math, doc=function.doc)
    return _document(f"function {_string(function.name)}{options}{printer.position(function.at)}", lines, body)


def print_shader(shader: Shader, positions: bool = False) -> str:
    """The text of a shader. `positions` is as for `print_function`."""
    printer = _Printer(shader.body, positions)

    def declare(keyword: str, buffer: Buffer) -> str:
        options = printer.options(access=buffer.access, length=buffer.length, note=buffer.note)
        return f"{keyword} {printer.label(buffer)}: {_type(buffer.item)}{options}"

    lines = [declare("buffer", buffer) for buffer in shader.buffers]
    lines += [declare("shared", buffer) for buffer in shader.shared]
    lines += [declare("private", buffer) for buffer in shader.private]
    lines += [f"uniform {_string(uniform.name)}: {uniform.dtype}" for uniform in shader.uniforms]
    options = printer.options(
        threads=shader.threads, addressed=shader.addressed, subgroup_width=shader.subgroup_width, notes=shader.notes
    )
    return _document(f"shader {_string(shader.name)}{options}", lines, printer.block(shader.body, "  "))


def _document(title: str, declarations: Iterable[str], body: Iterable[str]) -> str:
    return "\n".join([f"kgen ir {VERSION}", title, *(f"  {line}" for line in declarations), "{", *body, "}", ""])


class _Printer:
    """Writes the nodes of one function or shader, and numbers their labels in the order in which they appear."""

    def __init__(self, body: Block, positions: bool) -> None:
        self.axes: dict[Axis, None] = {}
        """The axes that have been mentioned so far, as an ordered set. The function must declare them."""
        self._positions = positions
        self._numbers: dict[str, dict[object, int]] = {"%": {}, "@": {}}
        self._used = set(body.results)
        for node in walk(body):
            self._used.update(node.args)
            if node.block:
                self._used.update(node.block.results)

    def label(self, thing: Node | Tensor | Buffer | Axis) -> str:
        """The label of a thing, such as `%total.3`, `@x.0` or `$r.1`."""
        if isinstance(thing, Axis):
            self.axes[thing] = None
            sigil, number = "$", thing.number
        else:
            sigil = "%" if isinstance(thing, Node) else "@"
            number = self._numbers[sigil].setdefault(thing, len(self._numbers[sigil]))
        return f"{sigil}{_name(thing.name)}.{number}" if thing.name else f"{sigil}{number}"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        """The lines of a block."""
        for node in (*block.params, *block.nodes):
            label = f"{self.label(node)} = " if node.type or node.name or node in self._used else ""
            line = f"{indent}{label}{node.op}({', '.join([*map(self.label, node.args), *self._attrs(node.attrs)])})"
            line += f": {_type(node.type)}" if node.type else ""
            line += f" [{', '.join(map(self.label, in_order(node.axes)))}]" if node.axes else ""
            yield line + self.position(node.at) + (" {" if node.block else "")
            if node.block:
                yield from self.block(node.block, indent + "  ")
                yield indent + "}"
        if block.results:
            yield f"{indent}-> {', '.join(map(self.label, block.results))}"

    def options(self, **options: Any) -> str:
        """A bracketed list of options, without those that are empty, false or None."""
        given = self._attrs({key: value for key, value in options.items() if value or type(value) is int})
        return f" ({', '.join(given)})" if given else ""

    def position(self, at: Source | None) -> str:
        """The text for a source position, or nothing unless positions were asked for."""
        if not (at and self._positions):
            return ""
        return f" ^{_string(at.file)}:{at.line}:{at.start}:{at.stop} {_string(at.text)}"

    def _attrs(self, attrs: Mapping[str, Any]) -> list[str]:
        return [f"{key}={self._value(attrs[key])}" for key in sorted(attrs)]

    def _value(self, value: Any) -> str:
        match value:
            case Axis() | Tensor() | Buffer():
                return self.label(value)
            case Expr():
                return f"<{_expr(value)}>"
            case tuple():
                return f"[{', '.join(map(self._value, value))}]"
            case frozenset():
                return self._value(in_order(value))
            case dict():
                return self._value(tuple(value.items()))
            case str():
                return _string(value)
            case float():
                # `repr` alone would drop the sign of a NaN.
                sign = "-" if math.copysign(1, value) < 0 else ""
                return sign + repr(abs(float(value)))
            case bool() | None:
                return str(value).lower()
        return str(value)


def _string(text: str) -> str:
    """A JSON string, escaped to ASCII only if it holds something unprintable."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _name(name: str) -> str:
    """A name as it is, or quoted if the grammar would not take it."""
    return name if re.fullmatch(PLAIN_NAME, name) else _string(name)


def _type(type: Type) -> str:
    if isinstance(type, Fragment):
        return f"fragment<{type.element}, {type.rows}, {type.columns}, {type.use}, {type.length}>"
    return f"vector<{type.element}, {type.width}>" if isinstance(type, Vector) else type.name


def _expr(expr: Expr) -> str:
    return expr.format(_atom)


def _atom(atom: Atom) -> str:
    if atom.operator is None:
        has_default_range = (atom.low, atom.high) == (0, INT_MAX)
        return _name(atom.text) if has_default_range else f"{_name(atom.text)}[{atom.low}:{atom.high}]"
    function = {"//": "div", "%": "mod"}.get(atom.operator, atom.operator)
    return f"{function}({', '.join(map(_expr, atom.operands))})"

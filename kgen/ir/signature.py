"""Signatures, such as `f32[M, K], f16[K, 4096], f32`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kgen.errors import CompileArgumentError, CompileError, Source
from kgen.ir.index import INT_MAX
from kgen.ir.types import DTYPES, DType, boolean

if TYPE_CHECKING:
    from lark import Lark, Token

_GRAMMAR = r"""
start: (parameter ("," parameter)* ","?)?
parameter: NAME dimensions?
dimensions: "[" (_dimension ("," _dimension)* ","?)? "]"
_dimension: NAME | NUMBER
NAME: /[^\W\d]\w*/
NUMBER: /[0-9]+/
%ignore /\s+/
"""

_EXAMPLE = 'A signature looks like "f32[M, K], f16[K, 4096], f32".'
_SPELLINGS = DTYPES | {dtype._numpy_name: dtype for dtype in DTYPES.values()}
"""Each type by its own name and by NumPy's."""
_MOST_DIGITS = 20
"""A longer number is too large for certain, and `int` refuses one with thousands of digits."""


@dataclass(frozen=True, slots=True)
class Parameter:
    """One positional argument. `dims` is None for a scalar; a number in it is a literal, and a name a uniform."""

    dtype: DType
    dims: tuple[int | str, ...] | None
    is_none: bool = False
    """It stands for None, which is fixed at compile time. It then counts as a bool that nothing reads."""

    def __str__(self) -> str:
        if self.is_none:
            return "None"
        return self.dtype.name if self.dims is None else f"{self.dtype}[{', '.join(map(str, self.dims))}]"


def parse_signature(text: str) -> list[Parameter]:
    """The parameters that a signature lists. Bad text raises a CompileError with a caret under the fault."""
    from lark import UnexpectedInput, UnexpectedToken

    if not isinstance(text, str):
        raise CompileArgumentError(f"a signature is a string, not {type(text).__name__}", remedy=_EXAMPLE)
    line = "".join(" " if c.isspace() else c for c in text)

    def error(message: str, start: int, length: int, remedy: str = _EXAMPLE) -> CompileError:
        return CompileError(message, Source("signature", 1, line, start, start + length), remedy)

    def dimension(token: Token) -> int | str:
        if token.type == "NAME":
            return str(token)
        if len(token) > _MOST_DIGITS or int(token) > INT_MAX:
            remedy = f"An extent is at most {INT_MAX}."
            raise error("an extent in the signature is too large", token.start_pos or 0, len(token), remedy)
        return int(token)

    try:
        tree: Any = _parser().parse(line)
    except UnexpectedInput as problem:
        if isinstance(problem, UnexpectedToken) and problem.token.type == "$END":
            raise error("the signature ends too soon", len(line.rstrip()), 1) from None
        start = problem.pos_in_stream or 0
        found = str(problem.token) if isinstance(problem, UnexpectedToken) else line[start]
        raise error(f"the signature has an unexpected {found!r}", start, len(found)) from None
    parameters = []
    for parameter in tree.children:
        name, *shape = parameter.children
        if name == "None" and not shape:
            parameters.append(Parameter(boolean, None, is_none=True))
            continue
        if name.lower() not in _SPELLINGS:
            remedy = f"The types are {', '.join(DTYPES)}."
            raise error(f"the signature has the unknown type {name}", name.start_pos, len(name), remedy)
        dims = tuple(map(dimension, shape[0].children)) if shape else None
        parameters.append(Parameter(_SPELLINGS[name.lower()], dims))
    return parameters


@functools.cache
def _parser() -> Lark:
    """The parser of signatures. Lark is imported here, since a plain kernel call does not need it."""
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr")

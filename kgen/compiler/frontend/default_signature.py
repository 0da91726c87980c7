"""Guesses the signature of a kernel that is compiled with none, as `kgen compile op.py` does."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgen.compiler.frontend.sources import definition_of
from kgen.compiler.frontend.tracing import (
    Argument,
    ScalarArgument,
    TensorArgument,
    python_function,
    require_constants,
    try_trace,
)
from kgen.errors import CompileError, Error
from kgen.ir.types import DType, f32


def infer_arguments(fn: Callable[..., Any], constants: Mapping[str, object]) -> list[Argument]:
    """The default signature: what the body indexes is an f32 tensor of that rank, and the rest are f32 scalars.

    A tensor that the body takes at any rank gets two dimensions. The ranks are found by tracing again and again, since
    each failure says which rank would have avoided it. If a failure calls for another type than f32, the search goes on
    only so that the error can suggest a signature.
    """
    function = python_function(fn)
    code, (node, file) = function.__code__, definition_of(function)
    names = code.co_varnames[: code.co_argcount]
    ranks = _plain_ranks(node, names)
    types = dict.fromkeys(names, f32)
    if code.co_flags & inspect.CO_VARARGS:
        message = f"{function.__name__} takes any number of arguments, so it needs a signature"
        raise CompileError(message, file.at(node), _suggestion({**ranks, "a": 1, "b": 1}, types))
    require_constants(function, constants, file.at(node))
    failure: Error | None = None
    tried = set()
    while (guess := tuple(_guess(name, types[name], ranks[name]) for name in names)) not in tried:
        tried.add(guess)
        wanted: dict[str, int | DType] = {}
        try:
            try_trace(function, guess, constants, {}, False, wanted)
        except Error as error:
            if all(dtype == f32 for dtype in types.values()):
                failure = error
            for name, need in wanted.items():
                if name in names and isinstance(need, int):
                    ranks[name] = need
                elif name in names and isinstance(need, DType):
                    types[name] = need
        else:
            if all(dtype == f32 for dtype in types.values()):
                return list(guess)
    assert failure
    suggestion = _suggestion(ranks, types)
    remedy = f"{failure.remedy}\n  {suggestion}" if failure.remedy else suggestion
    raise type(failure)(failure.message, failure.at, remedy) from None


def _plain_ranks(definition: ast.AST, names: Sequence[str]) -> dict[str, int | None]:
    """The ranks that the kernel's own text shows, as `x[i, j]` does. They are the first guess.

    Tracing alone could miss them, since an assert on a rank may come before the first index.
    """
    ranks: dict[str, int | None] = dict.fromkeys(names)
    nodes = list(ast.walk(definition))
    bindings = [n.arg for n in nodes if isinstance(n, ast.arg)]
    bindings += [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    for node in nodes:
        match node:
            case ast.Subscript(ast.Name(name), ast.Tuple(indices)) | ast.Call(
                ast.Attribute(ast.Name(name), "get"), indices
            ) if name in ranks and bindings.count(name) == 1 and not any(isinstance(x, ast.Starred) for x in indices):
                ranks[name] = len(indices)
    return ranks


def _guess(name: str, dtype: DType, rank: int | None) -> Argument:
    """The argument of a guessed type and rank. A rank of None means a scalar."""
    if rank is None:
        return ScalarArgument(name, "f" if dtype == f32 else "i", dtype)
    return TensorArgument(name, dtype, rank)


def _suggestion(ranks: Mapping[str, int | None], types: Mapping[str, DType]) -> str:
    """A remedy that offers a signature with these ranks and types."""
    parts = []
    for name, rank in ranks.items():
        dimensions = "" if rank is None else f"[{', '.join(f'{name.upper()}{n}' for n in range(rank))}]"
        parts.append(f"{types.get(name, f32)}{dimensions}")
    return f'With no signature, all arguments are f32. Give one, starting from "{", ".join(parts)}".'

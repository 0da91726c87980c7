"""From a Python function, and the types of its arguments, to a function of the tensor IR."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.cleanup import index_only_tensors, stored_tensors
from kgen.compiler.frontend.evaluator import Evaluator
from kgen.compiler.frontend.expressions import Unroll
from kgen.compiler.frontend.sources import definition_of
from kgen.compiler.frontend.values import describe
from kgen.errors import CompileError, Error, Source
from kgen.ir.tensor import Function
from kgen.ir.types import DType, f32


@dataclass(frozen=True, slots=True)
class TensorArgument:
    name: str
    dtype: DType
    ndim: int


@dataclass(frozen=True, slots=True)
class ScalarArgument:
    """`dtype` is that of a NumPy scalar, or the one in a signature."""

    name: str
    kind: Literal["f", "i", "b"]
    dtype: DType | None = None


Argument = TensorArgument | ScalarArgument


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    function: Function
    pinned: dict[str, int]
    """The extents that were used at compile time. The trace is valid only for these values."""
    single: bool
    """Whether the kernel returned one tensor, and not a tuple or nothing."""
    written: frozenset[str]
    index_only: frozenset[str]
    is_current: Callable[[], bool]
    """False once a global, closure variable or function that the kernel read has been rebound."""
    inlined: tuple[object, ...] = ()
    """The other kernels that it calls."""


def trace(
    fn: Callable[..., Any],
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
    extents: Mapping[str, int],
    *,
    fast_math: bool = False,
) -> Trace:
    """`extents` gives the values of extent symbols, which are read only where the kernel needs one at compile time."""
    return _trace(_python_function(fn), arguments, constants, extents, fast_math, {})


def _python_function(fn: object) -> FunctionType:
    function = getattr(fn, "__kgen_function__", fn)
    if not isinstance(function, FunctionType):
        what = f"a {type(fn).__name__}" if callable(fn) else describe(fn)
        raise CompileError(f"a kernel must be a Python function, not {what}", remedy="Define it with def or lambda.")
    return function


def _trace(
    function: FunctionType,
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
    extents: Mapping[str, int],
    fast_math: bool,
    wanted: dict[str, int | DType],
) -> Trace:
    unrolled: set[ast.stmt] = set()
    while True:
        builder = Builder(extents)
        builder.wanted = wanted
        try:
            return _evaluate(Evaluator(builder, unrolled), function, arguments, constants, fast_math)
        except Unroll as request:
            # Something after the loop needs its result at compile time.
            unrolled.add(request.statement)
        except RecursionError:
            remedy = "Split long expressions into statements, and turn recursion into loops."
            raise CompileError("the kernel is nested too deeply", builder.at, remedy) from None


def _evaluate(
    evaluator: Evaluator,
    function: FunctionType,
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
    fast_math: bool,
) -> Trace:
    builder, closure = evaluator.builder, evaluator.closure_of(function)
    at = builder.at = closure.outer.file.at(closure.node)
    args = tuple(
        builder.tensor(a.name, a.dtype, a.ndim)
        if isinstance(a, TensorArgument)
        else builder.scalar(a.name, a.kind, a.dtype)
        for a in arguments
    )
    _require_constants(function, constants, at)
    keywords = {name: evaluator.immutable(value, f"the constant {name}") for name, value in constants.items()}
    returned = evaluator.inline(closure, args, keywords)
    name, doc = function.__name__.strip("<>"), inspect.cleandoc(function.__doc__ or "")
    result = builder.finish(name, returned, fast_math=fast_math, doc=doc, at=at)
    written, index_only = (
        frozenset(tensor.name for tensor in tensors.difference(result.made))
        for tensors in (stored_tensors(result.body), index_only_tensors(result.body))
    )
    single = not (returned is None or isinstance(returned, tuple | list))
    inlined = tuple(dict.fromkeys(evaluator.inlined))
    return Trace(result, builder.pinned, single, written, index_only, evaluator.guards.hold, inlined)


def _require_constants(function: FunctionType, constants: Mapping[str, object], at: Source) -> None:
    code = function.__code__
    for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
        if name not in constants and name not in (function.__kwdefaults__ or {}):
            remedy = f"Give it as {name}=... in a call or in `constants`, or with --set {name}=... in a command."
            raise CompileError(f"{function.__name__} needs the constant {name}", at, remedy)


def infer_arguments(fn: Callable[..., Any], constants: Mapping[str, object]) -> list[Argument]:
    """The default signature: what the body indexes is an f32 tensor of that rank, and the rest are f32 scalars.

    A tensor that the body takes at any rank gets two dimensions.
    """
    function = _python_function(fn)
    code, (node, file) = function.__code__, definition_of(function)
    names = code.co_varnames[: code.co_argcount]
    ranks = _plain_ranks(node, names)
    types = dict.fromkeys(names, f32)
    if code.co_flags & inspect.CO_VARARGS:
        message = f"{function.__name__} takes any number of arguments, so it needs a signature"
        raise CompileError(message, file.at(node), _suggestion({**ranks, "a": 1, "b": 1}, types))
    _require_constants(function, constants, file.at(node))
    failure: Error | None = None
    tried = set()
    while (guess := tuple(_guess(name, types[name], ranks[name]) for name in names)) not in tried:
        tried.add(guess)
        wanted: dict[str, int | DType] = {}
        try:
            _trace(function, guess, constants, {}, False, wanted)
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
    """The ranks that show in the kernel's own text, for an assert on them may come before the first index."""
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
    if rank is None:
        return ScalarArgument(name, "f" if dtype == f32 else "i", dtype)
    return TensorArgument(name, dtype, rank)


def _suggestion(ranks: Mapping[str, int | None], types: Mapping[str, DType]) -> str:
    parts = []
    for name, rank in ranks.items():
        dimensions = "" if rank is None else f"[{', '.join(f'{name.upper()}{n}' for n in range(rank))}]"
        parts.append(f"{types.get(name, f32)}{dimensions}")
    return f'With no signature, all arguments are f32. Give one, starting from "{", ".join(parts)}".'

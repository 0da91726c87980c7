"""From a Python function, and the types of its arguments, to a function of the tensor IR."""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.cleanup import index_only_tensors, stored_tensors
from kgen.compiler.frontend.evaluator import Evaluator
from kgen.compiler.frontend.loops import Unroll
from kgen.compiler.frontend.repeats import shared_local_arrays
from kgen.compiler.frontend.rounds import Lessons, Retry
from kgen.compiler.frontend.sources import definition_of
from kgen.compiler.frontend.values import describe
from kgen.errors import CompileError, Error, Source, internal_error
from kgen.interrupts import is_from_signal_handler
from kgen.ir.tensor import Function
from kgen.ir.types import DType, f32


@dataclass(frozen=True, slots=True)
class TensorArgument:
    """A tensor that a kernel is traced for."""

    name: str
    dtype: DType
    ndim: int


@dataclass(frozen=True, slots=True)
class ScalarArgument:
    """A scalar that a kernel is traced for. `dtype` is that of a NumPy scalar, or the one in a signature.

    One that `is_none` stands for None, which the kernel sees at compile time. It keeps a parameter that nothing reads.
    """

    name: str
    kind: Literal["f", "i", "b"]
    dtype: DType | None = None
    is_none: bool = False


Argument = TensorArgument | ScalarArgument


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """A kernel as a function of the tensor IR, with what its callers need to know of it."""

    function: Function
    pinned: dict[str, int]
    """The extents that were used at compile time. The trace is valid only for these values."""
    single: bool
    """Whether the kernel returned one tensor, and not a tuple or nothing."""
    written: frozenset[str]
    """The arguments that it stores into."""
    index_only: frozenset[str]
    """The arguments whose elements serve only as indices and bounds."""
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
    """Traces a kernel for the types of its arguments, and the values of its constants.

    `extents` gives the values of extent symbols, which are read only where the kernel needs one at compile time.
    """
    result, notes = _trace(_python_function(fn), arguments, constants, extents, fast_math, {})
    for message, at in notes:
        warnings.warn_explicit(message, UserWarning, at.file if at else "<kernel>", at.line if at else 0)
    return result


def _python_function(fn: object) -> FunctionType:
    """The Python function of a kernel, or the function itself."""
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
) -> tuple[Trace, list[tuple[str, Source | None]]]:
    """The trace and its warnings. After a failure, `wanted` has the ranks and types that would have avoided it."""
    lessons = Lessons()
    while True:
        builder = Builder(extents)
        builder.operands.wanted = wanted
        evaluator = Evaluator(builder, lessons)
        try:
            return _evaluate(evaluator, function, arguments, constants, fast_math), list(evaluator.warnings)
        except Unroll as request:
            # Something after the loop needs its result at compile time.
            lessons.unrolled.add(request.statement)
        except Retry:
            continue
        except RecursionError:
            remedy = "Split long expressions into statements, and turn recursion into loops."
            raise CompileError("the kernel is nested too deeply", builder.graph.at, remedy) from None
        except Error as error:
            error.at = error.at or builder.graph.at
            raise
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            raise internal_error(error, builder.graph.at) from error


def _evaluate(
    evaluator: Evaluator,
    function: FunctionType,
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
    fast_math: bool,
) -> Trace:
    builder, closure = evaluator.builder, evaluator.inliner.closure_of(function)
    at = builder.graph.at = closure.outer.file.at(closure.node)
    args = tuple(_declare(builder, argument) for argument in arguments)
    _require_constants(function, constants, at)
    keywords = {name: evaluator.names.constant(value, f"the constant {name}") for name, value in constants.items()}
    returned = evaluator.inliner.inline(closure, args, keywords)
    name, doc = function.__name__.strip("<>"), inspect.cleandoc(function.__doc__ or "")
    result = builder.finish(name, returned, fast_math=fast_math, doc=doc, at=at)
    evaluator.warnings |= dict.fromkeys(shared_local_arrays(result))
    written, index_only = (
        frozenset(tensor.name for tensor in tensors.difference(result.made))
        for tensors in (stored_tensors(result.body), index_only_tensors(result.body))
    )
    single = not (returned is None or isinstance(returned, tuple | list))
    inlined = tuple(dict.fromkeys(evaluator.calls.inlined))
    return Trace(result, builder.statics.pinned, single, written, index_only, evaluator.guards.hold, inlined)


def _declare(builder: Builder, argument: Argument) -> object:
    """Adds a parameter, and gives what the kernel sees of it."""
    if isinstance(argument, TensorArgument):
        return builder.tensor(argument.name, argument.dtype, argument.ndim)
    scalar = builder.scalar(argument.name, argument.kind, argument.dtype)
    return None if argument.is_none else scalar


def _require_constants(function: FunctionType, constants: Mapping[str, object], at: Source) -> None:
    """Refuses a call that leaves out a keyword-only parameter with no default."""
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
    """The ranks that show in the kernel's own text. An assert on one may come before the first index."""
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
    """A remedy that offers a signature with these ranks and types."""
    parts = []
    for name, rank in ranks.items():
        dimensions = "" if rank is None else f"[{', '.join(f'{name.upper()}{n}' for n in range(rank))}]"
        parts.append(f"{types.get(name, f32)}{dimensions}")
    return f'With no signature, all arguments are f32. Give one, starting from "{", ".join(parts)}".'

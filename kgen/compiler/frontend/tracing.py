"""The entry point of the front end, which traces a Python function for given types of arguments."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.cleanup import index_only_tensors
from kgen.compiler.frontend.evaluator import Evaluator
from kgen.compiler.frontend.loops import Unroll
from kgen.compiler.frontend.run_time_loops import LoopNeeds, Retry
from kgen.compiler.frontend.store_warnings import shared_atomics, shared_local_arrays
from kgen.compiler.frontend.values import describe
from kgen.errors import CompileError, Error, Source, internal_error
from kgen.interrupts import is_from_signal_handler
from kgen.ir.nodes import walk
from kgen.ir.tensor import Function, written_tensors
from kgen.ir.types import DType


@dataclass(frozen=True, slots=True)
class TensorArgument:
    """A tensor that a kernel is traced for."""

    name: str
    dtype: DType
    ndim: int


@dataclass(frozen=True, slots=True)
class ScalarArgument:
    """A scalar that a kernel is traced for. `dtype` is that of a NumPy scalar, or the one in a signature.

    If `is_none` is set, the kernel sees None at compile time, and the function keeps a parameter that nothing reads.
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
    """Says whether the trace still holds.

    It does not once a global, closure variable or function that it read is rebound.
    """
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
    result, notes = try_trace(python_function(fn), arguments, constants, extents, fast_math, {})
    for message, at in notes:
        warnings.warn_explicit(message, UserWarning, at.file if at else "<kernel>", at.line if at else 0)
    return result


def python_function(fn: object) -> FunctionType:
    """The Python function of a kernel, or the function itself."""
    function = getattr(fn, "__kgen_function__", fn)
    if not isinstance(function, FunctionType):
        what = f"a {type(fn).__name__}" if callable(fn) else describe(fn)
        raise CompileError(f"a kernel must be a Python function, not {what}", remedy="Define it with def or lambda.")
    return function


def try_trace(
    function: FunctionType,
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
    extents: Mapping[str, int],
    fast_math: bool,
    wanted: dict[str, int | DType],
) -> tuple[Trace, list[tuple[str, Source | None]]]:
    """Gives the trace and its warnings. It starts afresh each time that some loop turns out to need building otherwise.

    After a failure, `wanted` has the ranks and types of arguments that would have avoided it.
    """
    loop_needs = LoopNeeds()
    while True:
        builder = Builder(extents)
        builder.operands.wanted_arguments = wanted
        evaluator = Evaluator(builder, loop_needs)
        try:
            return _evaluate(evaluator, function, arguments, constants, fast_math), list(evaluator.warnings)
        except Unroll as request:
            # Something after the loop needs its result at compile time.
            loop_needs.unrolled.add(request.statement)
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
    """Makes one try at a trace."""
    builder, closure = evaluator.builder, evaluator.inliner.closure_of(function)
    at = builder.graph.at = closure.outer.file.at(closure.node)
    args = tuple(_declare(builder, argument) for argument in arguments)
    require_constants(function, constants, at)
    keywords = {name: evaluator.names.constant(value, f"the constant {name}") for name, value in constants.items()}
    returned = evaluator.inliner.inline(closure, args, keywords)
    name, doc = function.__name__.strip("<>"), inspect.cleandoc(function.__doc__ or "")
    result = builder.finish(name, returned, fast_math=fast_math, doc=doc, at=at)
    evaluator.warnings |= dict.fromkeys([*shared_local_arrays(result), *shared_atomics(result)])
    written, index_only = (
        frozenset(tensor.name for tensor in tensors.difference(result.made))
        for tensors in (written_tensors(walk(result.body)), index_only_tensors(result.body))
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


def require_constants(function: FunctionType, constants: Mapping[str, object], at: Source) -> None:
    """Refuses a call that leaves out a keyword-only parameter with no default."""
    code = function.__code__
    for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
        if name not in constants and name not in (function.__kwdefaults__ or {}):
            remedy = f"Give it as {name}=... in a call or in `constants`, or with --set {name}=... in a command."
            raise CompileError(f"{function.__name__} needs the constant {name}", at, remedy)

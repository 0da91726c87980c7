"""Exports an op, a module or any Python function of arrays, by recording its calls as a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from kgen.arrays import conversion, deferred
from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import Leaf
from kgen.arrays.kernels import Kernel
from kgen.arrays.storage import Storage
from kgen.codegen.manifest import Json
from kgen.compiler.graph.drop_calls import drop_dead_calls
from kgen.errors import CompileArgumentError, CompileError, Error
from kgen.export.entry_points import EntryPoint
from kgen.export.graphs import GraphCompiler
from kgen.export.repeats import cause_to_differ, check_repeats
from kgen.export.signatures import Signature
from kgen.export.weights import named_weights
from kgen.interrupts import is_from_signal_handler
from kgen.ir.graph import RunTimeScalar, View
from kgen.ir.index import variable
from kgen.ir.plan import MAX_ELEMENTS, Plan
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import Target
from kgen.ir.types import DType, i32, integer_range
from kgen.runtime.device import Device
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import layout_of
from kgen.runtime.symbolic import same_shape, surely_equal
from kgen.tracing.assumptions import Assumptions
from kgen.tracing.bytecode import PathUse
from kgen.tracing.places import is_same
from kgen.tracing.recorder import Recorder
from kgen.tracing.scalars import SymbolicExtent, SymbolicInteger, SymbolicNumber, expr_of, guard_range, symbolic_number

_MOST_CALLS = 20_000
"""The most kernel calls in a bundle. More are surely a loop that belongs in a kernel."""
_TYPICAL_INTEGER = 2
"""The value that an integer scalar is recorded with, if none is given. Code often treats 0 and 1 apart."""


class _ExportRecorder(Recorder):
    """Records a function with no device. Its weights may lie on any."""

    scope: Assumptions

    def __init__(self, name: str, scope: Assumptions) -> None:
        super().__init__(name, scope)
        self.device = Device(None)
        self.scalar_types: list[tuple[str, DType]] = []
        """The types that each integer scalar of the signature travels as, where it is no i32."""

    def refuse_read_back(self) -> NoReturn:
        remedy = "Python cannot depend on what an array holds. Move that step into a kernel."
        self.scope.refuse(CompileError("an exported function cannot read an array back", remedy=remedy))

    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        if undo:
            remedy = "Give it a seed, or pass the random numbers in as an argument."
            self.scope.refuse(CompileError("a bundle has no default stream, and would repeat one draw", remedy=remedy))
        return produce()

    def note_access(self, holder: Any, key: str | int, is_store: bool = False) -> None:
        if isinstance(holder, Leaf) and not holder.is_whole:
            # An untracked array gets its leaf as its grad is first set, so a new leaf may belong to an old array.
            self.state.watch("an array's grad", holder, key, PathUse.READ)
        super().note_access(holder, key, is_store)

    def device_of(self, names: Sequence[str], args: Sequence[Any]) -> Device:
        if len(self.calls) >= _MOST_CALLS:
            raise CompileError(f"{self.name} calls more than {_MOST_CALLS} kernels", remedy="Loop inside a kernel.")
        return self.device

    def runner_for(self, kernel: Kernel, traced: Traced, constants: dict[str, Any], args: Sequence[Any]) -> None:
        if not kernel._is_recordable:
            raise CompileError(f"{traced.function.name} is a loaded program, which cannot be part of another")

    def check_now(self, traced: Traced, args: Sequence[Any], values: dict[str, Any], varying: set[str]) -> None:
        for check in traced.checks:
            if check.names.isdisjoint(varying):
                check.enforce(values)
        for name, low, high, dtype in traced.integer_limits:
            number = args[traced.names.index(name)]
            if isinstance(number, SymbolicInteger) and dtype.kind != "f":
                guard_range(number, low, high)
            elif isinstance(number, SymbolicNumber) and not isinstance(number, SymbolicInteger):
                self.scalar_types.append((str(number), dtype))


class FunctionEntryPoint(EntryPoint):
    """A Python function as the entry point of a bundle. It runs on arrays with no content."""

    def __init__(
        self, function: Callable[..., Any], text: str | None, constants: Mapping[str, Any], typical: Mapping[str, int]
    ) -> None:
        if not callable(function):
            raise CompileArgumentError(f"kg.compile takes a kernel or a function, not a {type(function).__name__}")
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self.doc = inspect.getdoc(function) or ""
        parameters = None if text is None else parse_signature(text)
        asked = set(typical)
        if own_parameters := getattr(function, "__kgen_parameters__", None):  # An imported model knows them.
            named, usual = own_parameters(parameters)
            names, parameters, typical = list(named), list(named.values()), {**usual, **typical}
        elif parameters is None:
            remedy = 'Give one, such as "f32[M, K], f32[K, N]". If it is a kernel, put @kg.kernel above it.'
            raise CompileError(f"{self.name} is no kernel, so it needs a signature", remedy=remedy)
        else:
            function = _listing(function) if getattr(function, "takes_list", False) else function
            names = self._names(function, len(parameters), constants)
        self.signature = Signature(names, parameters, typical)
        self._recorder = recorder = _ExportRecorder(self.name, _assumptions(self.signature, typical, asked))
        args = self._stand_ins(recorder)
        named_args = zip(self.signature.parameters, args, strict=True)
        self._arguments = {recorder.view_of(arg).buffer: name for name, arg in named_args if isinstance(arg, Array)}
        self._results, cause = self._record(function, args, constants)
        if cause:
            self._check_repeats(functools.partial(function, **constants), cause)
        self._graph = recorder.graph()
        drop_dead_calls(self._graph)
        self.weights = named_weights(function, recorder, self._graph, self.signature.parameters)
        updated = {buffer for call in self._graph.calls for buffer in call.updates}
        self.written = frozenset(name for buffer, name in self._arguments.items() if buffer in updated)
        self.scalar_types = recorder.scalar_types
        self._fit_typical_extents()

    def _fit_typical_extents(self) -> None:
        """Lowers the guessed extents to those of the recording, and then until no tensor of the graph is huge."""
        for dim in self.signature.symbols:
            self.signature.typical[dim] = min(self.signature.typical[dim], self._recorder.scope.values[f"@{dim}"])
        symbols = {f"@{dim}": variable(symbol) for dim, symbol in self.signature.symbols.items()}
        symbols |= {
            name: variable(name, value, value) for name, value in self._graph.typical.items() if name not in symbols
        }
        sizes = (tensor.size for call in self._graph.calls for tensor in call.function.made)
        self.signature.fit(dict.fromkeys(size.substitute(symbols) for size in sizes))

    def _names(self, function: Callable[..., Any], count: int, constants: Mapping[str, Any]) -> list[str]:
        """The names of the function's first `count` parameters. A module's are those of its `forward`."""
        signature = inspect.signature(getattr(function, "forward", function))
        try:
            bound = signature.bind(*range(count), **constants)
        except TypeError as error:
            message = f"the signature lists {count} arguments, which do not fit {self.name}: {error}"
            raise CompileError(message, remedy=f"Its parameters are: {', '.join(signature.parameters)}.") from None
        names: list[str] = []
        for name, value in bound.arguments.items():
            is_rest = signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}[{n}]" for n in range(len(value))] if is_rest else [name]
        return names[:count]

    def _stand_ins(self, recorder: _ExportRecorder) -> list[Any]:
        return [self._argument(recorder, name, parameter) for name, parameter in self.signature.parameters.items()]

    def _argument(self, recorder: _ExportRecorder, name: str, parameter: Parameter) -> Any:
        """Makes the stand-in that the function is given for one parameter."""
        scope, dtype = recorder.scope, parameter.dtype
        if parameter.is_none:
            return None
        if parameter.dims is None:
            symbol = scalar_symbol(self.signature, name)
            if dtype.kind in "fb":
                return symbolic_number(scope, RunTimeScalar(symbol))
            source = variable(symbol, *integer_range(dtype))
            return SymbolicInteger(scope, source) if dtype == i32 else symbolic_number(scope, source)
        extents = (variable(f"@{dim}", 0, MAX_ELEMENTS) if isinstance(dim, str) else dim for dim in parameter.dims)
        shape: Any = tuple(extent if isinstance(extent, int) else SymbolicExtent(scope, extent) for extent in extents)
        array = recorder.allocate(layout_of(recorder.device, dtype, shape))
        recorder.view_of(array).buffer.role = "argument"
        return array

    def _record(
        self, function: Callable[..., Any], args: list[Any], constants: Mapping[str, Any]
    ) -> tuple[list[View], str | None]:
        """Runs the function, and then puts back all the Python state that it changed.

        It gives the results, and any cause that the function has to act otherwise in its next call.
        """
        recorder = self._recorder
        deferred.launch_all()
        for name, value in (self.name, function), *constants.items():
            recorder.watcher.search.reach(name, value)
        try:
            with recorder.device:
                results: list[Array] = recorder.run(
                    lambda: self._whole_results(function(*args, **constants), args), (), {}
                )
            self._refuse_changes()
            return [recorder.view_of(array) for array in results], cause_to_differ(recorder.state)
        except Exception as error:
            if isinstance(error, Error) or is_from_signal_handler(error):
                raise
            message = f"{self.name} fails on arrays with no content: {type(error).__name__}: {error}"
            raise CompileError(message, remedy="Numbers in place of the signature's names may help.") from error
        finally:
            recorder.scope.is_open = False
            recorder.state.undo()

    def _check_repeats(self, function: Callable[..., Any], cause: str) -> None:
        recorder = _ExportRecorder(self.name, Assumptions(dict(self._recorder.scope.values), ()))
        with recorder.device:
            check_repeats(recorder, function, functools.partial(self._stand_ins, recorder), cause)

    def _refuse_changes(self) -> None:
        """Refuses the changes to Python state that are sure to make the function's next call differ from this one."""
        recorder = self._recorder
        for place in recorder.state.places.values():
            now = place.now()
            if PathUse.READ not in place.use or is_same(now, place.before) or isinstance(place.holder, Leaf | Storage):
                continue
            if isinstance(place.before, Array) and place.before._storage in recorder.existing:
                remedy = f"Update it in place, as in {place.name}[...] = value."
                raise CompileError(f"{self.name} replaces {place.name}, an array that it reads", remedy=remedy)
            if isinstance(place.before, int | float) and PathUse.TALLY in place.use:
                remedy = "Pass it as an argument, or keep it in an array that is updated in place."
                raise CompileError(f"{self.name} counts in {place.name}, which a bundle cannot do", remedy=remedy)
        if recorder.watcher.asks_for_types and self.signature.symbols:
            remedy = "Use isinstance(n, int), which is true of a named extent too."
            raise CompileError(f"{recorder.watcher.asks_for_types} asks whether type(...) is int", remedy=remedy)

    def _whole_results(self, returned: Any, args: list[Any]) -> list[Array]:
        """Gives the function's results as a list. Each must be the whole of a buffer, so any other view is copied."""
        recorder = self._recorder
        results = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
        shapes = {arg._stored(): arg.shape for arg in args if isinstance(arg, Array)}
        for place, array in enumerate(results):
            if not isinstance(array, Array):
                remedy = "Return arrays that are made from its arguments: one, or a flat tuple."
                raise CompileError(f"{self.name} returns a {type(array).__name__} that no kernel made", remedy=remedy)
            layout, buffer = array._layout, recorder.view_of(array).buffer
            is_whole = layout.is_dense and surely_equal(layout.offset, 0) and expr_of(array.nbytes) == buffer.bytes
            is_own = recorder.is_made(array._stored()) and same_shape(
                shapes.setdefault(array._stored(), array.shape), array.shape
            )
            results[place] = array if is_whole and is_own else array.detach().copy()
            buffer = recorder.view_of(results[place]).buffer
            buffer.role = "argument" if buffer in self._arguments else "result"
        return results

    def compile(self, target: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        recorder = self._recorder
        names = self._arguments | {buffer: weight.name for buffer, weight in self.weights.items()}
        compiler = GraphCompiler(self.name, self.signature, recorder.scope, target, multiple)
        return compiler.describe(self._graph, names, self._results)


def scalar_symbol(signature: Signature, name: str) -> str:
    """Gives the graph's name for a scalar parameter. It gets a prime if a named extent has the same name."""
    return f"@{name}'" if name in signature.symbols else f"@{name}"


def _listing(op: Callable[..., Any]) -> Callable[..., Any]:
    """Turns an op of a list of arrays into one that takes them in turn, since a signature has no lists."""
    return lambda *arrays, **constants: op(arrays, **constants)


def _assumptions(signature: Signature, typical: Mapping[str, int], asked: set[str]) -> Assumptions:
    """Makes the scope of a recording, with a value for each named extent and scalar.

    Extents with different names get different values, unless `typical` makes them equal. Those that the caller has not
    `asked` for may be lowered later, to fit a table of positions.
    """
    values: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        if parameter.dims is None and not parameter.is_none:
            number = typical.get(name, _TYPICAL_INTEGER) if parameter.dtype.kind in "iu" else 1
            elements = conversion.to_elements(np.array([number], np.int64), parameter.dtype, name)
            typed = conversion.from_elements(elements, parameter.dtype)[0]
            values[scalar_symbol(signature, name)] = number if parameter.dtype == i32 else typed
    for place, dim in enumerate(signature.symbols):
        values[f"@{dim}"] = max(typical.get(dim, signature.typical[dim] + place), 2)
    return Assumptions(values, [f"@{dim}" for dim in signature.symbols if dim not in asked])

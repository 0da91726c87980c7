"""Records the kernel calls of a Python function as a graph. Nothing runs: the arrays that it makes have no content."""

from __future__ import annotations

import dataclasses
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kgen.arrays import conversion, deferred
from kgen.arrays.arguments import check_written, host_elements, separated
from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import Leaf
from kgen.arrays.autograd.calls import record_call
from kgen.arrays.autograd.history import edge_of, next_number, tracking
from kgen.arrays.conversion import Host
from kgen.arrays.copies import assign
from kgen.arrays.kernels import Kernel
from kgen.arrays.storage import Storage
from kgen.arrays.tracer import Tracer, tracer
from kgen.compiler.graph.bind import bound_function, copying
from kgen.errors import DeviceError
from kgen.ir.graph import Buffer, Call, Graph, Operand, Role, RunTimeScalar, View
from kgen.ir.index import Expr, maximum
from kgen.ir.tensor import Function, Tensor
from kgen.ir.types import DType
from kgen.runtime.device import Device
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, check_fits, layout_of
from kgen.runtime.scopes import call_with
from kgen.runtime.symbolic import is_concrete, peek, plain, typical
from kgen.source import current_site, is_library_file
from kgen.tracing import libraries
from kgen.tracing.bytecode import PathUse
from kgen.tracing.reachable import ReachableState
from kgen.tracing.scalars import NumberScope, SymbolicNumber, expr_of
from kgen.tracing.watcher import Watcher

_NUMBERS = (int, float, np.generic)
_PLACE_NAMES = {"origin": "an array's requires_grad", "_grad": "an array's grad"}
"""What a warning calls the attributes that kgen reports."""


class PlannedStorage(Storage):
    """The storage of an array that is made during a recording. It gets its memory when the graph first runs."""

    def __init__(self) -> None:
        pass  # It has no `allocation` yet, so to ask for that reaches `__getattr__`.

    def __getattr__(self, name: str) -> NoReturn:
        if name != "allocation":
            raise AttributeError(name)
        message = "this array has no content: the captured or exported function that made it has not run to its end"
        raise DeviceError(message, remedy="Return it from the function, and use it after the call.")


class Upload(NamedTuple):
    """Elements that the function sent from the host."""

    elements: Host
    layout: Layout


class Recorder(Tracer):
    """The tracer that turns kernel calls into a graph. `kg.capture` and `kg.compile` each have a subclass.

    It holds the arrays that the function makes only weakly, so those that are alive at the end are the ones that
    escape.
    """

    def __init__(self, name: str, scope: NumberScope) -> None:
        self.name, self.scope = name, scope
        self.state = ReachableState()
        self.watcher = Watcher(self.state)
        self.is_open, self.sources = True, []
        self.calls: list[Call] = []
        self.traces: dict[Traced, None] = {}
        """The traces of the kernels that were called, as an ordered set."""
        self.existing: dict[Storage, Buffer] = {}
        """The storages that were there before."""
        self.reach: dict[Storage, int] = {}
        """For each of those, the bytes that the views with no symbols have shown it to have."""
        self.devices: dict[Storage, Device] = {}
        self.made: dict[Buffer, weakref.ref[PlannedStorage]] = {}
        """The buffers that the function made, each with its storage while an array holds that."""
        self.uploads: dict[Buffer, Upload] = {}
        self.first_step = next_number()
        """Steps of a history with greater numbers were made during the recording."""
        self._buffers: dict[int, Buffer] = {}
        self._functions: dict[Hashable, Function] = {}
        """Each trace with its extents bound, so that equal calls share a function."""

    def run(self, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Calls the function, and records the deferred work that it leaves too."""
        try:
            result = call_with(tracer, self, self.watcher.run, function, *args, **keywords)
            self._raise_caught_refusal()
            return result
        finally:
            self.scope.refusals.clear()  # Their tracebacks hold the function's arrays.
            if not isinstance(sys.exception(), KeyboardInterrupt):
                call_with(tracer, self, deferred.launch_all)
            self.is_open = False

    def restart(self, watcher: Watcher) -> None:
        """Begins the recording of another call, with no calls so far. The buffers of the earlier ones stay known."""
        self.state, self.watcher = watcher.state, watcher
        self.calls, self.is_open = [], True

    def _raise_caught_refusal(self) -> None:
        """Raises a refusal that the user's code caught, since that code then went a way that a plain call would not."""
        for error in self.scope.refusals:
            catcher = error.__traceback__ and error.__traceback__.tb_frame
            if catcher and not libraries.is_standard(catcher) and not is_library_file(catcher.f_code.co_filename):
                raise error

    def device_of(self, names: Sequence[str], args: Sequence[Any]) -> Device:
        """Gives the device of a call's results."""
        raise NotImplementedError

    def runner_for(self, kernel: Kernel, traced: Traced, constants: dict[str, Any], args: Sequence[Any]) -> object:
        """Gives a function that is to run this call in the place of the graph's own plan, or None."""
        return None

    def check_now(self, traced: Traced, args: Sequence[Any], values: dict[str, Any], varying: set[str]) -> None:
        """Raises if an assert of a call fails for these typical values. `varying` names those that may change."""
        raise NotImplementedError

    def buffer_of(self, storage: Storage, dtype: DType, role: Role = "weight") -> Buffer:
        """Gives the buffer of a storage. One that was there before the recording gets `role` when it is first seen."""
        if self.is_made(storage):
            return self._buffers[id(storage)]
        if storage not in self.existing:
            self.existing[storage] = Buffer(dtype, (), role)
            self.note_access(storage, "origin")
        return self.existing[storage]

    def is_made(self, storage: Storage) -> bool:
        """Whether a storage was made during this recording."""
        return id(storage) in self._buffers and self.made[self._buffers[id(storage)]]() is storage

    def view_of(self, array: Array) -> View:
        """Gives an array as a view of one of the graph's buffers."""
        layout, storage = array._layout, array._stored()
        buffer = self.buffer_of(storage, layout.dtype)
        if storage in self.existing:
            self.devices.setdefault(storage, layout.device)
        if storage in self.existing and is_concrete([*layout.shape, *layout.strides, layout.offset]):
            self.reach[storage] = max(self.reach.get(storage, 0), layout.reach[1] * layout.dtype.itemsize)
        shape, strides = (tuple(map(expr_of, numbers)) for numbers in (layout.shape, layout.strides))
        return View(buffer, layout.dtype, shape, strides, expr_of(layout.offset))

    def allocate(self, layout: Layout) -> Array:
        storage, buffer = PlannedStorage(), Buffer(layout.dtype, tuple(map(expr_of, layout.shape)))
        self._buffers[id(storage)], self.made[buffer] = buffer, weakref.ref(storage)
        return Array(storage, layout)

    def upload(self, elements: Host, layout: Layout) -> Array:
        array = self.allocate(layout)
        self.uploads[self.view_of(array).buffer] = Upload(elements.copy(order="C"), layout)
        return array

    def note_access(self, holder: Any, key: str | int, is_store: bool = False) -> None:
        if isinstance(holder, PlannedStorage) and self.is_made(holder):
            return
        if not isinstance(holder, Leaf) or holder.number < self.first_step:
            name = _PLACE_NAMES.get(key, key) if isinstance(key, str) else "an optimiser's param_groups"
            self.state.watch(name, holder, key, PathUse.STORE if is_store else PathUse.READ)

    def source(self, kernel: str) -> str:
        site = current_site()
        return f"{site.op or kernel.lstrip('_')} ({os.path.basename(site.place)})"

    def call(self, kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        self._unwatched(kernel._parameters.check, args, constants)
        names = kernel._parameters.names(len(args))
        # The watcher must see an argument's own `__array__`.
        given: list[Any] = [
            x if isinstance(x, (Array, *_NUMBERS)) or x is None else conversion.as_host(x, name)
            for name, x in zip(names, args, strict=True)
        ]
        return self._unwatched(self._call, kernel, names, args, given, constants)

    def _unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls one of kgen's own functions. The watcher need not see it at work, and would slow it down."""
        hook = sys.getprofile()
        if hook != self.watcher.hook:
            return function(*args)
        try:
            sys.setprofile(None)
            return function(*args)
        finally:
            sys.setprofile(hook)

    def _call(
        self, kernel: Kernel, names: list[str], originals: Sequence[Any], given: list[Any], constants: dict[str, Any]
    ) -> Any:
        """Does what a plain call of a kernel does, but adds it to the graph in the place of launching it.

        `given` has the arguments, with NumPy arrays for whatever else holds numbers.
        """
        constants = {name: plain(value) for name, value in constants.items()}
        for arg in originals:
            if type(arg) is Array:
                arg._stored()
        device = self.device_of(names, originals)
        traced = self._trace(kernel, names, given, device, constants)
        if tracking.get() and any(type(arg) is Array and edge_of(arg) for arg in given):
            return record_call(kernel, traced, originals, constants)
        check_written(traced, originals, given)
        for n in traced.tensors:
            if not isinstance(given[n], Array):
                if n in traced.written:
                    self.refuse_read_back()
                elements = host_elements(traced, n, given[n])
                given[n] = self.upload(elements, layout_of(device, _parameter(traced, n).dtype, elements.shape))
        sources, self.sources = self.sources, []
        args, copied = separated(traced, given)
        for n in traced.written:
            self.buffer_of(args[n]._stored(), args[n].dtype)
            deferred.before_write(args[n]._stored(), args[n]._layout)
        if not sources or sources[-1]:
            sources.append(self.source(traced.function.name))
        runner = self.runner_for(kernel, traced, constants, args)
        made = self._add(traced, args, device, tuple(dict.fromkeys(filter(None, sources))), runner)
        for n in copied:
            assign(given[n], args[n])
        arrays = dict(zip(traced.function.params, given, strict=True)) | made
        results = [arrays[tensor] for tensor in traced.function.returns]
        return results[0] if traced.trace.single else tuple(results) or None

    def _trace(
        self, kernel: Kernel, names: list[str], args: Sequence[Any], device: Device, constants: dict[str, Any]
    ) -> Traced:
        """Traces a kernel for the typical extents, and fixes those that it uses at compile time."""
        tensors = {name: arg for name, arg in zip(names, args, strict=True) if isinstance(arg, Array | np.ndarray)}
        layouts = {}
        for name, arg in tensors.items():
            dtype = arg.dtype if isinstance(arg, Array) else conversion.argument_type(arg.dtype, name)
            layouts[name] = layout_of(device, dtype, typical(arg.shape))
        traced = kernel._trace(names, args, layouts, constants)
        extents = extents_of({name: arg._layout for name, arg in tensors.items() if isinstance(arg, Array)})
        plain(tuple(extents[symbol] for symbol in traced.trace.pinned if symbol in extents))
        self.traces[traced] = None
        return traced

    def _add(
        self, traced: Traced, args: Sequence[Any], device: Device, sources: tuple[str, ...], runner: object
    ) -> dict[Any, Array]:
        """Appends a call, and gives the arrays of the tensors that it makes and returns."""
        function = traced.function
        operands = {name: self._operand(traced, name, arg) for name, arg in zip(traced.names, args, strict=True)}
        numbers = extents_of({traced.names[n]: args[n]._layout for n in traced.tensors})
        symbols = {name: expr_of(extent) for name, extent in numbers.items()}
        symbols |= {name: value for name in traced.size_scalars if isinstance(value := operands[name], Expr)}
        varying = {name for name, value in (operands | symbols).items() if _varies(value)}
        values = {name: peek(extent) for name, extent in numbers.items()} | traced.scalar_values(args)
        self.check_now(traced, args, values, varying)
        made = {}
        for tensor in (tensor for tensor in dict.fromkeys(function.returns) if tensor in function.made):
            shape = tuple(self.scope.extent(maximum(extent.substitute(symbols), 0)) for extent in tensor.shape)
            check_fits(device, tensor.dtype, shape, f"the result of {function.name}")
            made[tensor] = self.allocate(layout_of(device, tensor.dtype, shape))
        results = tuple(self.view_of(array).buffer for array in made.values())
        call = Call(
            dataclasses.replace(function, returns=tuple(made)), tuple(operands.values()), results, sources, runner
        )
        if runner is None:
            repeats = tuple(call.args.index(arg) for arg in call.args if isinstance(arg, View | RunTimeScalar))
            key = traced, tuple(symbols.values()), frozenset(varying), repeats
            if key not in self._functions:
                settled = {check.node for check in traced.checks if check.names.isdisjoint(varying)}
                self._functions[key] = bound_function(call, symbols, settled)
            bound = self._functions[key]
            call = Call(bound, tuple(operands[param.name] for param in bound.params), results, sources)
        self.calls.append(call)
        return made

    def _operand(self, traced: Traced, name: str, arg: Any) -> Operand:
        """Gives an argument in the graph's terms."""
        if isinstance(arg, Array):
            return self.view_of(arg)
        if isinstance(arg, SymbolicNumber) and arg.scope is self.scope:
            is_size = name in traced.size_scalars and not isinstance(arg.source, Expr)
            return self._operand(traced, name, self.scope.apply(int, arg)) if is_size else arg.source
        number = plain(arg)
        if number is None or isinstance(number, bool | np.bool_):
            return bool(number)
        return Expr(int(number)) if isinstance(number, int | np.integer) else float(number)

    def graph(self) -> Graph:
        """Gives the graph of the calls so far.

        The caller must first give the role "result" to each made buffer that outlives a run.
        """
        updated = {buffer for call in self.calls for buffer in call.updates}
        for storage, buffer in self.existing.items():
            if buffer.role == "weight" and (buffer in updated or storage.is_foreign):
                buffer.role = "state"
        copies = []
        for buffer in list(self.uploads):
            if buffer.role == "scratch" and buffer not in updated:
                buffer.role = "weight"
            elif buffer.role != "weight":
                # Each run needs its own copy of what it overwrites or hands out.
                original = Buffer(buffer.dtype, buffer.shape, "weight")
                self.uploads[original] = self.uploads.pop(buffer)
                copies.append(copying(original.whole, buffer, range(len(buffer.shape))))
        typical_values = {
            name: int(value) for name, value in self.scope.values.items() if isinstance(value, int | np.integer)
        }
        return Graph(copies + self.calls, typical_values)


def _varies(operand: Operand) -> bool:
    return isinstance(operand, RunTimeScalar) or (isinstance(operand, Expr) and operand.literal is None)


def _parameter(traced: Traced, position: int) -> Tensor:
    tensor = traced.function.params[position]
    assert isinstance(tensor, Tensor)
    return tensor

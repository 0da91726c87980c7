"""`kg.Kernel`: finds the compiled call for its arguments, and moves NumPy data to and from the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.arguments import (
    argument_layouts,
    check_written,
    common_device,
    host_elements,
    scalar_argument,
    separated,
    with_host_arrays,
)
from kgen.arrays.array import Array, download, upload
from kgen.arrays.autograd.history import edge_of, tracking
from kgen.arrays.conversion import Host
from kgen.arrays.deferred import before_write
from kgen.arrays.storage import Storage
from kgen.arrays.tracer import tracer
from kgen.errors import CompileArgumentError, DeviceError
from kgen.ir.tensor import NO_HINTS, Hints
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.launch.cache import CacheInfo, KernelCache
from kgen.runtime.launch.calls import CompiledCall, CpuCall
from kgen.runtime.launch.facts import Shapes, extents_of
from kgen.runtime.launch.runner import Executable, Outgrown
from kgen.runtime.launch.traces import Parameters, Traced
from kgen.runtime.layout import Layout

if TYPE_CHECKING:
    from kgen.compiler.frontend import ScalarArgument, TensorArgument
    from kgen.ir.plan import Plan

_PLAIN_CONSTANTS = frozenset({int, bool, str, type(None)})
"""The types of constant that are their own keys. Floats are not, since 0.0 equals -0.0."""

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Kernel:
    """A function that `@kg.kernel` has made callable on arrays.

    Call it with arrays and run-time scalars by position, and with compile-time constants by keyword. NumPy arrays alone
    give NumPy arrays. If any argument is a `kg.Array`, the results stay on its device.
    """

    _is_recordable = True
    """Whether a captured or exported graph can hold its calls. That of a loaded program has no IR, so it cannot."""
    _fuses_ops = False
    """Whether it may stand for several ops, so that its gradient must be the one that they would give apart."""

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: Shapes = "auto",
        signature: str | None = None,
        fast_math: bool = False,
        tuning_seconds: float = 0.0,
        hints: Hints = NO_HINTS,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__kgen_function__ = function
        self._shapes, self._signature, self._fast_math = shapes, signature, fast_math
        self._hints = hints
        self._parameters = Parameters(function)
        self._arity = len(self._parameters.positional)
        self._cache, self._tuning_seconds = KernelCache(function, shapes, fast_math, hints), tuning_seconds
        if tuning_seconds:
            self._cache.tuner = functools.partial(_tuned, tuning_seconds)
        self._last_call: CompiledCall | None = None
        self._rule: Callable[..., Any] | None = None
        """The gradient rule that `backward` was given, if any."""

    def backward(self, rule: _Rule) -> _Rule:
        """Decorates the kernel's own gradient rule, which is a kernel or a function of arrays.

        It is called as `rule(*gradients, *results, *arguments, **constants)`, with a gradient for each result of
        floats. It returns one for each argument, in order: None where there is none, which may be left off the end.
        """
        if not callable(rule):
            raise CompileArgumentError(f"a backward rule is a function or a kernel, not a {type(rule).__name__}")
        self._rule = rule
        return rule

    def cache_info(self) -> CacheInfo:
        """Gives the counts of its cache of plans: `hits`, `misses` (compilations), `maxsize` and `currsize`."""
        return self._cache.info()

    def cache_clear(self) -> None:
        """Drops every compiled plan."""
        self._cache.clear()

    def __repr__(self) -> str:
        return f"<kgen kernel {self.__kgen_function__.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        from kgen.arrays.interop.pickling import reduce_kernel

        return reduce_kernel(self)

    def __call__(self, /, *args: Any, **constants: Any) -> Any:
        if len(args) < self._arity or (constants and not self._parameters.named.isdisjoint(constants)):
            args, constants = self._parameters.bind(args, constants)
        if active := tracer.get():
            return active.call(self, args, constants)
        # The warm path: the layouts and types of the arguments are the key of a compiled call.
        parts: list[object] = []
        is_tracked = False
        for arg in args:
            if type(arg) is Array:
                parts.append(arg._layout)
                if (arg._storage or arg._stored()).origin:
                    is_tracked = True
            else:
                parts.append(type(arg))
        if constants:
            parts.append(_constants_key(constants))
        cache = self._cache
        call = cache.calls.get(tuple(parts))
        if call is not None and not call.is_current():
            call = None
        if is_tracked and tracking.get() and any(type(arg) is Array and edge_of(arg) for arg in args):
            return _record_call()(self, call.traced if call else self._traced_for(args, constants), args, constants)
        if call is None:
            return self._call_anew(args, constants)
        for written, other in call.pairs:
            if args[written]._storage is args[other]._storage:
                return self._call_anew(args, constants)
        for written in call.traced.written:
            before_write(args[written]._stored(), args[written]._layout)
        try:
            results = run_call(call, args)
        except Outgrown:
            return self._call_anew(args, constants)
        cache.hits += 1
        self._last_call = call
        return results[0] if call.single else tuple(results) or None

    def _traced_for(self, args: Sequence[Any], constants: dict[str, Any]) -> Traced:
        """Gives the trace that a call would run."""
        self._parameters.check(args, constants)
        names = self._parameters.names(len(args))
        given = with_host_arrays(names, args)
        device = common_device(names, given) or discovery.current_device()
        return self._trace(names, given, argument_layouts(names, given, device), constants)

    def _call_anew(self, args: Sequence[Any], constants: dict[str, Any], device: Device | None = None) -> Any:
        """Makes a call that the warm path cannot: a first one, or one with NumPy arrays or overlapping arguments.

        With a `device`, the results stay on that.
        """
        self._parameters.check(args, constants)
        names = self._parameters.names(len(args))
        given = with_host_arrays(names, args)
        device = common_device(names, given) or device
        if device is not None:
            return self._call_on(device, args, given, constants, stay=True)
        device = discovery.current_device()
        try:
            return self._call_on(device, args, given, constants, stay=False)
        except DeviceError as error:
            if not device._fallback:
                raise
            import logging

            name = self.__kgen_function__.__name__
            logging.getLogger("kgen").warning(
                "%s failed on %s, and runs on the CPU: %s", name, device.name, error.message
            )
        return self._call_on(discovery.device("cpu"), args, given, constants, stay=False)

    def _call_on(
        self, device: Device, originals: Sequence[Any], given: list[Any], constants: dict[str, Any], stay: bool
    ) -> Any:
        """Makes a call on `device`. Unless they are to `stay`, the results are read back.

        `originals` are the arguments as they were passed. In `given`, each is an Array, a NumPy array or a number.
        """
        names = self._parameters.names(len(given))
        layouts = argument_layouts(names, given, device)
        traced = self._trace(names, given, layouts, constants)
        check_written(traced, originals, given)
        hosts = {n: arg for n, arg in enumerate(given) if isinstance(arg, np.ndarray)}
        elements = {n: host_elements(traced, n, host) for n, host in hosts.items()}
        args, copied = separated(traced, given)
        layouts.update((names[n], arg._layout) for n, arg in enumerate(args) if isinstance(arg, Array))
        call = self._last_call = self._find(traced, device, layouts, args, constants)
        for n in traced.written:
            if isinstance(args[n], Array):
                before_write(args[n]._stored(), args[n]._layout)
        if isinstance(call, CpuCall) and not stay:
            results = _interpret(call, args, hosts, elements)
        else:
            results = _launch(call, layouts, args, hosts, elements, stay)
        if copied:
            from kgen.arrays.copies import assign

            for n in copied:
                assign(given[n], args[n])
        for place, tensor in enumerate(traced.function.returns):
            if tensor in traced.function.params:
                n = names.index(tensor.name)
                if not stay or n in copied:
                    results[place] = given[n]
        return results[0] if call.single else tuple(results) or None

    def _trace(
        self, names: Sequence[str], args: Sequence[Any], layouts: dict[str, Layout], constants: dict[str, Any]
    ) -> Traced:
        """Finds or makes the trace for the types, ranks and constants of a call."""
        from kgen.compiler.frontend import TensorArgument

        arguments: list[TensorArgument | ScalarArgument] = []
        key: list[object] = [_constants_key(constants)]
        for name, arg in zip(names, args, strict=True):
            if layout := layouts.get(name):
                arguments.append(TensorArgument(name, layout.dtype, len(layout.shape)))
                key.append((layout.dtype.name, len(layout.shape)))
            else:
                arguments.append(scalar := scalar_argument(name, arg.__class__))
                key.append(scalar.dtype.name if scalar.dtype else (scalar.kind, scalar.is_none))
        return self._cache.trace(tuple(key), arguments, constants, extents_of(layouts))

    def _find(
        self, traced: Traced, device: Device, layouts: dict[str, Layout], args: Sequence[Any], constants: dict[str, Any]
    ) -> CompiledCall:
        """Finds or makes the compiled call for these layouts."""
        parts: list[object] = [layouts.get(name) or type(arg) for name, arg in zip(traced.names, args, strict=True)]
        if constants:
            parts.append(_constants_key(constants))
        key = tuple(parts if layouts else [*parts, device])
        call = self._cache.calls.get(key)
        if call and call.traced is traced and call.device is device and call.admits(args):
            self._cache.hits += 1
            return call
        return self._cache.call(key, traced, device, layouts, args)


def run_call(call: CompiledCall, args: Sequence[Any]) -> list[Array]:
    """Runs a compiled call on Arrays and numbers."""
    given = list(args)
    for n in call.traced.tensors:
        given[n] = (args[n]._storage or args[n]._stored()).allocation
    results = call.run(given)
    arrays: list[Array] = []
    for result in results:
        arrays.append(args[result] if isinstance(result, int) else Array(Storage(result[0]), result[1]))
    if call.repeats_results:
        arrays = [arrays[results.index(result)] for result in results]
    return arrays


def _tuned(seconds: float, *call: Any) -> Executable | None:
    """Searches for the best schedules of a call, for so many seconds."""
    from kgen.arrays.tuning.search import ScheduleSearch

    return ScheduleSearch(*call).run_and_remember(seconds)


def last_plan(kernel: Kernel) -> Plan | None:
    """Gives the plan that a kernel's latest call ran, or None if that was on the CPU."""
    return kernel._last_call.plan if kernel._last_call else None


def _constants_key(constants: dict[str, Any]) -> Hashable:
    """Gives a key that is equal only for constants which a kernel cannot tell apart."""
    key: list[object] = []
    for name, value in constants.items():
        kind = type(value)
        key.append((name, kind, value) if kind in _PLAIN_CONSTANTS else (name, _constant_key()(value)))
    return tuple(key)


@functools.cache
def _constant_key() -> Callable[[Any], Hashable]:
    """The front end's function for such keys. It is imported late, so that `import kgen` stays quick."""
    from kgen.compiler.frontend import constant_key

    return constant_key


@functools.cache
def _record_call() -> Callable[..., Any]:
    """The function that records a call for gradients. It is imported late, since it needs this module."""
    from kgen.arrays.autograd.calls import record_call

    return record_call


def _interpret(call: CpuCall, args: Sequence[Any], hosts: dict[int, Host], elements: dict[int, Host]) -> list[Any]:
    """Runs a call with no Arrays on the oracle.

    The oracle updates a written argument where it lies. One that had to be converted is written back afterwards.
    """
    converted = [n for n in call.traced.written if not np.may_share_memory(hosts[n], elements[n])]
    working = elements | {n: elements[n].copy() for n in converted}
    results = call.interpret([working.get(n, arg) for n, arg in enumerate(args)])
    for n in converted:
        conversion.write_back(hosts[n], elements[n], working[n])
    returns = call.traced.function.returns
    return [conversion.from_elements(result, tensor.dtype) for result, tensor in zip(results, returns, strict=True)]


def _launch(
    call: CompiledCall,
    layouts: dict[str, Layout],
    args: Sequence[Any],
    hosts: dict[int, Host],
    elements: dict[int, Host],
    stay: bool,
) -> list[Any]:
    """Uploads the NumPy arguments of a call, runs it, and reads back those that it wrote."""
    traced, context = call.traced, call.device._context
    resident = list(args)
    for n, data in elements.items():
        resident[n] = upload(data, layouts[traced.names[n]], traced.names[n])
    # Holding the lock until the results are back keeps this call's fault from surfacing in another thread.
    with context.lock if context else contextlib.nullcontext():
        results: list[Any] = run_call(call, resident)
        updated = {n: download(resident[n]) for n in traced.written if n in hosts}
        if not stay:
            results = [result.numpy() for result in results]
            if context:
                context.raise_fault()
    for n, after in updated.items():
        conversion.write_back(hosts[n], elements[n], after)
    return results

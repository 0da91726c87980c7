"""One recording of a captured function: how it is made, when it may be replayed, and the replay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kgen.arrays.array import Array, upload
from kgen.arrays.autograd.history import Origin, tracking
from kgen.arrays.deferred import before_write
from kgen.arrays.kernels import Kernel, common_device
from kgen.arrays.storage import Storage
from kgen.compiler.graph import optimise
from kgen.errors import CompileError, DeviceError, Error, InternalError, PerformanceWarning
from kgen.ir.graph import Buffer, Graph
from kgen.ir.target import PROFILES
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.launch.traces import Traced
from kgen.runtime.launch.tuning import records
from kgen.runtime.scopes import call_with
from kgen.runtime.symbolic import is_concrete
from kgen.source import is_library_file, located, warn
from kgen.tracing import trees
from kgen.tracing.arguments import Arguments
from kgen.tracing.effects import Effects
from kgen.tracing.executor import Executor, Workspace
from kgen.tracing.places import Place, ReplayGuards, is_light
from kgen.tracing.recorder import Recorder
from kgen.tracing.stages import Values
from kgen.tracing.tape import Tape


class _CaptureRecorder(Recorder):
    """Records a function on real devices, with the values of one call."""

    scope: Tape

    def __init__(self, name: str) -> None:
        super().__init__(name, Tape())
        self.device: Device | None = None

    def refuse_read_back(self) -> NoReturn:
        raise DeviceError(
            f"{self.name} is captured, so it cannot read an array back: a replay runs no Python",
            remedy="Return the array and read it outside, or choose on the device with where.",
        )

    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        return self.scope.refreshed(produce, undo)

    def device_of(self, names: Sequence[str], args: Sequence[Any]) -> Device:
        device = common_device(names, args)
        if device is None:
            self.refuse_read_back()
        self.use_device(device)
        return device

    def use_device(self, device: Device) -> None:
        self.device = self.device or device
        if device._context is not self.device._context:
            message = f"{self.name} is captured, and uses both {self.device.name} and {device.name}"
            raise DeviceError(message, remedy="Capture a function for each device.")

    def allocate(self, layout: Any) -> Array:
        self.use_device(layout.device)
        return super().allocate(layout)

    def check_now(self, traced: Traced, args: Sequence[Any], values: dict[str, Any], varying: set[str]) -> None:
        for check in traced.checks:
            check.enforce(values)
        for name, low, high, _ in traced.integer_limits:
            if name in varying:
                bool(low <= args[traced.names.index(name)] <= high)  # This leaves a guard.

    def runner_for(self, kernel: Kernel, traced: Traced, constants: dict[str, Any], args: Sequence[Any]) -> object:
        """A tuned kernel keeps its own plans, so it is called as it is."""
        layouts = {traced.names[n]: args[n]._layout for n in traced.tensors}
        device = next(iter(layouts.values())).device
        if not kernel._is_recordable:
            message = f"{traced.function.name} is a loaded program, which kg.capture cannot record"
            raise CompileError(message, remedy="Call it outside the captured function.")
        if device._context is None or not all(is_concrete(layout.shape) for layout in layouts.values()):
            return None
        if not kernel._tuning_seconds and not any(True for _ in records.find(traced.function, device, layouts)):
            return None
        kinds = [None if isinstance(arg, Array) else arg.__class__ for arg in args]
        return functools.partial(_call_tuned, kernel, traced, constants, kinds)


def _call_tuned(
    kernel: Kernel, traced: Traced, constants: dict[str, Any], kinds: list[type | None], args: Sequence[Any]
) -> list[Array]:
    """Gives the distinct arrays that the kernel makes and returns."""
    returned = kernel(
        *(arg if kind is None or arg is None else kind(arg) for kind, arg in zip(kinds, args, strict=True)), **constants
    )
    results = dict(zip(traced.function.returns, (returned,) if traced.trace.single else returned or (), strict=True))
    return [array for tensor, array in results.items() if tensor in traced.function.made]


class Recording:
    """One recorded call of a captured function, ready to replay.

    To make one runs the function, and then its graph. `result` is what that call gives.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: Arguments,
        forgotten: Origin,
        workspace_for: Callable[[Device], Workspace],
    ) -> None:
        self._name, self._forgotten, self._workspace_for = name, forgotten, workspace_for
        recorder = _CaptureRecorder(name)
        tape, watcher = recorder.scope, recorder.watcher
        self._given = [recorder.buffer_of(array._stored(), array.dtype, "argument") for array in arguments.arrays]
        for number, thing in enumerate(arguments.objects):
            watcher.reach(_parameter_name(function, arguments, thing, number), thing)
        watcher.reach("the arguments", arguments.constants())

        def run(args: Sequence[Any], keywords: dict[str, Any]) -> Any:
            result = recorder.run(function, args, keywords)
            self._effects = Effects(recorder, arguments, result, forgotten)
            return result

        has_run = False
        try:
            try:
                result, has_changed = arguments.call(run, tape.argument)
            except Exception:
                # What the function did before it raised must have happened, as it would in a plain call.
                left = [buffer for buffer, storage in recorder.made.items() if storage()]
                self._run_first(recorder, left)
                has_run = True
                raise
            self.obstacle = "it changes a list or a dict that it is given" if has_changed else self._effects.obstacle
            """Why it cannot be replayed, if so."""
            self._note_inputs(recorder, arguments)
            self._run_first(recorder, list(self._effects.results))
            has_run = True
        finally:
            self._program = tape.close()
            if has_run:
                _settle_places(recorder)
            else:
                watcher.undo()
                self._program.undo_recording()
        for place in {*self._effects.assigned, *(place for place, _, _ in self._effects.loose)} - {
            *self._effects.guarded
        }:
            place.before = None
        self._effects.settle_layouts(tape.values)
        self.result = trees.settled(result)
        self.is_unwatchable = bool(watcher.unwatchable)
        self.fixed_at = tape.fixed_at

    def _note_inputs(self, recorder: _CaptureRecorder, arguments: Arguments) -> None:
        """Works out what a later call must have in common with this one."""
        effects, watcher = self._effects, recorder.watcher
        for _, _, buffer in effects.loose:
            if buffer:
                buffer.role = "argument"
        self._guards = ReplayGuards(effects.guarded, watcher.summaries)
        self._are_current = [traced.trace.is_current for traced in recorder.traces]
        self._pinned = [
            (n, array._storage) for n, array in enumerate(arguments.arrays) if array._storage in watcher.arrays
        ]
        """The arguments that the function can also reach by itself. The graph cannot tell the two roles apart."""
        self._closed_over = {
            buffer: storage for storage, buffer in recorder.existing.items() if buffer.role != "argument"
        }
        self._others = set(self._closed_over.values())
        carried = {place.before._storage for place in effects.carried}
        self._reached = watcher.arrays.keys() - carried if carried else set()
        self._updated = list(
            dict.fromkeys(b for call in recorder.calls for b in call.updates if b not in recorder.made)
        )
        self.uses_other_arrays = bool(self._closed_over) or not carried.isdisjoint(recorder.existing)
        stored = {buffer: storage for storage, buffer in recorder.existing.items()}
        self._tracked = [buffer for buffer in self._updated if stored[buffer].origin is self._forgotten]
        """The buffers that were there before, and were overwritten with what had a history."""

    def _run_first(self, recorder: _CaptureRecorder, results: list[Buffer]) -> None:
        """Compiles the graph and runs it, which gives their memory to the arrays that the function has left."""
        for buffer in results:
            buffer.role = "result"
        graph, values = recorder.graph(), recorder.scope.values
        storages = {buffer: storage for storage, buffer in recorder.existing.items() if buffer.role != "argument"}
        for buffer, (elements, layout) in recorder.uploads.items():
            storages[buffer] = upload(elements, layout, "an array")._stored()
        given = {buffer: s.allocation for s, buffer in recorder.existing.items() if buffer.role == "argument"}
        workspace = self._workspace_for(recorder.device or discovery.device("cpu"))
        self._executor, failure = _compiled(graph, storages, workspace, values)
        self._results = results
        allocations = call_with(tracking, False, self._executor.run, given, results, values)
        if failure:
            raise failure
        for buffer, allocation in zip(results, allocations, strict=True):
            if storage := recorder.made[buffer]():
                storage.allocation = allocation

    def changed_place(self) -> tuple[str, bool] | None:
        """Why the Python state does not allow a replay, if so, and whether it never will again."""
        if changed := self._guards.first_changed():
            is_final = not (isinstance(changed, Place) and is_light(changed.before))
            return f"{changed.name} changes between calls", is_final
        for is_current in self._are_current:
            if not is_current():
                return "a variable that one of its kernels reads is rebound between calls", True
        return None

    def inputs(self, arguments: Arguments) -> dict[Buffer, Storage] | str:
        """The storage of each buffer that a call gives, or why they do not fit."""
        arrays = arguments.arrays
        if not self._others.isdisjoint(arguments.storages) or any(arrays[n]._storage is not s for n, s in self._pinned):
            return "an argument is also an array that it reaches by itself"
        storages = {buffer: array._stored() for buffer, array in zip(self._given, arrays, strict=True)}
        for place, layout, buffer in self._effects.loose:
            array = place.read()
            if type(array) is not Array or array._layout is not layout:
                return f"{place.name} changes between calls"
            if buffer:
                storages[buffer] = array._stored()
                if storages[buffer] in self._others:
                    return f"{place.name} is also an array that it reaches otherwise"
        if self._effects.carried and (cause := self._unfit_carried(arguments)):
            return cause
        if len(storages) > len(arguments.storages) and len(set(storages.values())) < len(storages):
            return "two gradients share their memory"
        return storages

    def _unfit_carried(self, arguments: Arguments) -> str | None:
        """Why the arrays that the last call left cannot stand for those of the recording, if so."""
        seen = set(arguments.storages)
        for place, (origin, is_detached) in self._effects.carried.items():
            array = place.read()
            storage = array._stored()
            if storage.origin is not origin or storage.leaf or array._is_detached != is_detached:
                return f"{place.name} changes between calls"
            if storage in seen or storage in self._reached:
                return f"{place.name} is also an array that it reaches otherwise"
            seen.add(storage)
        return None

    def values(self, arguments: Arguments) -> Values | None:
        """The numbers for a replay, or None if a scalar rules that out."""
        return self._program.run(arguments.scalars, self._executor.admits)

    def replay(self, arguments: Arguments, storages: dict[Buffer, Storage], values: Values) -> Any:
        effects = self._effects
        memory = {buffer: storage.allocation for buffer, storage in storages.items()}
        storages = _Storages(storages, self._closed_over)
        for buffer in self._updated:
            before_write(storages[buffer])
        for buffer in self._tracked:
            storages[buffer].origin = self._forgotten
        for place in effects.released:
            place.write(None)
        allocations = self._executor.run(memory, self._results, values)
        for (buffer, is_tracked), allocation in zip(effects.results.items(), allocations, strict=True):
            storages[buffer] = storage = Storage(allocation)
            if is_tracked:
                storage.origin = self._forgotten
        return effects.apply(storages, arguments.arrays, values)


class _Storages(dict[Buffer, Storage]):
    """The storages of one run, and behind them those that are the same in all."""

    def __init__(self, own: dict[Buffer, Storage], others: dict[Buffer, Storage]) -> None:
        super().__init__(own)
        self._others = others

    def __missing__(self, buffer: Buffer) -> Storage:
        return self._others[buffer]


def _compiled(
    graph: Graph, storages: dict[Buffer, Storage], workspace: Workspace, values: Values
) -> tuple[Executor, Error | None]:
    """The optimised graph, or else the graph as it is, or else its calls up to the first that fails, and that error."""
    planner, target = workspace.planner, workspace.device._target or PROFILES["vulkan1.3"]
    planner.start_recording()
    try:
        optimised = optimise(graph, target, functools.partial(planner.estimate, values=values))
        return Executor(optimised, storages, workspace, values, is_literal=False), None
    except Error as error:
        cause = error
    try:
        executor = Executor(graph, storages, workspace, values, is_literal=True)
    except Error as error:
        failure = error
    else:
        if isinstance(cause, InternalError):
            warn(
                f"the calls of a captured function run one by one, since to fuse them failed: {cause}",
                PerformanceWarning,
            )
        return executor, None
    good, bad = 0, len(graph.calls)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            Executor(Graph(graph.calls[:middle]), storages, workspace, values, is_literal=True)
            good = middle
        except Error as error:
            bad, failure = middle, error
    if failure.at is None or is_library_file(failure.at.file):
        failure.message, failure.at = f"{graph.calls[good].sources[-1]}: {failure.message}", None
    return Executor(Graph(graph.calls[:good]), storages, workspace, values, is_literal=True), located(failure)


def _settle_places(recorder: Recorder) -> None:
    """Puts plain numbers wherever the function has stored those that the tape followed."""
    watcher = recorder.watcher
    for place in watcher.places.values():
        if (now := place.now()) is not place.before and id(now) not in watcher.objects:
            place.write(trees.settled(now))
    for _, log, length in watcher.logs.values():
        log[length:] = trees.settled(log[length:])
    for summary in watcher.summaries:
        if isinstance(summary.holder, dict | list) and summary.has_changed():
            trees.settled(summary.holder)


def _parameter_name(function: Callable[..., Any], arguments: Arguments, thing: Any, number: int) -> str:
    """What the function calls one of its arguments, for a warning."""
    code = getattr(function, "__code__", None)
    named = dict(zip(code.co_varnames if code else (), arguments.args, strict=False)) | arguments.keywords
    return next((name for name, value in named.items() if value is thing), f"argument {number}")

"""One recording of a captured function: how it is made, when it may be replayed, and the replay."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kgen.arrays.array import Array, upload
from kgen.arrays.autograd.history import Origin, tracking
from kgen.arrays.deferred import before_write
from kgen.arrays.storage import Storage
from kgen.ir.graph import Buffer
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.scopes import call_with
from kgen.tracing import trees
from kgen.tracing.arguments import Arguments
from kgen.tracing.capture_recorder import CaptureRecorder
from kgen.tracing.compiling import compile_graph
from kgen.tracing.effects import Effects
from kgen.tracing.executor import Workspace
from kgen.tracing.places import Place, ReplayGuards, holds_no_memory
from kgen.tracing.recorder import Recorder
from kgen.tracing.stages import Values


class StateChange(NamedTuple):
    """Why the Python state does not allow a replay. If it `is_final`, the recording is not worth keeping."""

    cause: str
    is_final: bool


class Recording:
    """One recorded call of a captured function, ready to replay.

    The constructor runs the function, and then its graph. `result` is what that call gives. A later call may `replay`
    it once `changed_place`, `inputs` and `values` have found nothing against it.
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
        recorder = CaptureRecorder(name)
        tape, state, search = recorder.scope, recorder.state, recorder.watcher.search
        self._given = [recorder.buffer_of(array._stored(), array.dtype, "argument") for array in arguments.arrays]
        for number, thing in enumerate(arguments.objects):
            search.reach(_parameter_name(function, arguments, thing, number), thing)
        search.reach("the arguments", arguments.constants())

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
                state.undo()
                self._program.undo_recording()
        self._effects.drop_old_values()
        self._effects.settle_layouts(tape.values)
        self.result = trees.settled(result)
        self.is_unwatchable = bool(state.unwatchable)
        self.fixed_at = tape.fixed_at
        """Where Python first needed the exact value of a scalar, if it did."""

    def _note_inputs(self, recorder: CaptureRecorder, arguments: Arguments) -> None:
        """Works out what a later call must have in common with this one."""
        effects, state = self._effects, recorder.state
        for _, _, buffer in effects.interchangeable:
            if buffer:
                buffer.role = "argument"
        self._guards = ReplayGuards(effects.guarded, state.summaries)
        self._are_current = [traced.trace.is_current for traced in recorder.traces]
        self._pinned = [
            (n, array._storage) for n, array in enumerate(arguments.arrays) if array._storage in state.arrays
        ]
        """The arguments that the function can also reach by itself. The graph cannot tell the two roles apart."""
        replaced = {id(place.before) for place in effects.assigned} - {id(place.before) for place in effects.guarded}
        reached = {key for key, (_, value) in state.objects.items() if isinstance(value, Array | list | dict)}
        self._addresses = state.integers | (reached - replaced)
        self._recognised = self._recognisable(arguments)
        self._closed_over = {
            buffer: storage for storage, buffer in recorder.existing.items() if buffer.role != "argument"
        }
        """The arrays that are the same in every run, such as weights."""
        self._others = set(self._closed_over.values())
        carried = {place.before._storage for place in effects.carried}
        self._reached = state.arrays.keys() - carried if carried else set()
        """The storages that a carried array must not be."""
        self._updated = list(
            dict.fromkeys(b for call in recorder.calls for b in call.updates if b not in recorder.made)
        )
        self.uses_other_arrays = bool(self._closed_over) or not carried.isdisjoint(recorder.existing)
        stored = {buffer: storage for storage, buffer in recorder.existing.items()}
        self._tracked = [buffer for buffer in self._updated if stored[buffer].origin is self._forgotten]
        """The buffers that were there before, and were overwritten with what had a history."""

    def _recognisable(self, arguments: Arguments) -> list[int]:
        """Gives the address of each array, list and dict that the function may know by `is` or `id`, and else 0."""
        return [id(each) if id(each) in self._addresses else 0 for each in arguments.arrays + arguments.containers]

    def _run_first(self, recorder: CaptureRecorder, results: list[Buffer]) -> None:
        """Compiles the graph and runs it, which gives their memory to the arrays that the function has left."""
        for buffer in results:
            buffer.role = "result"
        graph, values = recorder.graph(), recorder.scope.values
        storages = {buffer: storage for storage, buffer in recorder.existing.items() if buffer.role != "argument"}
        for buffer, (elements, layout) in recorder.uploads.items():
            storages[buffer] = upload(elements, layout, "an array")._stored()
        given = {buffer: s.allocation for s, buffer in recorder.existing.items() if buffer.role == "argument"}
        workspace = self._workspace_for(recorder.device or discovery.device("cpu"))
        self._executor, failure = compile_graph(graph, storages, workspace, values)
        self._results = results
        allocations = call_with(tracking, False, self._executor.run, given, results, values)
        if failure:
            raise failure
        for buffer, allocation in zip(results, allocations, strict=True):
            if storage := recorder.made[buffer]():
                storage.allocation = allocation

    def changed_place(self) -> StateChange | None:
        """Gives the first change to the Python state that rules out a replay, or None."""
        if changed := self._guards.first_changed():
            is_final = not (isinstance(changed, Place) and holds_no_memory(changed.before))
            return StateChange(f"{changed.name} changes between calls", is_final)
        for is_current in self._are_current:
            if not is_current():
                return StateChange("a variable that one of its kernels reads is rebound between calls", True)
        return None

    def is_outdated(self) -> bool:
        """Whether the state has changed in a way that is not expected to be reversed."""
        change = self.changed_place()
        return change is not None and change.is_final

    def inputs(self, arguments: Arguments) -> dict[Buffer, Storage] | str:
        """Gives the storage of each buffer that differs from call to call, or a text that says why they do not fit."""
        arrays = arguments.arrays
        if not self._others.isdisjoint(arguments.storages) or any(arrays[n]._storage is not s for n, s in self._pinned):
            return "an argument is also an array that it reaches by itself"
        if self._recognisable(arguments) != self._recognised:
            return "it may tell an argument from another by its identity"
        storages = {buffer: array._stored() for buffer, array in zip(self._given, arrays, strict=True)}
        for place, layout, buffer in self._effects.interchangeable:
            array = place.read()
            if type(array) is not Array or array._layout is not layout:
                return f"{place.name} changes between calls"
            if buffer:
                storages[buffer] = array._stored()
                if storages[buffer] in self._others:
                    return f"{place.name} is also an array that it reaches otherwise"
        for place in self._effects.counts:
            if type(place.now()) is not int:
                return f"{place.name} changes between calls"
        if self._effects.carried and (cause := self._unfit_carried(arguments)):
            return cause
        if len(storages) > len(arguments.storages) and len(set(storages.values())) < len(storages):
            return "two gradients share their memory"
        return storages

    def _unfit_carried(self, arguments: Arguments) -> str | None:
        """Says why the arrays that the last call left cannot stand for the recorded ones, or gives None."""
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
        """Gives the numbers for a replay, or None if a scalar rules that out."""
        return self._program.run(arguments.scalars, self._executor.admits)

    def replay(self, arguments: Arguments, storages: dict[Buffer, Storage], values: Values) -> Any:
        """Runs the graph, sets the places that the function would, and gives its result."""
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
        return effects.apply(storages, arguments, values)


class _Storages(dict[Buffer, Storage]):
    """The storages of one run. A buffer that is not among them is looked up in those that all runs share."""

    def __init__(self, own: dict[Buffer, Storage], others: dict[Buffer, Storage]) -> None:
        super().__init__(own)
        self._others = others

    def __missing__(self, buffer: Buffer) -> Storage:
        return self._others[buffer]


def _settle_places(recorder: Recorder) -> None:
    """Puts plain numbers wherever the function has stored those that the tape followed."""
    state = recorder.state
    for place in state.places.values():
        if (now := place.now()) is not place.before and id(now) not in state.objects:
            place.write(trees.settled(now))
    for _, log, length in state.logs.values():
        log[length:] = trees.settled(log[length:])
    for summary in state.summaries:
        if isinstance(summary.holder, dict | list) and summary.has_changed():
            trees.settled(summary.holder)
    for queue in (value for _, value in state.objects.values() if isinstance(value, deque)):
        for position, item in enumerate(list(queue)):
            if id(item) not in state.objects and (new := trees.settled(item)) is not item:
                deque.__setitem__(queue, position, new)


def _parameter_name(function: Callable[..., Any], arguments: Arguments, thing: Any, number: int) -> str:
    """Gives the function's name for one of its arguments, for a warning."""
    code = getattr(function, "__code__", None)
    named = dict(zip(code.co_varnames if code else (), arguments.args, strict=False)) | arguments.keywords
    return next((name for name, value in named.items() if value is thing), f"argument {number}")

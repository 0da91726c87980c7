"""Checks that an exported function does in its second call what it does in its first, as its bundle will.

A function may change Python state harmlessly, as one does that makes a table at first use. It may also carry something
over, as one does that keeps a position or a growing cache. To tell them apart, it is recorded twice in a row.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import Leaf
from kgen.arrays.storage import Storage
from kgen.errors import CompileError
from kgen.export.stale_gradients import (
    GradientChange,
    fills_with_zeros,
    first_used,
    gradient_changes,
    handed_on,
    zeroed_by,
)
from kgen.interrupts import is_from_signal_handler
from kgen.ir.graph import Buffer, Call, Operand, View
from kgen.ir.index import Expr
from kgen.runtime.symbolic import same_shape
from kgen.tracing import trees
from kgen.tracing.bytecode import PathUse
from kgen.tracing.places import CONSTANTS, is_same
from kgen.tracing.reachable import ReachableState
from kgen.tracing.recorder import Recorder
from kgen.tracing.scalars import SymbolicExtent, SymbolicNumber
from kgen.tracing.watcher import Watcher

_CHANGES_A_GRADIENT = "it changes an array's grad"


def cause_to_differ(state: ReachableState) -> str | None:
    """Says why a function's next call might not be like the one that was just recorded, or gives None."""
    if cause := _first_change(state, is_same) or next(iter(state.unwatchable), None):
        return cause
    gradients = (place for place in state.places.values() if isinstance(place.holder, Leaf))
    return _CHANGES_A_GRADIENT if any(place.now() is not place.before for place in gradients) else None


def check_repeats(
    recorder: Recorder, function: Callable[..., Any], make_arguments: Callable[[], list[Any]], cause: str
) -> None:
    """Raises unless two calls in a row compute the same, and the second leaves the Python state as it found it."""
    states = ReachableState(), ReachableState()
    remedy = (
        "A bundle runs no Python. Pass what changes as an argument, or keep it in an array that is updated in place. "
        "If the first call only sets things up, make that call before exporting."
    )
    try:
        first, second = [_record(recorder, state, function, make_arguments()) for state in states]
        change = _first_change(states[1], _is_alike) or _kept_scalar(states[1])
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        raise CompileError(f"{recorder.name} fails when it is called again: {cause}", remedy=remedy) from error
    finally:
        recorder.scope.is_open = False
        for state in reversed(states):
            state.undo()
    if name := _carried_gradient(recorder, first, second):
        message = f"{recorder.name} differs from call to call: it uses what an earlier call left in {name}"
        remedy = "Call zero_grad(), or set that grad to None, at the start of the function."
        raise CompileError(message, remedy=remedy)
    # To add to a gradient of zeros takes other calls than to make the gradient, but gives the same.
    contents = _Contents(recorder, cause == _CHANGES_A_GRADIENT and _zeroes_a_gradient(first, second))
    if change or not _compute_the_same(recorder, first, second, contents):
        raise CompileError(f"{recorder.name} differs from call to call: {change or cause}", remedy=remedy)


def _first_change(state: ReachableState, is_equal: Callable[[Any, Any], bool]) -> str | None:
    """Names a change that the function made to what it can read. Gradients and histories do not count."""
    for place in state.places.values():
        is_read = PathUse.READ in place.use and not isinstance(place.holder, Leaf | Storage)
        if is_read and not is_equal(place.now(), place.before):
            return f"it changes {place.name}"
    return next((f"it changes {summary.name}" for summary in state.summaries if summary.has_changed()), None)


def _kept_scalar(state: ReachableState) -> str | None:
    """Names a place that still holds a scalar argument of the call before. Both calls have one symbol for that."""
    for place in state.places.values():
        is_scalar = isinstance(place.before, SymbolicNumber) and not isinstance(place.before, SymbolicExtent)
        if is_scalar and PathUse.READ in place.use and place.now() is place.before:
            return f"it keeps a scalar in {place.name}"
    return None


def _is_alike(a: Any, b: Any) -> bool:
    """Whether two values differ at most in what their arrays hold, or in which objects of one class they are."""
    if is_same(a, b):
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Array):
        return a.dtype == b.dtype and same_shape(a.shape, b.shape)
    if isinstance(a, SymbolicNumber):
        return bool(a.source == b.source)
    ours, theirs = trees.parts_of(a), trees.parts_of(b)
    if ours is None or theirs is None:
        return not isinstance(a, CONSTANTS)
    return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))


class _Run(NamedTuple):
    """One recorded call of the function."""

    arguments: list[Buffer]
    calls: list[Call]
    results: list[View]
    gradients: list[GradientChange]


class _UnfusingWatcher(Watcher):
    """Launches each op as it returns. Otherwise a new table would fuse into its use, and an old one would not."""

    def hook(self, frame: types.FrameType, event: str, argument: Any) -> None:
        super().hook(frame, event, argument)
        if event == "return" and type(argument) is Array:
            argument._stored()


def _record(recorder: Recorder, state: ReachableState, function: Callable[..., Any], args: list[Any]) -> _Run:
    recorder.restart(_UnfusingWatcher(state))
    returned = trees.leaves_of(recorder.run(function, args, {}))
    arguments = [recorder.view_of(arg).buffer for arg in args if isinstance(arg, Array)]
    results = [recorder.view_of(x) for x in returned if isinstance(x, Array)]
    return _Run(arguments, recorder.calls, results, gradient_changes(recorder))


def _carried_gradient(recorder: Recorder, first: _Run, second: _Run) -> str | None:
    """Names a stale gradient whose content a run's results, arguments or state depend on, or gives None."""
    unzeroed = recorder.made.keys() - zeroed_by(first.calls)
    found = {before: name for name, before, _ in first.gradients if before}
    left = {after: name for name, _, after in first.gradients if after and after in unzeroed}
    state = [buffer for buffer in recorder.existing.values() if buffer not in found]
    for run, stale in (first, found), (second, left):
        if name := first_used(stale, run.calls, [*(view.buffer for view in run.results), *run.arguments, *state]):
            return name
    return None


def _zeroes_a_gradient(first: _Run, second: _Run) -> bool:
    """Whether some gradient that the runs made is filled with zeros at any time."""
    gradients = {change.after for change in first.gradients + second.gradients}
    return any(fills_with_zeros(call) and call.updates[0] in gradients for call in first.calls + second.calls)


def _compute_the_same(recorder: Recorder, first: _Run, second: _Run, contents: _Contents) -> bool:
    """Whether the two runs make the same results and updates of their own arguments and of the state."""
    written = {buffer for call in first.calls + second.calls for buffer in call.updates}
    state = [buffer for buffer in recorder.existing.values() if buffer in written]
    expected = contents.after(first, state, "now")
    contents.forget()
    contents.after(first, state, "earlier")
    return contents.after(second, state, "now") == expected


def _runs(view: View) -> tuple[tuple[Expr, Expr], ...]:
    """The extent and stride of each dimension, after joining those that continue each other, as some ops do."""
    runs: list[tuple[Expr, Expr]] = []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = runs[-1][0] * extent, stride
        elif extent != 1:
            runs.append((extent, stride))
    return tuple(runs)


class _Contents:
    """Numbers what each buffer holds. Two get the same number if the same calls made them from the same inputs.

    With `follows_gradients`, a copy of some elements and their sum with zeros get the same number.
    """

    def __init__(self, recorder: Recorder, follows_gradients: bool) -> None:
        self._recorder, self._follows_gradients = recorder, follows_gradients
        self._zeroed: set[Buffer] = set()
        self._numbers: dict[Hashable, int] = {}
        self._held: dict[Buffer, int] = {}

    def forget(self) -> None:
        """Takes every buffer back to what it held before any run."""
        self._held.clear()
        self._zeroed.clear()

    def after(self, run: _Run, state: Collection[Buffer], when: str) -> Sequence[Hashable]:
        """Follows a run whose arguments and state are those of `when`, and gives all that its caller can see."""
        inputs = [*run.arguments, *state]
        for position, buffer in enumerate(inputs):
            self._held[buffer] = self._number((when, position))
        for call in run.calls:
            source = handed_on(call, self._zeroed) if self._follows_gradients else None
            work = self._number((call.function, *map(self._operand, call.args)))
            for position, buffer in enumerate(call.writes):
                self._held[buffer] = self._copy_of(source) if source else self._number((work, position))
            self._zeroed = self._zeroed.difference(call.writes) | zeroed_by([call])
        return [*map(self._operand, run.results), *map(self._content, inputs)]

    def _copy_of(self, source: View) -> int:
        """The number of a row-major copy. It is that of the source's buffer, if the elements keep their places."""
        if source.is_dense and source.offset == 0:
            return self._content(source.buffer)
        return self._number(("copy", self._content(source.buffer), source.dtype, source.offset, _runs(source)))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _operand(self, operand: Operand) -> Hashable:
        if isinstance(operand, View):
            return self._content(operand.buffer), operand.dtype, operand.shape, operand.strides, operand.offset
        return repr(operand) if isinstance(operand, float) else operand

    def _content(self, buffer: Buffer) -> int:
        if buffer not in self._held:
            upload = self._recorder.uploads.get(buffer)
            is_made = buffer in self._recorder.made
            key = (buffer.dtype, buffer.shape, upload and upload.elements.tobytes()) if is_made else buffer
            self._held[buffer] = self._number(key)
        return self._held[buffer]

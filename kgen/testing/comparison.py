"""Runs one call of a kernel in several ways, and says where the answers part."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray
from kgen.arrays.conversion import Host
from kgen.arrays.kernels import Kernel
from kgen.compiler.scheduling.schedule import Schedule
from kgen.errors import BoundsError, ShapeError
from kgen.ir.nodes import walk
from kgen.ir.types import bf16, f16, f32
from kgen.runtime import discovery
from kgen.runtime.device import Device, steered
from kgen.runtime.launch.facts import Shapes
from kgen.runtime.launch.traces import Traced

Answers = dict[str, Host]
"""The results and the updated arguments of one call, under the names that messages give them."""
Function = Callable[..., Any]

_TOLERANCES = {f32: 3e-5, f16: 4e-3, bf16: 3e-2}
"""The relative error to allow, by the narrowest float type that a kernel touches."""
_NUDGE = 2.0**-20
"""The relative change by which inputs are moved, to see how much a formula amplifies rounding: 8 to 16 last places."""
_NUDGE_ROUNDS = 4
"""Two random choices of direction, each with its opposite."""
_SENSITIVITY_MARGIN = 4
"""An answer may be off by this many times what the nudges moved it."""
_HASH_MULTIPLIER, _HASH_BIT = 2654435761, 20
"""Knuth's multiplicative hash, and the first of its well-mixed bits that is used."""
_LONGEST_SERIAL_LOOPS = 1000
"""Longer loops in one thread take too long on a software device."""


class Mismatch(AssertionError):
    """A kernel gave two different answers. From `check`, `script` is a program that shows it again."""

    def __init__(self, message: str, script: str = "") -> None:
        super().__init__(f"{message}\n\n{script}" if script else message)
        self.message = message
        """Which answers differ, and where."""
        self.script = script
        """The source of a Python program that makes the failing call again."""


def compare(
    kernel: Kernel,
    arguments: Sequence[Any],
    *,
    constants: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    device: Device | str | None = None,
    chunk: int | None = None,
    schedule: int = 0,
    shapes: Shapes = "literal",
    rtol: float | None = None,
) -> None:
    """Checks one call of `kernel`, and raises `Mismatch` unless the device, the oracle and any `reference` agree.

    `arguments` are NumPy arrays and numbers, and stay as they are. With `chunk`, the oracle also runs `kg.tiles` loops
    in chunks of that size. `schedule` 0 is the compiler's own choice, and other numbers pick others. `shapes` is as in
    `kg.kernel`, and the rest as in `check`. If the oracle refuses the arguments, its `ShapeError` or `BoundsError` is
    raised.
    """
    # A kernel of its own, so that the user's keeps its plans.
    twin = Kernel(kernel.__kgen_function__, shapes, None, kernel._fast_math, hints=kernel._hints)
    constants, cpu = dict(constants or {}), discovery.device("cpu")
    target = discovery.current_device() if device is None else discovery.device(device)
    oracle = functools.partial(_run, twin, cpu, constants)
    answers = oracle(arguments)
    assert twin._last_call
    traced = twin._last_call.traced
    types = {node.type for node in walk(traced.function.body)} | {f32}
    tolerance = max(value for dtype, value in _TOLERANCES.items() if dtype in types) if rtol is None else rtol

    @functools.cache
    def spread() -> Answers:
        """How far each element of the answers moves when the inputs are nudged."""
        return _sensitivity(oracle, arguments, answers)

    def require_agreement(got: Answers, want: Answers, who: str, judge: str) -> None:
        """Raises unless the answers of `who` agree with those of `judge`."""
        # The sensitivity takes several more runs, so it is worked out only if there is a difference to excuse.
        if _difference(got, want, tolerance, {}) and (found := _difference(got, want, tolerance, spread())):
            raise Mismatch(f"{traced.function.name}: {found.format(who, judge)}")

    def run_on(place: Device, who: str) -> Answers:
        """Runs the call on another device, where a `BoundsError` is a mismatch, since the oracle raised none."""
        try:
            return _run(twin, place, constants, arguments)
        except BoundsError as error:
            raise Mismatch(f"{traced.function.name}: only {who} raises BoundsError: {error}") from None

    if chunk is not None and any(node.op == "tiles" for node in walk(traced.function.body)):
        who = f"the oracle with chunks of {chunk}"
        try:
            require_agreement(run_on(steered(cpu, chunk=chunk), who), answers, who, "the oracle with long chunks")
        except Mismatch as error:
            raise Mismatch(f"{error}. A kg.tiles loop must give the same result at every chunk size.") from None
    expected, judge = answers, "the oracle"
    if reference:
        expected, judge = _reference_answers(reference, traced, constants, arguments), "the reference"
        require_agreement(answers, expected, "the oracle", judge)
    if target._context:
        place = steered(target, choose=functools.partial(_choose, schedule, itertools.count(1)))
        require_agreement(run_on(place, target.name), expected, target.name, judge)


def _choose(number: int, stages: Iterator[int], schedules: Sequence[Schedule]) -> int:
    """Picks a schedule from the `number` that was drawn, and a different one for each stage.

    The last schedule gives each thread whole loops, so it is tried only where they are short.
    """
    is_slow = math.prod(dim.points for dim in schedules[-1].dims.inner) > _LONGEST_SERIAL_LOOPS
    candidates = len(schedules) - 1 if is_slow else len(schedules)
    return number * next(stages) % max(candidates, 1)


def _run(kernel: Kernel, device: Device, constants: Mapping[str, Any], arguments: Sequence[Any]) -> Answers:
    """Calls a kernel on a device, with copies of the NumPy arguments."""
    given = [asarray(x, _kept_type(x), device) if isinstance(x, np.ndarray) else x for x in arguments]
    with device:
        results = kernel(*given, **constants)
    device.synchronize()
    assert kernel._last_call
    return _answers(kernel._last_call.traced, results, given)


def _kept_type(array: Host) -> Any:
    """The element type that holds a NumPy array exactly, or else the one that a call would give it."""
    return conversion.exact_type(array.dtype) or conversion.argument_type(array.dtype, "an argument")


def _reference_answers(
    reference: Function, traced: Traced, constants: Mapping[str, Any], arguments: Sequence[Any]
) -> Answers:
    """Calls the user's NumPy function, with copies of the arguments in which floats are float64."""
    given = [_widened(x).copy() if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        return _answers(traced, reference(*given, **constants), given)


def _answers(traced: Traced, results: Any, arguments: Sequence[Any]) -> Answers:
    """Gathers what a call returned and the arguments that it wrote."""
    if not isinstance(results, tuple):
        results = () if results is None else (results,)
    found = {"the result" if len(results) == 1 else f"result {n}": result for n, result in enumerate(results)}
    found |= {traced.names[n]: arguments[n] for n in traced.written}
    return {name: _widened(x.numpy() if isinstance(x, Array) else np.asarray(x)) for name, x in found.items()}


def _widened(array: Host) -> Host:
    """An array with floats as float64."""
    return array if array.dtype.kind in "iub" else array.astype(np.float64)


def _sensitivity(oracle: Callable[[Sequence[Any]], Answers], arguments: Sequence[Any], answers: Answers) -> Answers:
    """How far each element moves when the f32 inputs change in their last bits, as rounding on a device may."""
    spread = {name: np.zeros(answer.shape) for name, answer in answers.items()}
    for turn in range(_NUDGE_ROUNDS):
        try:
            nudged = oracle([_nudged(x, turn) for x in arguments])
        except (ShapeError, BoundsError):
            continue
        for name, answer in answers.items():
            spread[name] = np.maximum(spread[name], _distance(nudged[name], answer))
    return spread


def _nudged(argument: Any, turn: int) -> Any:
    """An f32 argument with each element moved a little, up or down by a hash of its bits.

    Equal numbers stay equal and whole ones stay whole, so that ties and exact cases must still be right.
    """
    if not isinstance(argument, np.ndarray) or argument.dtype != np.float32:
        return argument
    choice, is_opposite = divmod(turn, 2)
    hashes = argument.view(np.uint32).astype(np.int64) * _HASH_MULTIPLIER
    goes_up = (hashes >> (_HASH_BIT + choice)) & 1
    signs = np.where(goes_up != is_opposite, 1, -1)
    return np.where(argument == np.round(argument), argument, argument * (1 + signs * _NUDGE)).astype(np.float32)


def _distance(a: Host, b: Host) -> Host:
    """How far apart each pair of elements is: zero where both are NaN, and infinite where only one is."""
    with np.errstate(all="ignore"):
        gap = np.abs(a.astype(np.float64) - b)
        # Large integers that differ may be equal as floats.
        gap = np.where(gap > 0, gap, np.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def _difference(got: Answers, want: Answers, rtol: float, spread: Answers) -> str | None:
    """A sentence on the first difference beyond the tolerance, or None if there is none.

    It has a `{}` for the source of `got`, and then one for that of `want`.
    """
    if got.keys() != want.keys():
        return f"{{}} gives {', '.join(got) or 'nothing'}, but {{}} gives {', '.join(want) or 'nothing'}"
    for name, expected in want.items():
        actual = got[name]
        if actual.shape != expected.shape:
            return f"{name} has the shape {actual.shape} on {{}}, but {expected.shape} on {{}}"
        allowed = np.zeros(expected.shape)
        if actual.dtype.kind == "f" and (finite := np.isfinite(expected)).any():
            sizes = np.abs(np.where(finite, expected, 0))
            # A sum may cancel, and then its error is in scale with its neighbours and not with itself.
            allowed = rtol * np.maximum(sizes, np.median(sizes[finite]))
        wrong = _distance(actual, expected) > allowed + _SENSITIVITY_MARGIN * spread.get(name, 0)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            place = f"{name} at {list(at)}" if at else name
            count = f"{np.count_nonzero(wrong)} of {wrong.size} elements differ"
            return f"{place} is {_shown(actual[at])} on {{}}, but {_shown(expected[at])} on {{}}; {count}"
    return None


def _shown(number: Any) -> str:
    return f"{number:.9g}" if isinstance(number, float) else str(number)

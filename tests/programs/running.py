"""Runs a program's source on a device and on the oracle, and compares all that it returns or changes."""

import contextlib
import functools
import hashlib
import io
import linecache
import math
import random
import warnings
from unittest import mock

import ml_dtypes
import numpy as np

import kgen as kg
from kgen.compiler import pipeline
from kgen.compiler.pipeline import observing
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.selection import Effort
from kgen.ir.machine import Sizes
from kgen.ir.reports import FLAG_WORDS
from kgen.ir.verify.planned import verify_planned
from kgen.runtime.device import steered
from kgen.runtime.launch import facts

_TYPES = {
    "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "i64": np.int64, "i32": np.int32,
    "u32": np.uint32, "i16": np.int16, "u16": np.uint16, "i8": np.int8, "u8": np.uint8, "bool": np.bool_,
}  # fmt: skip
_REFUSALS = ("so each round is a dispatch", "storage bindings", "and max_groups is", "ends a thread's loops")
"""The documented limits of a device, which the oracle does not have."""
_MEETING = "two elements of this loop use one position"
"""The oracle's warning that the language leaves a program's result open."""


class Refused(Exception):
    """The program is past a documented limit."""


def raise_refusal(device, error):
    """Raises Refused if an error names a documented limit of the device."""
    if device.limits and any(text in error.message for text in _REFUSALS):
        raise Refused(error.message) from None


class Data:
    """Makes the arguments of one call, as views of arrays that stay on the device."""

    def __init__(self, device, seed):
        self._device, self._random, self.bases = device, np.random.default_rng(seed), []

    def tensor(self, dtype, shape, most=None, view="dense"):
        """Floats are whole and at most `most`, or with None, anything."""
        if not shape or (view == "broadcast" and 0 in shape):
            view = "dense"
        *rest, last = shape or (1,)
        size, cut = {
            "dense": lambda: (shape, lambda x: x),
            "transposed": lambda: (shape[::-1], lambda x: x.T),
            "offset": lambda: ((shape[0] + 3, *shape[1:]), lambda x: x[3:]),
            "padded": lambda: ((*rest, last + 4), lambda x: x[..., :last]),
            "stepped": lambda: ((*rest, 2 * last + 1), lambda x: x[..., 1::2]),
            "reversed": lambda: (shape, lambda x: x[..., ::-1]),
            "broadcast": lambda: ((1, *shape[1:]), lambda x: _broadcast(x, shape)),
        }[view]()
        self.bases.append(kg.asarray(self._elements(dtype, size, most), dtype, self._device))
        return cut(self.bases[-1])

    def _elements(self, dtype, shape, most):
        draw, kind = self._random, _TYPES[dtype]
        if dtype == "bool":
            return np.asarray(draw.random(shape) < draw.choice([0.02, 0.5, 0.98]))
        if "f" not in dtype:
            low, high = np.iinfo(kind).min, np.iinfo(kind).max
            low, high = (max(low, -9), 9) if draw.random() < 0.6 else (low, high)
            return np.asarray(draw.integers(low, high, shape, kind, endpoint=True))
        if most is not None:
            return np.asarray(draw.integers(-most, most, shape, endpoint=True)).astype(kind)
        # Quarters leave no denormals, which may flush.
        plain = np.round(draw.standard_normal(shape) * draw.choice([8, 10000])) / 4
        special = draw.choice([np.nan, np.inf, -np.inf, -0.0], shape)
        return np.where(draw.random(shape) < draw.choice([0, 0.01, 0.3]), special, plain).astype(kind)


def _broadcast(array, shape):
    from kgen.runtime.layout import layout_of

    strides = (0, *array._layout.strides[1:])
    return kg.Array(array._stored(), layout_of(array.device, array.dtype, tuple(shape), strides, 0))


def load(source):
    """The names that a module's text defines. kgen reads a kernel's source, so Python is told where that is."""
    path = f"<program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    names = {"__name__": "program"}
    exec(compile(source, path, "exec"), names)
    return names


def _outcome(module, device, sizes, seed):
    data = Data(device, seed)
    arguments = module["arguments"](data, *sizes)
    printed = io.StringIO()
    try:
        with device, contextlib.redirect_stdout(printed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", _MEETING)
            results = module["program"](*arguments)
        device.synchronize()
    except RuntimeWarning as warning:
        raise Refused(str(warning)) from None
    except kg.Error as error:
        if type(error) in (kg.BoundsError, kg.Error):
            return None
        raise_refusal(device, error)
        raise
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    named = {f"result {n}": result for n, result in enumerate(results)}
    named |= {f"tensor argument {n}": base for n, base in enumerate(data.bases)}
    # Which lines are shown is left open where there are too many, but not how many there are.
    lines = printed.getvalue().splitlines()
    if not device.limits or device.limits.max_binding_bytes >= FLAG_WORDS * 4:
        is_cut = lines and lines[-1].startswith("...")
        named["what is printed"] = np.array(lines[-1:] if is_cut else sorted(lines), object)
    return {name: np.asarray(array) for name, array in named.items()}


def _difference(got, want):
    if got is None or want is None:
        return None if got is want else f"only the {'device' if got is None else 'oracle'} fails a check"
    for name, expected in want.items():
        actual = got.get(name, expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        with np.errstate(invalid="ignore"):
            wrong = (actual != expected) & ((actual == actual) | (expected == expected))
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            return f"{name} has {actual[at]} at {at}, not {expected[at]}; {wrong.sum()} of {wrong.size} differ"
    return None


def _any_schedule(draw, schedules):
    """The last one gives a thread whole loops to itself, which is too slow to simulate where they are long."""
    is_short = math.prod(dim.points for dim in schedules[-1].dims.inner) <= 1000
    return draw.randrange(max(len(schedules) - (not is_short), 1))


SMALL_SIZES = Sizes(
    cheap_reduction=2, idle_points=1, extra_pass_points=8, starved_rows=(4, 2**22), shared_row=8, long_chain=3,
    repack_reuses=4, repack_products=1, streamed_rows=1,
    row_window=(4, 16), column_window=(2, 8), product_window=(4, 32), split_points=16,
    unmasked_chunks=1, tally_updates=2, pair_reuse=2, pair_points=64, pair_depth=2,
    bordered_tiles=3, band_height=2, banded_cache_share=0,
    spread_length=4, long_row=2, skewed_points=1, realigned_row=4, phase_points=1, phase_rows=0, large_call=1,
)  # fmt: skip


@contextlib.contextmanager
def as_if_large(sizes=Sizes(repack_reuses=4, repack_products=1, streamed_rows=1, unmasked_chunks=1)):  # noqa: B008
    """Plans small calls with the means that only large ones are worth."""
    with mock.patch.multiple(facts, _SMALL_CALL=4, _LARGE_CALL=8), mock.patch.object(PlanningState, "sizes", sizes):
        yield


@contextlib.contextmanager
def every_means(seed):
    """As `as_if_large`, but it also splits and spreads small calls, and overrules first guesses at random."""
    draw = random.Random(seed)
    with (
        as_if_large(SMALL_SIZES),
        mock.patch.multiple(pipeline, is_better=lambda *_: draw.random() < 0.9, _MOST_TRIALS=draw.randrange(4)),
        mock.patch.object(Effort, "can_improve", lambda *_: draw.random() < 0.7),
    ):
        yield


def _verify(each_pass, name, state):
    if each_pass or name == "form_stages":
        verify_planned(state.as_function())


def disagreement(source, device, seed, large=None, each_pass=True):
    """None if the device gives just what the oracle does. `seed` decides the data, the schedules, and `large`.

    The function is verified after the last pass of planning, or after `each_pass`, which takes half as long again.
    """
    if large is None:
        large = random.Random(f"large {seed}").random() < 0.5
    module, draw = load(source), random.Random(seed)
    if draw.random() < 0.6:
        device = steered(device, choose=functools.partial(_any_schedule, draw))
    longest = max(map(max, module["CALLS"]))
    oracle = steered(kg.device("cpu"), chunk=draw.choice([None, longest // 3 + 1]))
    verified = observing(functools.partial(_verify, each_pass))
    with verified, every_means(seed) if large else contextlib.nullcontext():
        for sizes in module["CALLS"]:
            want = _outcome(module, oracle, sizes, seed)
            if wrong := _difference(_outcome(module, device, sizes, seed), want):
                return f"with sizes {sizes}, {wrong}"
    return None

"""Ragged, strided, broadcast and empty inputs for the array ops, and the devices that each test runs on."""

import inspect
import math
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH

FLOATS = ["float32", "float32", "float16", "bfloat16"]
INTEGERS = ["int32", "uint32", "int16", "uint16", "int8", "uint8"]
EVERY_TYPE = [*FLOATS, *INTEGERS, "bool"]


def _opened(place):
    return from_backend(SimulatorBackend(tensor_core_target(), 32)) if place[0] == "simulator" else open_device(*place)


def spread(*strategies, oracle=30, gpu=4):
    """Runs a test on the oracle and on one GPU configuration, or with KGEN_THOROUGH=1 on all, and the simulator.

    With strategies, it is a Hypothesis test of that many examples.
    """

    def decorate(test):
        others = [*GPUS, ("simulator", None)] if THOROUGH else [GPUS[zlib.crc32(test.__name__.encode()) % len(GPUS)]]
        parameters = list(inspect.signature(test).parameters.values())
        named = parameters[: len(parameters) - len(strategies)]

        def run(place, **arguments):
            count = (oracle if place[0] == "cpu" else gpu) * (5 if THOROUGH else 1)

            def example(drawn):
                test(*arguments.values(), *drawn)

            arguments = {parameter.name: arguments[parameter.name] for parameter in named}
            rules = settings(
                max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
            )
            example.__name__ = test.__name__
            with _opened(place) as device:
                rules(given(st.tuples(*strategies))(example))() if strategies else example(())
                device.synchronize()

        run.__name__ = test.__name__
        run.__signature__ = inspect.Signature(
            [inspect.Parameter("place", inspect.Parameter.POSITIONAL_OR_KEYWORD), *named]
        )
        places = [("cpu", None), *others]
        return pytest.mark.parametrize("place", places, ids=lambda place: "-".join(filter(None, place)))(run)

    return decorate


def values(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.random(shape) < 0.5 if dtype.kind == "b" else rng.standard_normal(shape)).astype(dtype)


class Input(NamedTuple):
    """An array that lies in its memory as `lay` says: dense, transposed, stepped, reversed or broadcast."""

    shape: tuple
    dtype: str = "float32"
    lay: str = "dense"
    seed: int = 0

    def made(self, change=lambda x: x):
        """The same view as a NumPy array and as a kg.Array."""
        shape, lay = self.shape, self.lay if self.shape else "dense"
        stored, seen = {
            "dense": lambda: (shape, lambda x: x),
            "transposed": lambda: (shape[::-1], lambda x: x.T),
            "stepped": lambda: ((*shape[:-1], 2 * shape[-1] + 1), lambda x: x[..., 1::2]),
            "reversed": lambda: (shape, lambda x: x[::-1]),
            "broadcast": lambda: (shape[1:], lambda x: kg.ops.broadcast_to(x, shape)),
        }[lay]()
        host = np.asarray(change(values(stored, self.dtype, self.seed)))
        return seen(host), seen(kg.asarray(host))


@st.composite
def shapes(draw, least_rank=0, most_rank=4, empty=True):
    """Short dimensions, one of which is often long enough to cross tiles."""
    short = st.sampled_from([3, 2, 5, 4, 1, 7, 1] + [0] * empty)
    shape = draw(st.lists(short, min_size=draw(st.sampled_from([max(least_rank, 1), least_rank])), max_size=most_rank))
    if shape and (long := draw(st.sampled_from([1031, None, 260, 67, None, 4100]))):
        shape[draw(st.integers(0, len(shape) - 1))] = long
    return tuple(shape) if math.prod(shape) < 100_000 else tuple(min(extent, 260) for extent in shape)


def inputs(shape=None, dtypes=EVERY_TYPE, **limits):
    lays = st.sampled_from(["dense", "transposed", "stepped", "reversed", "broadcast", "dense"])
    return st.builds(
        Input, shapes(**limits) if shape is None else st.just(shape), st.sampled_from(dtypes), lays, st.integers(0, 9)
    )


@st.composite
def with_axis(draw, cases):
    case = draw(cases)
    return case, draw(st.integers(-len(case.shape), len(case.shape) - 1))


@st.composite
def broadcasting_to(draw, shape, dtypes):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return draw(inputs(tuple(1 if draw(st.integers(0, 3)) == 3 else extent for extent in kept), dtypes))


def is_float(dtype):
    return "float" in str(dtype)


def same(got, want, dtype=None):
    """Equal in shape, value and type. NumPy's 64 bits are kgen's 32."""
    got, want = np.asarray(got), np.asarray(want)
    narrowed = {"int64": "int32", "uint64": "uint32", "float64": "float32"}.get(want.dtype.name, want.dtype.name)
    assert (got.shape, got.dtype.name) == (want.shape, dtype or narrowed)
    np.testing.assert_array_equal(*(x.astype(np.float64) if is_float(x.dtype) else x for x in (got, want)))


def within(got, want, bound):
    """No further from the float64 answer than `bound` and half a unit in the last place of the result's type."""
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert got.shape == want.shape
    info = ml_dtypes.finfo(got.dtype)
    got, finite = got.astype(np.float64), np.abs(want) <= float(info.max)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got[~finite], (want * np.inf)[~finite])
        # Denormals of f32 may flush.
        rounding = np.maximum((np.abs(want) + bound) * float(info.eps), float(info.smallest_subnormal)) / 2 + 2.0**-126
        excess = (np.abs(got - want) - bound - rounding)[finite]
    assert (excess <= 0).all(), f"{np.max(excess)} beyond the bound"


def sum_bound(magnitudes, count):
    """For a sum of `count` terms whose magnitudes add up to `magnitudes`."""
    return 4 * (32 + np.log2(np.maximum(np.divide(count, 32), 1))) * 2.0**-23 * magnitudes

"""Random kernels, with every feature of the language, give the same when a graph fuses copies into both their ends."""

import contextlib
import random

import numpy as np
import pytest

import kgen as kg
from tests.programs.control import generate
from tests.programs.devices import open_device
from tests.programs.running import Refused, _difference, _outcome, load
from tests.support.spread import THOROUGH


def between_copies(kernel, seed):
    """Some arguments stay as they are, so that what the kernel writes to them is compared too."""
    draw = random.Random(seed)
    copies, transposes = ([draw.random() < share for _ in range(100)] for share in (0.7, 0.5))

    def function(*arguments):
        given = [x.copy() if isinstance(x, kg.Array) and copies[n] else x for n, x in enumerate(arguments)]
        results = kernel(*given)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        return tuple((x.T if transposes[n] else x).copy() for n, x in enumerate(results))

    return function


@pytest.mark.parametrize(("name", "count"), [("cpu", 45), ("width-8", 4)])
def test_a_captured_kernel_is_the_plain_one(name, count):
    device, compared = open_device(name), 0
    for seed in range(count * (20 if THOROUGH else 1)):
        source = generate(random.Random(seed), "i64" in device.features)
        module = load(source)
        function = between_copies(module["program"], seed)
        captured = module | {"program": kg.capture(function)}
        with contextlib.suppress(Refused):
            sizes = module["CALLS"][0]
            for data in seed, seed + 1:
                wanted = _outcome(module | {"program": function}, kg.device("cpu"), sizes, data)
                # A call that nothing needs is dropped, and a bad index in it with it.
                wrong = wanted and _difference(_outcome(captured, device, sizes, data), wanted)
                assert not wrong, f"program {seed}: {wrong}\n\n{source}"
            compared += captured["program"].cache_info().replays
    assert compared >= count / 2


@kg.kernel
def tickets(x):
    """Numbers the positive elements from 100 on. Nothing but the atomics reads the counters."""
    (i,) = kg.axes(1)
    issued, last = kg.zeros(1, kg.i32), kg.zeros(1, kg.i32)
    issued[0] = 90
    kg.scatter(issued, 0, 10, op="add")
    last[0] = 7
    numbers = kg.atomic(issued, 0, 1, where=x[i] > 0)
    return (numbers + kg.atomic(last, 0, 7, op="set")).order(i), last


@pytest.mark.parametrize("name", ["cpu", "webgpu"])
def test_a_counter_that_only_atomics_read_is_still_filled(name):
    def numbers(x):
        return tickets(x)[0] * 2

    with open_device(name):
        x, captured = kg.asarray(np.array([1, -1, 2, 3, -2], np.float32)), kg.capture(numbers)
        for _ in range(3):
            assert sorted(captured(x).tolist()) == [14, 14, 214, 216, 218]

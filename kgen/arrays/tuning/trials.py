"""Runs plans of one call on copies of its arguments, to time them and to compare what they give."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, allocate, download, upload
from kgen.arrays.conversion import Host
from kgen.arrays.copies import assign
from kgen.arrays.kernels import Kernel, run_call
from kgen.ir.nodes import walk
from kgen.ir.pointwise import from_storage
from kgen.ir.types import bf16, divide_up, f16, u32
from kgen.language import axes
from kgen.runtime.backends.profiling import Profile
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import GpuCall
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, layout_of
from kgen.runtime.symbolic import peek

_TOLERANCES = {bf16: 2.0**-5, f16: 2.0**-8}
_F32_TOLERANCE = 2.0**-13
"""Sums in another order stay well within these, and a wrong schedule does not."""
_FEWEST_RUNS, _MOST_RUNS = 3, 40
_ENOUGH_SECONDS = 0.03
"""A plan is timed until this has passed, within those numbers of runs, which gives a steady median."""


@Kernel
def _spoil(words: Any) -> None:
    """Fills memory with what no right result holds."""
    (i,) = axes(1)
    words[i] = 0x7FC17FC1  # NaN in every float type.


class Trials:
    """Runs the plans of one call. The caller's own arguments are never written."""

    def __init__(self, traced: Traced, device: Device, layouts: Mapping[str, Layout], args: Sequence[Any]) -> None:
        self._traced, self._device, self._args = traced, device, list(map(peek, args))
        for n in traced.tensors:
            name = traced.names[n]
            if not isinstance(args[n], Array):
                self._args[n] = upload(conversion.to_elements(args[n], layouts[name].dtype, name), layouts[name], name)
        self._originals = {n: self._words(self._args[n]) for n in traced.written}
        for n, words in self._originals.items():
            self._args[n] = Array(allocate(device, u32, words.shape)._stored(), self._args[n]._layout)
        types = {node.type for node in walk(traced.function.body)}
        self._tolerance = max([_F32_TOLERANCE, *(bound for dtype, bound in _TOLERANCES.items() if dtype in types)])

    def _words(self, array: Array) -> Array:
        """Gives an array's storage as u32, as far as the array reaches."""
        count = divide_up(array._layout.reach[1] * array.dtype.itemsize, u32.itemsize)
        return Array(array._stored(), layout_of(self._device, u32, (count,)))

    def _run(self, call: GpuCall) -> list[Array]:
        """Runs a plan on the arguments as the caller gave them."""
        for n, words in self._originals.items():
            assign(self._words(self._args[n]), words)
        return run_call(call, self._args)

    def answers(self, call: GpuCall) -> list[Host]:
        """Runs a plan, and gives its results and its written arguments on the host."""
        made = [tensor in self._traced.function.made for tensor in self._traced.function.returns]
        # The pool hands these buffers out again, and a plan that skipped an element must not find it right there.
        for result, is_made in zip(self._run(call), made, strict=True):
            if is_made:
                _spoil(self._words(result))
            del result
        arrays = [*self._run(call), *(self._args[n] for n in self._originals)]
        answers = [from_storage(download(array), array.dtype) for array in arrays]
        self._device.synchronize()
        return answers

    def agree(self, answers: Sequence[Host], expected: Sequence[Host]) -> bool:
        """Whether two plans' answers differ only by rounding.

        An element may be off by a share of its own size, or of the mean size of all.
        """
        for got, wanted in zip(answers, expected, strict=True):
            if np.array_equal(got, wanted):
                continue
            if wanted.dtype.kind != "f":
                return False
            finite = np.isfinite(wanted)
            typical = float(np.abs(wanted[finite]).mean(dtype=np.float64)) if finite.any() else 0.0
            with np.errstate(all="ignore"):
                if not np.allclose(got, wanted, self._tolerance, 2 * self._tolerance * typical, equal_nan=True):
                    return False
        return True

    def times(self, call: GpuCall) -> list[float]:
        """Gives the median seconds that each stage takes in a call."""
        assert call.plan is not None
        names, start = [dispatch.shader.name for dispatch in call.plan.dispatches()], time.perf_counter()
        samples: dict[str, list[float]] = defaultdict(list)
        runs = 0
        while runs < _MOST_RUNS and (runs < _FEWEST_RUNS or time.perf_counter() - start < _ENOUGH_SECONDS):
            # Several runs go in one wait, so that the device's clocks stay up.
            count = max(runs, 1)
            with Profile() as profile:
                for _ in range(count):
                    self._run(call)
            for name in names:
                each = [event.seconds for event in profile.events if event.dispatch == name]
                rounds = len(each) // count
                samples[name] += [sum(each[n * rounds : (n + 1) * rounds]) for n in range(count)]
            runs += count
        stages: list[float] = []
        for dispatch in call.plan.dispatches():
            earlier = stages.pop() if dispatch.continues else 0.0
            stages.append(earlier + statistics.median(samples[dispatch.shader.name]))
        return stages

"""Faults that users of other GPU compilers have met, each as a kernel with its right answer.

Those of the runtime alone (views, aliasing, caches, leaks, lost devices) are in test_arrays, test_calls, test_cache and
test_devices.
"""

import dataclasses

import numpy as np
import pytest
from numpy import inf, nan

import kgen as kg
from examples.kernels import matmul, softmax
from kgen.ir.target import PROFILES
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH, spread

TRAPS, SMALL = {}, []
f16, f32, i32, u32 = np.float16, np.float32, np.int32, np.uint32


def large_trap(check):
    """One that would take the simulator too long."""
    TRAPS[check.__name__] = check


def trap(check):
    large_trap(check)
    SMALL.append(check.__name__)


@kg.kernel
def pointwise(*tensors, fn):
    (i,) = kg.axes(1)
    return fn(*[tensor[i] for tensor in tensors]).order(i)


@kg.kernel
def reduce(x, *, how=kg.sum, axis=0):
    axes = kg.axes(x.ndim)
    return how(x[*axes], over=axes[axis]).order(*axes[:axis], *axes[axis + 1 :])


@kg.kernel
def layer_norm(x):
    (i,) = kg.axes(1)
    centred = x[i] - kg.mean(x[i], over=i)
    return (centred * kg.rsqrt(kg.mean(centred**2, over=i) + 1e-5)).order(i)


def floats(*values):
    return np.array(values, f32)


def ints(*values):
    return np.array(values, i32)


def same(got, expected, dtype=None):
    np.testing.assert_array_equal(got, np.asarray(expected, dtype or got.dtype), strict=True)


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-6)


@large_trap
def more_workgroups_than_one_axis_allows():
    @kg.kernel
    def count(n):
        i = kg.arange(n)
        return (i + 1).order(i)

    same(reduce(np.ones((65537, 2), f32), axis=1), np.full(65537, 2))
    assert np.array_equal(count(2**24 + 1), np.arange(1, 2**24 + 2, dtype=i32))


@large_trap
def tensors_larger_than_one_binding():
    @kg.kernel
    def project(w, x):
        n, k = kg.axes(2)
        return kg.sum(w[n, k] * x[k], over=k).order(n)

    x = np.zeros(2**25 + 1, f32)
    x[-1] = 7
    same(reduce(x, how=kg.max), 7)
    w, rows = np.zeros((49152, 960), f32), np.arange(49152)
    w[rows, rows % 960] = rows % 1000
    same(project(w, np.arange(960, dtype=f32)), rows % 1000 * (rows % 960))


@large_trap
def long_sums_outlast_a_driver_s_loops():
    same(reduce(np.ones((1, 70000), f32), axis=1), [70000])
    same(reduce(np.ones((70000, 1), f32)), [70000])


@large_trap
def a_user_s_long_loop_is_right_or_raises():
    @kg.kernel
    def by_range(x, rounds):
        state = x[0]
        for _ in range(rounds):
            state = state * 1664525 + 1013904223
        return state

    @kg.kernel
    def by_while(x, rounds):
        state, done = x[0], 0
        while done < rounds:
            state, done = state * 1664525 + 1013904223, done + 1
        return state

    expected = 1
    for _ in range(70000):
        expected = (expected * 1664525 + 1013904223) % 2**32
    for kernel in (by_range, by_while):
        try:
            same(kernel(np.ones(1, u32), 70000), expected)
        except kg.DeviceError as error:
            assert "65,535" in str(error)


@large_trap
def offsets_past_2_to_the_31():
    @kg.kernel
    def far(x, step):
        i = kg.arange(3)
        return x[i * step, 0].order(i)

    @kg.kernel
    def outer(x):
        i, j = kg.axes(2)
        return (x[i] ^ x[j]).order(i, j)

    # Times the row length, the second index wraps to 0.
    with pytest.raises(kg.BoundsError):
        far(np.ones((2, 16), f32), 2**28)
    with pytest.raises(kg.Error, match="elements"):
        outer(np.ones(2**16, np.uint8))


@trap
def empty_tensors():
    same(reduce(np.zeros((0, 3), f32)), [0, 0, 0])
    same(matmul(np.ones((2, 0), f32), np.ones((0, 2), f32)), np.zeros((2, 2)))
    same(reduce(floats(), how=kg.max), -inf)
    same(pointwise(floats(), fn=kg.exp), [])


@trap
def sizes_that_are_no_multiple_of_four_bytes():
    same(pointwise(np.array([1, 2, 3], f16), fn=lambda x: x * 2), [2, 4, 6], f16)
    same(pointwise(np.array([1, 0, 0, 1, 1], bool), fn=lambda x: ~x), [0, 1, 1, 0, 0], bool)


@trap
def infinity_and_nan_as_constants():
    same(pointwise(np.array([True, False]), floats(1, 2), fn=lambda c, x: kg.where(c, x, -kg.inf)), [1, -inf])
    same(pointwise(floats(1, -1), fn=lambda x: kg.where(x > 0, kg.inf - kg.inf, x * kg.inf)), [nan, -inf])


@trap
def extreme_literals():
    largest = float(np.finfo(f32).max)
    same(pointwise(floats(0), fn=lambda x: x + largest).view(u32), [0x7F7FFFFF])
    same(pointwise(ints(0), fn=lambda x: x + -(2**31)), [-(2**31)], i32)
    same(pointwise(ints(0), fn=lambda x: x + (kg.cast(1136930381, kg.i32) << 1)), [-2021106534], i32)


@trap
def reserved_and_foreign_names():
    @kg.kernel
    def main(filter, storage, f32, main, gl_x, __x, größe):
        (loop,) = kg.axes(1)
        var = filter[loop] + f32 * main + __x
        return (var * storage[loop] + gl_x - größe).order(loop)

    same(main(floats(1, 2), floats(3, 4), 5.0, 6.0, 7.0, 8, 9.0), [115, 158])


@trap
def what_only_lenient_validators_accept():
    def chain(x):
        total = x & 1 | 2
        for n in list(range(250)):
            total = total + (x ^ n)
        return total

    same(pointwise(ints(4, 7), fn=chain), chain(ints(4, 7)))


@trap
def a_barrier_with_idle_threads():
    same(reduce(floats(1, 2, 3)), 6)
    same(reduce(np.arange(256, dtype=i32)), 32640)


@trap
def an_accumulator_in_a_loop_starts_fresh():
    @kg.kernel
    def triangles(x, rounds):
        (i,) = kg.axes(1)
        total = 0
        for outer in range(rounds):
            part = 0
            for _ in range(outer):
                part += x[i]
            total = total * 10 + part
        return total.order(i)

    same(triangles(ints(1, 2), 4), [123, 246])


@trap
def signed_remainder_and_division():
    same(pointwise(ints(-7, 7, -1), ints(3, -3, 768), fn=lambda a, b: a % b), [2, -2, 767])
    same(pointwise(ints(-7, 7, 7), ints(3, -3, 0), fn=lambda a, b: a // b), [-3, -3, 0])
    same(pointwise(ints(-7, 7, -1), fn=lambda a: a % 768 + a // -3), [763, 4, 767])


@trap
def remainder_and_division_of_axes():
    @kg.kernel
    def signed(x):
        i = kg.arange(x.shape[0])
        return ((i - 4) % 3 + 10 * ((i - 4) // 3) + 100 * (i % -3) + x[(i - 4) % x.shape[0]]).order(i)

    i = np.arange(7, dtype=i32)
    same(signed(1000 * i), (i - 4) % 3 + 10 * ((i - 4) // 3) + 100 * (i % -3) + 1000 * np.roll(i, 4))


@trap
def wide_shifts():
    same(pointwise(np.array([31, 32, 33], u32), fn=lambda n: 1 << n), [2147483648, 0, 0], u32)
    same(pointwise(ints(-8, 8), fn=lambda x: x >> 40), [-1, 0])


@trap
def integers_do_not_pass_through_floats():
    same(pointwise(ints(16777217), ints(2), fn=lambda a, b: a + b), [16777219], i32)
    same(reduce(ints(16777217, 2)), 16777219, i32)


@trap
def packed_bytes_in_place():
    @kg.kernel
    def increment(x):
        (i,) = kg.axes(1)
        x[i] += 1

    x = np.array([1, 2, 3, 4, 127], np.int8)
    increment(x)
    same(x, [2, 3, 4, 5, -128])


@trap
def tile_edges():
    for rows, columns, dtype in ((2, 1, f32), (34, 33, f32), (34, 33, f16)):
        a = np.ones((rows, 17), dtype)
        a[1::2] = inf
        same(matmul(a, np.ones((17, columns), dtype)), np.tile([[17], [inf]], (rows // 2, columns)))


@trap
def tanh_does_not_overflow():
    def gelu(x):
        return 0.5 * x * (1 + kg.tanh((2 / kg.pi) ** 0.5 * (x + 0.044715 * x**3)))

    same(pointwise(floats(100, -1000), fn=kg.tanh), [1, -1])
    same(pointwise(floats(-14, 12), fn=gelu), [0, 12])


@trap
def powers_are_exact_on_the_whole_domain():
    same(pointwise(floats(-2, -2, 0, 5), floats(2, 3, 0, 2), fn=lambda a, b: a**b), [4, -8, 1, 25])


@trap
def sines_of_tiny_and_large_angles():
    close(pointwise(floats(1e-7, 1000, 1e5), fn=kg.sin), [1e-7, 0.8268795, 0.0357488])


@trap
def nan_is_not_dropped():
    same(pointwise(floats(nan, -1), fn=lambda x: kg.maximum(x, 0)), [nan, 0])
    same(pointwise(floats(nan, -1, inf), fn=kg.isnan), [1, 0, 0], bool)


@trap
def no_function_leans_on_the_order_of_additions():
    x = floats(1e-10, -3e-8, 1e-4)
    close(pointwise(x, fn=kg.log1p), np.log1p(x))
    close(pointwise(x, fn=kg.expm1), np.expm1(x))
    same(pointwise(floats(0.5, 1.5, -2.5, 8388609), fn=kg.round), [0, 2, -2, 8388609])


@trap
def no_finite_number_stands_in_for_minus_infinity():
    close(softmax(floats(-100000, -100001)), [0.7310586, 0.2689414])
    same(reduce(floats(-inf), how=kg.max), -inf)


@trap
def f16_is_computed_in_f32():
    same(layer_norm(np.array([300, -300, 300, -300], f16)), [1, -1, 1, -1], f16)
    same(reduce(np.ones(4096, f16)), 4096, f16)


@trap
def f16_rounds_to_nearest():
    same(pointwise(floats(1.0007, 2051, 65520), fn=lambda x: x.astype(kg.f16)), [1.0009766, 2052, inf], f16)


@trap
def variance_far_from_zero():
    close(layer_norm(floats(10000, 10001, 10002, 10003))[0], -1.341635)


@trap
def argmax_ties():
    for x, first in ((floats(1, 5, 5, 2), 1), (floats(1, nan, 9, nan), 1), (np.ones(1000, f32), 0)):
        same(reduce(x, how=kg.argmax), first, i32)


# The oracle takes seconds over 70,000 rounds, and has no driver to cut them short.
@pytest.mark.parametrize("name", [name for name in TRAPS if THOROUGH or "long_loop" not in name])
def test_on_the_oracle(name):
    with kg.device("cpu"):
        TRAPS[name]()


@pytest.mark.parametrize(("name", "api", "profile"), spread(TRAPS, GPUS, each=2))
def test_on_a_driver(name, api, profile):
    with open_device(api, profile):
        TRAPS[name]()


@pytest.mark.parametrize("name", SMALL)
def test_in_the_simulator(name):
    with from_backend(SimulatorBackend(tensor_core_target())):
        TRAPS[name]()


@pytest.mark.parametrize("width", [4, 8, 16, 32, 64, 128])
@pytest.mark.parametrize("features", [(), ("subgroups",)])
def test_no_subgroup_width_is_assumed(width, features):
    """The compiler is told only the narrowest width that there may be."""
    plain = PROFILES["webgpu"]
    limits = dataclasses.replace(plain.limits, subgroup_width=4 if features else None)
    with from_backend(SimulatorBackend(dataclasses.replace(plain, limits=limits, features=frozenset(features)), width)):
        same(reduce(np.arange(256, dtype=i32)), 32640)


def test_a_grid_is_folded_to_fit_any_limit():
    """The schedules above need few workgroups, so here the limit comes down to them."""
    plain = PROFILES["webgpu"]
    x = np.arange(3 * 65537, dtype=i32).reshape(-1, 3)
    with from_backend(
        SimulatorBackend(dataclasses.replace(plain, limits=dataclasses.replace(plain.limits, max_groups=61)))
    ):
        same(reduce(x, axis=1), x.sum(1))
        same(pointwise(x.ravel(), fn=lambda x: x + 1), x.ravel() + 1)


@pytest.mark.parametrize("profile", PROFILES)
def test_more_large_tensors_than_bindings(profile):
    """Too large to be packed into one binding, which is made small here."""

    @kg.kernel
    def total(*terms):
        (i,) = kg.axes(1)
        summed = sum([term[i] for term in terms])
        return summed.order(i), kg.max(summed * terms[0][i], over=i)

    plain = PROFILES[profile]
    limits = dataclasses.replace(plain.limits, max_binding_bytes=4096)
    terms = np.arange(12_000, dtype=i32).reshape(12, 1000)
    with from_backend(SimulatorBackend(dataclasses.replace(plain, limits=limits))):
        summed, peak = total(*(term.copy() for term in terms))
    same(summed, terms.sum(0))
    same(peak, (terms.sum(0) * terms[0]).max())


def test_a_gather_from_more_than_the_bindings_hold_is_refused_by_name():
    @kg.kernel
    def gather(table, ids):
        (i,) = kg.axes(1)
        return table[ids[i]].order(i)

    with pytest.raises(kg.DeviceError, match="4 storage bindings of 128 MiB"):
        kg.compile(gather, f"f32[{2**28 - 1}], i32[N]", profile="vulkan1.3")

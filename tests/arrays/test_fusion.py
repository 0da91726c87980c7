"""Chains of pointwise ops run as one dispatch, and give what they would have given one by one."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.arrays import deferred
from kgen.ops import chains
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target


class Counting(SimulatorBackend):
    launches = builds = 0

    def launch(self, *args):
        self.launches += 1
        super().launch(*args)

    def build(self, shader):
        self.builds += 1
        return super().build(shader)


@pytest.fixture
def backend():
    counting = Counting(tensor_core_target())
    with from_backend(counting):
        yield counting


def values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(1, 2, shape).astype(dtype)


def eight(a, b, c, scale):
    return abs(-(a * scale + b) / c - a) * b + 1


def test_a_chain_is_one_dispatch_and_compiles_once(backend):
    hosts = values(5, 7), values(7), values(5, 1)
    arrays = [kg.asarray(x) for x in hosts]
    for count, scale in enumerate([2.0, 1.0, -0.5]):
        result = eight(*arrays, scale)
        assert (backend.launches, result.shape, result.dtype) == (count, (5, 7), kg.f32)
        kg.eval(result)
        assert (backend.launches, backend.builds) == (count + 1, 1)
        np.testing.assert_allclose(result.numpy(), eight(*hosts, scale), rtol=1e-6)
    assert backend.launches == 3


@pytest.mark.parametrize("name", ["sum", "max", "argmin", "var", "mean"])
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_a_reduction_joins_the_chain(backend, name, axis):
    a, b = values(4, 1, 6), values(6)
    got = getattr(kg.asarray(a) * kg.asarray(b) - 2, name)(axis, keepdims=True)
    assert backend.launches == 1
    np.testing.assert_allclose(got.numpy(), getattr(a * b - 2, name)(axis, keepdims=True), rtol=1e-5, atol=1e-6)


def test_an_update_joins_the_chain(backend):
    p, g = kg.asarray([1.0, 2.0]), kg.asarray([4.0, 16.0])
    p -= 0.5 * ops.sqrt(g)
    assert (backend.launches, p.tolist()) == (1, [0, 0])


def test_gradients_flow_through_a_chain_in_one_dispatch(backend):
    a, b = kg.asarray([1.0, 2.0], requires_grad=True), kg.asarray([3.0, 4.0], requires_grad=True)
    product = a * b
    (product * product + a).backward(kg.asarray([1.0, 1.0]))
    assert (backend.launches, a.grad.tolist(), b.grad.tolist()) == (2, [19, 65], [6, 32])


@kg.kernel
def clear(x):
    x[*kg.axes(x.ndim)] = 0


@pytest.mark.parametrize("write", [clear, lambda x: x.__iadd__(x * 3), lambda x: x[::-1].__setitem__([0], 9.0)])
def test_deferred_work_sees_its_inputs_as_they_were(write, plain_gpu):
    for _ in range(2):
        x = kg.asarray([1.0, 2.0])
        y = x * 2
        z = y + x[::-1]
        write(y)
        write(x)
        assert z.tolist() == [4, 5]


def test_errors_come_at_the_line_of_the_op(backend):
    x, small = kg.asarray(values(3)) + 1, kg.asarray([1], kg.u8) + 1
    with pytest.raises(kg.ShapeError, match=r"(?s)do not broadcast.*test_fusion.py.*x \* x\[:2\]"):
        x * x[:2]
    with pytest.raises(kg.CompileError, match=r"(?s)test_fusion.py.*x << 1"):
        x << 1
    with pytest.raises(kg.ShapeError, match=r"(?s)cannot hold.*small \+ 2"):
        small + 2**40
    with pytest.raises(kg.DeviceError, match="is on"):
        x + kg.asarray(values(3), device="cpu")
    with pytest.raises(kg.ShapeError, match="takes arrays"):
        kg.eval("x")


def test_chains_are_bounded_in_length(backend):
    x = kg.asarray([0.0])
    for _ in range(10 * chains.MOST_OPS):
        x = -x
    assert (x.tolist(), backend.launches, backend.builds) == ([0], 10, 1)


def test_a_value_that_is_used_twice_counts_once(backend):
    x = kg.asarray([1.0]) * 1.0
    for _ in range(20):
        x = x + x
    assert (x.tolist(), backend.launches) == ([2**20], 1)


def test_chains_are_bounded_in_bindings_and_numbers(gpu):
    assert sum(kg.asarray([float(n)]) for n in range(12)).tolist() == [66]
    assert functools.reduce(lambda x, n: x + float(n), range(40), kg.asarray([0.0])).tolist() == [780]


def test_deferred_arrays_are_bounded_in_number():
    x = kg.asarray([1], device="cpu")
    kept = [x + n for n in range(1100)]
    assert len(deferred._waiting) <= 1024
    assert [kept[n].item() for n in (0, 1099)] == [1, 1100]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_narrow_types_round_at_each_op(dtype, plain_gpu):
    a, b = (values(64) * 50).astype(dtype), (values(1, 64) * 7).astype(dtype)

    def chain(a, b):
        return (a * b + a) * b - a * a

    assert np.array_equal(chain(kg.asarray(a), kg.asarray(b)).numpy(), chain(a, b))


STEPS = [
    ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum, ops.floor_divide, ops.less, ops.logical_xor,
    lambda a, _: a * 3, lambda a, _: a - 0.1, lambda a, _: ops.tanh(a), lambda a, _: a.astype(kg.f16),
    lambda a, _: a + np.float16(2), lambda a, b: ops.where(a, 1, 2.5) * b, lambda a, b: ops.where(a > b, 100, 7),
    lambda a, _: a.astype(kg.i8), lambda a, _: a.T, lambda a, _: a.sum(0, keepdims=True),
    lambda a, _: a.max(1)[:, None],
]  # fmt: skip


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4)), min_size=2, max_size=10))
def test_fused_and_unfused_results_are_the_same(program):
    def run(is_fused):
        hosts = (values(3, 3) * 40, values(3, 1) * 9, values(1, 3) * 100, values(3, 3) - 1.5)
        made = [kg.asarray(x, t, "cpu") for x, t in zip(hosts, (kg.i8, kg.bf16, kg.u8, kg.f16), strict=True)]
        for step, a, b in program:
            try:
                made.append(step(made[-a], made[-b]))
            except kg.Error as error:
                return error.message
            kg.eval(() if is_fused else made[-1])
        return [(x.dtype, x.shape, repr(x.numpy().astype(np.float64).tolist())) for x in made[::-1]]

    assert run(True) == run(False)

"""The seams between deferred work, capture, gradients, pickling and NumPy."""

import copy
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
from conftest import open_device

import kgen as kg
from kgen import nn, ops


@pytest.fixture(autouse=True)
def _on_the_oracle():
    with kg.device("cpu"):
        yield


def floats(*values, **keywords):
    return kg.asarray(np.array(values, np.float32), **keywords)


def in_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_recording_leaves_out_the_deferred_work_of_other_threads(name):
    device = open_device(name)
    source, doubles = floats(1, device=device), []

    @kg.capture
    def step(x):
        in_another_thread(lambda: doubles.append(source * 2))
        return x + 1

    expected = []
    for n in range(5):
        assert step(floats(n, device=device)).item() == n + 1
        expected += [2 * source.item()] * (len(doubles) - len(expected))
        source += 1
    assert [double.item() for double in doubles] == expected
    assert step.cache_info().recordings == 1


def test_another_threads_replay_leaves_a_recordings_deferred_work_alone():
    other, zero = kg.capture(lambda z: z + 1), floats(0)

    @kg.capture
    def step(x):
        double = x * 2
        in_another_thread(lambda: other(zero))
        return double.cumsum()

    assert [step(floats(n)).item() for n in range(4)] == [0, 2, 4, 6]
    assert step.cache_info() == (3, 1)


def rounded(x):
    (i,) = kg.axes(1)
    return kg.round(x[i]).order(i)


def straight_through(gradient, result, x):
    return gradient


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_copied_kernel_keeps_its_backward_rule(duplicate, is_local):
    def local(x):
        return rounded(x)

    def rule(gradient, result, x):
        (i,) = kg.axes(1)
        return gradient[i].order(i)

    kernel = kg.kernel(local if is_local else rounded)
    kernel.backward(kg.kernel(rule) if is_local else straight_through)
    x = floats(0.2, 1.7, requires_grad=True)
    duplicate(kernel)(x).backward(floats(3, 4))
    assert x.grad.tolist() == [3, 4]


def test_a_pickled_frozen_parameter_stays_a_parameter():
    layer = nn.Linear(2, 1)
    layer.weight.requires_grad = False
    clone = pickle.loads(pickle.dumps(layer))
    assert {name: p.requires_grad for name, p in clone.named_parameters()} == {"weight": False, "bias": True}
    assert clone.weight.tolist() == layer.weight.tolist()


@kg.capture
def captured_by_name(x):
    return x * 2


def test_a_captured_function_pickles_and_a_copy_follows_its_own_module():
    assert pickle.loads(pickle.dumps(captured_by_name)) is captured_by_name
    layer = nn.Linear(1, 1, bias=False)
    layer.fast = kg.capture(layer.forward)
    before = layer.fast(floats(1)).item()
    for clone in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        clone.load_state_dict({"weight": np.float32([[5]])})
        assert (clone.fast(floats(1)).item(), layer.fast(floats(1)).item()) == (5, before)


@pytest.mark.parametrize("use", [ops.mean, kg.asarray, lambda items: floats(1, 2) * [items], kg.kernel(rounded)])
def test_a_list_of_tracked_arrays_does_not_lose_their_gradients_in_silence(use):
    w = floats(1, 2, requires_grad=True)
    with pytest.raises(kg.ShapeError, match="gradients would be lost"):
        use([w[0], w[1]])
    assert ops.mean([w[0].detach(), 4.0]) == 2.5


def test_an_in_place_operator_writes_to_a_numpy_array():
    total = alias = np.ones(2, np.float32)
    total += floats(1, 2)
    assert total is alias
    assert alias.tolist() == [2, 3]


def test_numpy_operands_on_the_left_keep_the_device_and_the_gradient():
    w = floats(1, 2, requires_grad=True)
    (np.float32([3, 5]) @ (np.float64(2) * w)).backward()
    assert w.grad.tolist() == [6, 10]
    assert (np.float64(1.5) < w).tolist() == [False, True]
    assert type(np.exp(w)) is np.ndarray
    with pytest.raises(TypeError):
        np.add.at(w, [0], 1)


def test_a_dtype_equals_numpys():
    pairs = [(kg.f32, np.float32), (kg.bf16, ml_dtypes.bfloat16), (kg.u8, np.uint8), (kg.i8, np.int8), (kg.bool, bool)]
    for ours, _ in pairs:
        for other, theirs in pairs:
            assert (ours == theirs) == (theirs == ours) == (ours == np.dtype(theirs)) == (ours is other)
    assert kg.f32 != np.float64
    assert (kg.asarray([1], float).dtype, kg.asarray([1], int).dtype) == (kg.f32, kg.i32)


def test_no_grad_covers_a_generator_and_not_its_caller():
    w = floats(1, requires_grad=True)

    @kg.no_grad()
    def multiples():
        factor = 1
        while factor := (yield w * factor):
            pass

    stream = multiples()
    first, between, second = next(stream), w * 2, stream.send(3)
    stream.close()
    assert [x.requires_grad for x in (first, between, second, w * 2)] == [False, True, False, True]
    assert second.item() == 3


@pytest.mark.parametrize("mistake", [lambda x: x.reshape(3), lambda x: x[2], lambda x: x[0, 0], lambda x: x.backward()])
def test_an_arrays_own_errors_point_at_the_caller(mistake):
    with pytest.raises(kg.Error) as caught:
        mistake(floats(1, 2))
    assert (caught.value.at.file, caught.value.at.line) == (__file__, mistake.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.argsort(x, kind="stable"),
        lambda m, x: m.sort(x, stable=True),
        lambda m, x: m.einsum("i,j", x, x, optimize=True),
        lambda m, x: m.ones_like(x, shape=(2, 1)),
        lambda m, x: m.arange(stop=3),
        lambda m, x: divmod(x, 2),
        lambda m, x: (round(x[0]), round(x[1], 1), x.itemsize),
    ],
)
def test_numpys_spellings(call):
    host = np.float32([2.75, -1.5, 2.75])
    np.testing.assert_array_equal(call(ops, kg.asarray(host)), call(np, host))


def test_what_a_captured_function_writes_does_not_lose_its_gradient_in_silence():
    w = floats(3, requires_grad=True)

    @kg.capture
    def fill(out):
        out[...] = w * w

    outs = [floats(0) for _ in range(3)]
    for out in outs:
        fill(out)
    assert fill.cache_info() == (2, 1)
    for out in outs:
        assert out.item() == 9
        with pytest.raises(kg.CompileError, match="fill is captured"):
            (out + w).backward()


@pytest.mark.parametrize(("low", "high", "slopes"), [(0, 2, [0, 1, 1, 0]), (0, None, [0, 1, 1, 1])])
def test_an_element_on_a_bound_of_clip_keeps_its_gradient(low, high, slopes):
    x = floats(-1, 0, 2, 3, requires_grad=True)
    ops.clip(x, low, high).sum().backward()
    assert x.grad.tolist() == slopes


def test_the_deviation_of_equal_elements_has_a_zero_gradient():
    x = kg.asarray(np.float32([[2, 2], [1, 3]]), requires_grad=True)
    x.std(1).sum().backward()
    assert x.grad.tolist() == [[0, 0], [-0.5, 0.5]]


def test_std_exports_with_named_extents(tmp_path):
    kg.compile(ops.std, "f32[M, N]", constants={"axis": 1, "ddof": 1}).save(tmp_path)
    with open_device("wgpu"):
        program = kg.load_program(tmp_path / "std.json")
        for shape in (2, 3), (3, 70):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            np.testing.assert_allclose(program(x), x.std(1, ddof=1), rtol=1e-5)

"""Gradients as a user meets them: histories, rules, refusals, and what the derived kernels compile to."""

import copy
import dataclasses
import gc
import pickle
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import kgen as kg
from examples import kernels as examples
from kgen import ops
from kgen.cli import main
from kgen.compiler.frontend import TensorArgument, trace
from kgen.compiler.gradients import differentiate
from kgen.compiler.pipeline import compile_plan
from kgen.ir.nodes import walk
from kgen.ir.plan import Fact
from kgen.ops import attention_gradients, convolution
from kgen.runtime.simulator import tensor_core_target
from tests.support.devices import GPUS, open_device
from tests.support.differences import check
from tests.support.spread import spread

pytestmark = pytest.mark.usefixtures("on_the_oracle")


def leaf(values, dtype=kg.f32):
    return kg.asarray(np.asarray(values), dtype, requires_grad=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def gradient(function, values, dtype=kg.f32):
    x = leaf(values, dtype)
    function(x).sum().backward()
    return x.grad.numpy()


def test_gradients_add_up_and_can_be_set():
    x = leaf([1, 2])
    assert x.grad is None
    (x * x).sum().backward()
    (3 * x).backward(np.array([1, 10], np.float32))
    assert x.grad.tolist() == [5, 34]
    x.grad = [1, 1]
    x.sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert not x.grad.requires_grad
    x.grad = None
    assert x.grad is None
    with pytest.raises(kg.ShapeError, match=r"shape \(3,\) does not fit"):
        x.grad = [1, 2, 3]


def test_leaves_never_share_a_gradient_with_each_other_or_the_seed():
    a, b, seed = leaf([1, 2]), leaf([3, 4]), kg.asarray([1.0, 2.0])
    for _ in range(2):
        a.reshape(2, 1).backward(seed.reshape(2, 1))
        ops.stack([a, b]).backward(ops.broadcast_to(seed, (2, 2)))
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([4, 8], [2, 4], [1, 2])


def test_no_grad_and_detach_cut_the_flow():
    x = leaf([2, 3])
    with kg.no_grad():
        twice, part = x * 2, x[:1]
    assert not (twice.requires_grad or part.requires_grad)
    assert not x.detach()[1:].requires_grad
    assert not (x > 0).astype(kg.f32).sum().requires_grad
    (twice * x + x.detach() * x + (x * 5).detach()).sum().backward()
    assert x.grad.tolist() == [6, 9]
    with pytest.raises(kg.ShapeError, match="does not require a gradient"):
        twice.sum().backward()


def test_no_grad_holds_for_one_thread():
    x, seen = leaf([1]), []
    with kg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert seen == [True]


def test_a_frozen_array_gets_no_gradient():
    x, w = leaf([1, 2]), leaf([3, 4])
    before = x * w
    w.requires_grad = False
    (before + x * w).sum().backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([6, 8], [1, 2])
    with pytest.raises(kg.ShapeError, match="only on an array that was made with it"):
        kg.asarray([1.0]).requires_grad = True


def test_bad_requests_are_refused():
    with pytest.raises(kg.ShapeError, match="only floats"):
        kg.asarray([1, 2], requires_grad=True)
    with pytest.raises(kg.ShapeError, match="needs a gradient to start from"):
        (leaf([1, 2]) * 2).backward()


def test_copies_of_a_leaf_are_leaves():
    x = leaf([1, 2])
    for other in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), kg.asarray(x, requires_grad=True):
        other.sum().backward()
        assert other.grad.tolist() == [1, 1]
    assert x.grad is None


@pytest.mark.driver
def test_gradients_cross_devices_and_types():
    x = leaf([1, 2])
    (kg.asarray(x, kg.f16, open_device("vulkan")) ** 2).sum().backward()
    assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([2, 4], kg.f32, x.device)


def test_a_second_pass_needs_the_graph_kept():
    x = leaf([3])
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(kg.ShapeError, match="retain_graph"):
        loss.backward()
    assert x.grad.tolist() == [12]


def test_overwriting_what_backward_needs_raises():
    x, scale = leaf([[1, 2]]), kg.asarray([[3.0, 4.0]])
    loss = (x * scale).sum()
    scale[0, 1:] = 0
    with pytest.raises(kg.ShapeError, match="has been overwritten"):
        loss.backward()
    assert x.grad is None


def test_overwriting_what_it_does_not_need_is_fine():
    x, shift = leaf([1, 2]), kg.asarray([3.0, 4.0])
    loss = (x + shift).sum()
    shift += 1
    loss.backward()
    assert x.grad.tolist() == [1, 1]


def test_a_leaf_is_updated_only_without_recording():
    x = leaf([1, 2])
    with pytest.raises(kg.ShapeError, match="no_grad"):
        x -= 1
    with kg.no_grad():
        x -= 1
    assert (x.tolist(), x.requires_grad) == ([0, 1], True)


def written_in_place(x, xp):
    y = x * 1
    row = y[1]
    y[:, ::2] *= x[:, 1::2]
    y += y[::-1] * 1
    y[0, 1] = 7
    y[[2, 0], [0, 3]] = x[0, :2]
    out = xp.zeros((2, 4), np.float32)
    out[1] = row
    out[:, :1] -= x[2, 2]
    return xp.concatenate([out, y * y])


def test_writes_through_views_are_followed():
    x, weights = normal(3, 4).astype(np.float64), normal(5, 4)
    steps = 1e-6 * np.eye(12).reshape(12, 3, 4)

    class Wide:
        concatenate, zeros = np.concatenate, lambda shape, _: np.zeros(shape)

    want = [((written_in_place(x + h, Wide) - written_in_place(x - h, Wide)) * weights).sum() / 2e-6 for h in steps]
    got = gradient(lambda x: written_in_place(x, ops) * weights, x)
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-4, atol=1e-4)


def test_histories_are_freed_without_the_collector():
    gc.disable()
    try:
        x = leaf(normal(1, 1, 2, 2))
        hidden = ops.attention(x @ x, x, x)
        loss, storage = (hidden @ x).sum(), weakref.ref(hidden._stored())
        del hidden
        assert storage()
        del loss
        assert not storage()
    finally:
        gc.enable()


def test_ties_go_to_the_lowest_index_of_a_reduction_and_are_shared_by_maximum():
    assert gradient(lambda x: x.max(1), [[1, 5, 5], [2, 2, 2]]).tolist() == [[0, 1, 0], [1, 0, 0]]
    assert gradient(ops.min, [[3, 1], [1, 1]]).tolist() == [[0, 1], [0, 0]]
    assert gradient(lambda x: ops.maximum(x, 0.0), [-1, 0, 1]).tolist() == [0, 0.5, 1]


def test_products_with_zeros():
    assert gradient(lambda x: x.prod(1), [[2, 3, 4], [2, 0, 4], [0, 3, 0]]).tolist() == [[12, 8, 6], [0, 8, 0], [0] * 3]
    assert gradient(ops.cumprod, [2, 0, 3, 0]).tolist() == [1, 8, 0, 0]


def test_an_arm_that_is_not_taken_gives_no_nan():
    assert gradient(lambda x: ops.where(x > 0, ops.sqrt(x), 0.0), [-1, 0, 4]).tolist() == [0, 0, 0.25]
    assert gradient(lambda x: ops.softmax(x) * kg.asarray([1.0, 1.0]), [0, -np.inf]).tolist() == [0, 0]


@kg.kernel
def strided_roots(x, w):
    i, (r, f) = kg.arange(2), kg.axes(2)
    return kg.sum(kg.sqrt(x[3 * i + r]) * w[f, r], over=r).order(f, i)


def test_an_element_that_nothing_reads_gets_zero():
    got = gradient(lambda x: strided_roots(x, np.ones((2, 2), np.float32)), [1, 1, 0, 1, 1, -1])
    assert got.tolist() == [1, 1, 0, 1, 1, 0]


@kg.kernel
def rewritten(x):
    (i,) = kg.axes(1)
    half, out = kg.arange(x.shape[0] // 2), (x[i] ** 2).order(i)
    before = out.get(i + 1)
    out[2 * half] = kg.sin(out[half])
    out[i // 2] = x[i // 2] * 3
    return out, (before * out.get(i - 1) * x.get(i + 2)).order(i), x


KERNELS = [
    (rewritten, [(9,)]),
    (examples.norm_linear, [(9, 8), (8,), (10, 8), (10,)]),
    (examples.running_share, [(2, 300)]),
]


@pytest.mark.parametrize(("case", "api", "profile"), spread(KERNELS, GPUS[::-1]))
def test_kernels_match_differences(case, api, profile):
    kernel, shapes = case
    args = [np.abs(normal(*shape)) + np.float32(0.1 * n) for n, shape in enumerate(shapes, 1)]
    assert check(kernel, args, np.random.default_rng(0), open_device(api, profile))


@pytest.mark.parametrize(("dtype", "host"), [(kg.f16, np.float16), (kg.bf16, ml_dtypes.bfloat16)])
def test_narrow_gradients_are_summed_wide_and_rounded_once(dtype, host):
    a, b = normal(3, 2).astype(host), np.abs(normal(2, 3000)).astype(host)
    got = gradient(lambda x: x @ kg.asarray(b), a, dtype)
    assert got.dtype == host
    assert np.array_equal(got, np.tile(b.astype(np.float64).sum(1).astype(host), (3, 1)))


def test_empty_arrays_have_gradients():
    assert gradient(lambda x: x[:0] * 2, [1, 2]).tolist() == [0, 0]
    assert gradient(lambda x: x @ kg.asarray(normal(2, 0)), [[1, 2]]).tolist() == [[0, 0]]
    assert gradient(lambda x: ops.softmax(x) @ kg.asarray(normal(2, 3)), normal(0, 2)).shape == (0, 2)


def scattered(ids, rows, count):
    table = leaf(np.zeros((count, rows.shape[1])))
    ops.embedding(ids, table).backward(rows)
    return table.grad.numpy()


def test_the_gradient_of_a_gather_does_not_depend_on_the_order_of_its_terms(plain_gpu):
    draw = np.random.default_rng(0)
    ids = np.minimum(draw.geometric(0.3, 4000), 11).astype(np.int32)
    rows = (draw.standard_normal((4000, 3)) * 10.0 ** draw.integers(-3, 3, (4000, 3)) * [1e-25, 1, 1e32]).astype("f")
    order, exact, bound = draw.permutation(4000), np.zeros((12, 3)), np.zeros((12, 3))
    np.add.at(exact, ids, rows.astype(np.float64))
    np.add.at(bound, ids, np.abs(rows) * 2.0**-23)
    got = scattered(ids, rows, 12)
    assert got.tobytes() == scattered(ids[order], rows[order], 12).tobytes()
    assert (np.abs(got - exact) <= bound).all()


def test_the_gradient_of_a_gather_keeps_what_is_not_finite():
    top = np.finfo(np.float32).max
    rows = np.array([[np.inf, -np.inf, np.inf, np.nan, top, top], [1, -np.inf, -np.inf, 1, top, -top / 2]], "f")
    got = scattered(np.zeros(2, np.int32), rows, 2)
    np.testing.assert_array_equal(got, [[np.inf, -np.inf, np.nan, np.nan, np.inf, top / 2], [0] * 6])


def test_a_loop_or_a_store_needs_a_rule():
    x = leaf([8, 27])
    loss = examples.cube_root(x, 30).sum()
    with pytest.raises(kg.CompileError, match=r"(?s)it has a loop.*for _ in range.*@cube_root.backward"):
        loss.backward()
    p, m = ops.zeros(2), ops.zeros(2)
    examples.momentum_step(p, m, x, 0.1)
    with pytest.raises(kg.CompileError, match="stores into its argument m"):
        p.sum().backward()
    with pytest.raises(kg.CompileError, match="from the bits"):
        kg.kernel(lambda x: kg.bitcast(kg.bitcast(x[0], kg.i32) >> 1, kg.f32))(x).backward()
    assert x.grad is None


def test_a_loop_that_no_gradient_crosses_needs_none():
    @kg.kernel
    def scaled(x, y):
        (i,) = kg.axes(1)
        return (x[i] * examples.cube_root(y, 30)[i]).order(i)

    np.testing.assert_allclose(gradient(lambda x: scaled(x, np.array([8, 27], "f")), [1, 1]), [2, 3], rtol=1e-6)


@kg.kernel
def root_backward(grad, root, x, steps):
    (i,) = kg.axes(1)
    return (grad[i] / (3 * root[i] ** 2)).order(i)


@pytest.mark.parametrize("rule", [root_backward, lambda grad, root, x, steps: (grad / (3 * root**2), None)])
def test_a_rule_is_a_kernel_or_a_function(rule):
    kernel = kg.kernel(examples.cube_root)
    assert kernel.backward(rule) is rule
    np.testing.assert_allclose(gradient(lambda x: kernel(x, 30), [8, 27]), [1 / 12, 1 / 27], rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (lambda grad, *_: None, "no gradient for x"),
        (lambda grad, *_: grad[:1], r"shape \(1,\) for x"),
        (lambda grad, *_: [grad] * 3, "3 gradients for 2 arguments"),
    ],
)
def test_a_wrong_rule_is_refused(rule, text):
    kernel = kg.kernel(examples.cube_root)
    kernel.backward(rule)
    with pytest.raises(kg.ShapeError, match=text):
        gradient(lambda x: kernel(x, 30), [8, 27])


def test_a_rule_is_not_lost_by_inlining():
    rounded = kg.kernel(lambda x: kg.round(x[0]))
    rounded.backward(lambda grad, *_: grad.reshape(1))
    assert gradient(rounded, [0.3]).tolist() == [1]
    with pytest.raises(kg.CompileError, match="whose rule cannot be inlined"):
        gradient(kg.kernel(lambda x: rounded(x)[()] * 2), [0.3])


def test_the_command_exports_backward_kernels(tmp_path, capsys):
    x, w, grad, gpu = normal(2, 3, 7, 6), normal(4, 3, 3, 2), normal(2, 4, 4, 4), open_device("wgpu")
    arguments = ["compile", examples.__file__, "--grad", "-o", str(tmp_path), "--kernel"]
    assert main([*arguments, "conv2d", "--set", "stride=2", "--set", "pad=1"]) == 0
    backward, leaves = kg.load_program(tmp_path / "conv2d_backward.json", gpu), [leaf(x), leaf(w)]
    examples.conv2d(*leaves, stride=2, pad=1).backward(grad)
    for got, source in zip(backward(x, w, grad), leaves, strict=True):
        np.testing.assert_allclose(got, source.grad.numpy(), atol=1e-5)
    with pytest.raises(kg.ShapeError, match="dimension 2 of grad is 3, but that of its result is 4"):
        backward(x, w, grad[:, :, 1:])
    assert main([*arguments, "attention"]) == 1
    assert "it has a loop" in capsys.readouterr().err


@pytest.mark.parametrize("rule", [root_backward, lambda grad, root, x, steps: (grad / (3 * root**2), None)])
def test_a_rule_is_exported_in_place_of_a_derived_kernel(rule, tmp_path):
    kernel = kg.kernel(examples.cube_root)
    kernel.backward(rule)
    kg.compile(kernel, "f32[N], i32", grad=True).save(tmp_path)
    backward = kg.load_program(tmp_path / "cube_root_backward.json", open_device("wgpu"))
    np.testing.assert_allclose(backward(*np.array([[1, 1], [2, 3], [8, 27]], "f"), 30), [1 / 12, 1 / 27], rtol=1e-6)


def test_a_rule_for_stores_sees_the_old_values():
    @kg.kernel
    def scale(y, x, *, power):
        (i,) = kg.axes(1)
        y[i] = y[i] * x[i] ** power

    @scale.backward
    def _(grad, y, x, *, power):
        return grad * x**power, grad * y * power * x ** (power - 1)

    def function(x):
        y = x * 1
        scale(y[1:], x[:-1], power=2)
        return y

    assert gradient(function, [2, 3, 5]).tolist() == [1 + 12, 4 + 30, 9]


def test_a_captured_step_replays_its_backward_pass(plain_gpu):
    w, ids = leaf(np.ones((3, 2))), kg.asarray([2, 0, 2])

    @kg.capture
    def step(scale):
        w.grad = None
        loss = (ops.embedding(ids, w) * scale)[:, 1:].sum()
        loss.backward()
        with kg.no_grad():
            w[...] -= w.grad
        return loss.detach()

    losses = [step(float(n)).item() for n in range(1, 6)]
    assert losses == [3, -4, -36, -108, -235]
    assert step.cache_info().replays >= 3


def planned(kernel, shapes, dtypes, wanted=None, **constants):
    """The plan of a kernel, or of its backward kernel, on a large GPU with matrix units."""
    names, target = kernel._parameters.names(len(shapes)), tensor_core_target()
    extents = {f"{name}.shape{d}": n for name, shape in zip(names, shapes, strict=True) for d, n in enumerate(shape)}
    arguments = [TensorArgument(*x) for x in zip(names, dtypes, map(len, shapes), strict=True)]
    function = trace(kernel, arguments, constants, extents).function
    if wanted:
        extents |= {f"grad.shape{d}": extent.evaluate(extents) for d, extent in enumerate(function.returns[0].shape)}
        function = differentiate(function, wanted, [0])
    target = dataclasses.replace(target, limits=dataclasses.replace(target.limits, compute_units=132))
    plan = compile_plan(function, {name: Fact(n, n, n) for name, n in extents.items()}, target)
    return plan, max(tensor.size.evaluate(extents) for tensor in plan.tensors)


@pytest.mark.parametrize(
    ("kernel", "shapes", "constants"),
    [
        (examples.matmul, [(4096, 1024), (1024, 2048)], {}),
        (examples.conv2d, [(32, 64, 56, 56), (128, 64, 3, 3)], {"pad": 1}),
        (convolution._conv, [(32, 64, 56, 56), (64, 64, 3, 3)], {"rank": 2, "stride": 2, "padding": 1}),
        (convolution._conv, [(32, 64, 56, 56), (64, 32, 3, 3)], {"rank": 2, "dilation": 2, "groups": 2}),
        (convolution._conv_transpose, [(32, 64, 28, 28), (64, 32, 4, 4)], {"rank": 2, "stride": 2}),
    ],
)
def test_the_gradients_of_a_product_are_products_on_matrix_units(kernel, shapes, constants):
    plan, largest = planned(kernel, shapes, [kg.f16] * 2, [0, 1], **constants)
    assert sum("f16 matrices" in str(dispatch.schedule) for dispatch in plan.dispatches()) == 2
    assert {node.attrs["mode"] for node in walk(plan.function.body) if node.op == "store"} == {"set"}
    others = [t for t in plan.tensors if not t.name.startswith(("packed_", "sum_parts"))]
    assert max(t.size.literal for t in others) == np.prod(shapes[0])
    # A split sum keeps the parts of the filter's gradient, a few for each compute unit.
    parts = [t.size.literal / np.prod(shapes[1]) for t in plan.tensors if t.name.startswith("sum_parts")]
    assert max(parts, default=0) <= 8 * 132
    # A repacked operand gains only its border.
    assert largest <= 32 * 128 * 58 * 58


@pytest.mark.parametrize("constants", [{}, {"of_values": False}, {"of_values": True}])
def test_the_gradients_of_attention_store_no_scores(constants):
    kernel = attention_gradients._key_gradient if constants else attention_gradients._query_gradient
    full, rows, settings = (4, 16, 2048, 64), (4, 16, 2048), {"causal": True, "scale": None, "sharing": 1}
    types = [kg.f16, kg.f32, kg.f32, kg.f16, kg.f16, kg.f16]
    plan, largest = planned(kernel, [full, rows, rows, full, full, full], types, mask_bits=0, **settings, **constants)
    assert ["f16 matrices" in str(dispatch.schedule) for dispatch in plan.dispatches()] == [True]
    assert largest == np.prod(full)


@pytest.mark.parametrize("use", [ops.mean, kg.asarray, lambda items: ops.ones(2) * [items], examples.softmax])
def test_a_list_of_tracked_arrays_does_not_lose_their_gradients_in_silence(use):
    w = leaf([1, 2])
    with pytest.raises(kg.ShapeError, match="gradients would be lost"):
        use([w[0], w[1]])
    assert ops.mean([w[0].detach(), 4.0]) == 2.5


def test_numpy_operands_on_the_left_keep_the_device_and_the_gradient():
    w = leaf([1, 2])
    (np.float32([3, 5]) @ (np.float64(2) * w)).backward()
    assert w.grad.tolist() == [6, 10]
    assert (np.float64(1.5) < w).tolist() == [False, True]
    assert type(np.exp(w.detach())) is np.ndarray
    with pytest.raises(TypeError):
        np.add.at(w, [0], 1)


def test_no_grad_covers_a_generator_and_not_its_caller():
    w = leaf([1])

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


def test_what_a_captured_function_writes_does_not_lose_its_gradient_in_silence():
    w = leaf([3])

    @kg.capture
    def fill(out):
        out[...] = w * w

    outs = [kg.asarray([0], kg.f32) for _ in range(3)]
    for out in outs:
        fill(out)
    assert fill.cache_info() == (2, 1)
    for out in outs:
        assert out.item() == 9
        with pytest.raises(kg.CompileError, match="fill is captured"):
            (out + w).backward()


@pytest.mark.parametrize(("low", "high", "slopes"), [(0, 2, [0, 1, 1, 0]), (0, None, [0, 1, 1, 1])])
def test_an_element_on_a_bound_of_clip_keeps_its_gradient(low, high, slopes):
    x = leaf([-1, 0, 2, 3])
    ops.clip(x, low, high).sum().backward()
    assert x.grad.tolist() == slopes


def test_the_deviation_of_equal_elements_has_a_zero_gradient():
    x = kg.asarray(np.float32([[2, 2], [1, 3]]), requires_grad=True)
    x.std(1).sum().backward()
    assert x.grad.tolist() == [[0, 0], [-0.5, 0.5]]

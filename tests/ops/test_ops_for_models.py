"""What test_op_gradients.py cannot show of the ops that models reach for: types, ties, edges, errors and export."""

import itertools
import re

import numpy as np
import pytest

import kgen as kg
from kgen import ops
from kgen.ops.resampling import resample
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support import peers
from tests.support.devices import open_device

RANDOM = np.random.default_rng(0)
X, INTEGERS = RANDOM.standard_normal((3, 6), np.float32), RANDOM.integers(-9, 9, (3, 6), np.int32)
WILD = np.float32([2, np.nan, -0.0, np.inf, 0, -np.inf, 2, np.nan])
SORTED = np.sort(WILD)


@pytest.fixture(params=["cpu", "simulator"])
def place(request):
    simulated = request.param == "simulator"
    with from_backend(SimulatorBackend(tensor_core_target())) if simulated else kg.device("cpu") as device:
        yield device


AS_IN_NUMPY = [
    "split(X, 3, 1)", "split(X, [-4, 1, 5], -1)", "split(X[:0], 2)", "repeat(INTEGERS, 0, 1)", "repeat(X > 0, [2], 0)",
    "repeat(X[0, 0], 3)", "tile(INTEGERS.astype('i1'), 2)", "tile(X[0], (2, 0))", "roll(X, (1, 1), (1, 1))",
    "roll(INTEGERS, -13, (0, 1))", "roll(X[:, :0], 2, 1)", "meshgrid(X[0], INTEGERS, indexing='ij')",
    "meshgrid(X[0], X[:, 1], sparse=True)", "meshgrid(X[0])", "dot(INTEGERS, INTEGERS[0])", "dot(X, 2)",
    "tensordot(INTEGERS, INTEGERS)", "tensordot(INTEGERS[0], INTEGERS, 0)", "tensordot(INTEGERS, INTEGERS, (0, 0))",
    "diff(X > 0)", "diff(INTEGERS, 2, 0, 1, INTEGERS[:1])", "diff(INTEGERS, prepend=0.5)", "diff(X, 5, 0)",
    "searchsorted(SORTED, WILD)", "searchsorted(SORTED, WILD.reshape(2, 4), 'right')", "searchsorted(SORTED[:0], X)",
    "searchsorted(np.int32([1, 3, 5]), 3.5)", "nan_to_num(WILD)", "nan_to_num(WILD.astype('f2'), nan=1.0)",
    "nan_to_num(INTEGERS)", "fmod(INTEGERS, 4)", "linspace(0, 10, 6)", "linspace(2, -1, 4, False)", "linspace(3, 9, 1)",
    "linspace(0, 1, 0)", "linspace(-7, 7, 10, dtype=np.int32)",
    "pad(X, [[1], [2]], constant_values=np.float32([1, 2]))",
]  # fmt: skip


@pytest.mark.parametrize("call", AS_IN_NUMPY)
def test_exactly_as_in_numpy(place, call):
    got, want = eval(f"ops.{call}"), eval(f"np.{call}")
    assert isinstance(got, list | tuple) == isinstance(want, list | tuple)
    for ours, theirs in zip(*[x if isinstance(x, list | tuple) else [x] for x in (got, want)], strict=True):
        narrowed = {"float64": np.float32, "int64": np.int32}.get(theirs.dtype.name, theirs.dtype)
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs, narrowed), strict=True)


def test_the_parts_of_a_split_are_views(place):
    x = ops.zeros(5)
    ops.chunk(x, 2)[1][...] = 1
    ops.split(x, [1])[0][...] = 2
    assert x.tolist() == [2, 0, 0, 1, 1]


@pytest.mark.parametrize("length", [8, 700])
def test_a_descending_sort_is_stable_and_has_nan_first(place, length):
    x = np.resize(WILD, length)
    order = np.argsort(np.where(np.isnan(x), -9, -x.clip(-5, 5)), kind="stable")
    values, indices = ops.sort(x, return_indices=True, descending=True)
    assert indices.tolist() == ops.argsort(x, descending=True).tolist() == order.tolist()
    assert values.tobytes() == x[order].tobytes()


def test_each_row_is_searched_in_its_own(place):
    rows = np.sort(X)
    assert ops.searchsorted(rows, X).tolist() == X.argsort().argsort().tolist()


def test_one_hot(place):
    labels = np.int64([[2, 0], [1, 2]])
    np.testing.assert_array_equal(ops.one_hot(labels), np.eye(3, dtype=np.int32)[labels], strict=True)
    np.testing.assert_array_equal(ops.one_hot(labels, 4, dtype=kg.f16), np.eye(4, dtype="f2")[labels], strict=True)
    for label in -1, 3:
        with pytest.raises(kg.BoundsError):
            ops.one_hot([label], 3)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16", "float32"])
@pytest.mark.parametrize("reduce", ["prod", "mean", "amax", "amin"])
def test_scatters_of_each_type(place, dtype, reduce):
    torch, index = peers.torch(), RANDOM.integers(0, 4, (2, 5))
    x, src = (RANDOM.integers(0 if dtype == "uint8" else -2, 3, (3, 6)).astype(dtype) for _ in range(2))
    if dtype == "float32":
        src[0, 0] = np.nan
    for include_self in True, False:
        wide = [torch.tensor(a.astype("f8" if a.dtype.kind == "f" else "i8")) for a in (x, src)]
        want = wide[0].scatter_reduce(1, torch.tensor(index), wide[1], reduce, include_self=include_self)
        got = ops.scatter(x, 1, index, src, reduce, include_self=include_self)
        np.testing.assert_allclose(got, want.numpy().astype(dtype), rtol=3e-7, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_interpolation_breaks_ties_as_pytorch_does(on_the_oracle, mode):
    torch = peers.torch()
    settings = [{"size": n} for n in range(1, 30, 3)] + [{"scale_factor": f} for f in (0.5, 0.7, 1.05, 1.5, 2.1, 3)]
    for extent, setting in itertools.product((2, 6, 14, 26), settings):
        x = np.arange(extent, dtype=np.float32).reshape(1, 1, -1)
        want = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **setting)
        np.testing.assert_allclose(
            ops.interpolate(x, mode=mode, **setting), want, atol=1e-5, err_msg=f"{extent} {setting}"
        )


def test_nearest_pixels_are_the_same_on_a_gpu(plain_gpu):
    x = np.arange(14, dtype=np.int16).reshape(1, 1, -1)
    for size in range(15, 60):
        want = np.floor(np.arange(size, dtype="f4") * (np.float32(14) / np.float32(size))).astype("i2")
        np.testing.assert_array_equal(ops.interpolate(x, size)[0, 0], want, strict=True)


@pytest.mark.parametrize(
    ("coordinates", "rounding", "want"),
    [
        ("half_pixel", "round_prefer_floor", [0, 2]),
        ("half_pixel", "round_prefer_ceil", [1, 3]),
        ("half_pixel", "ceil", [1, 3]),
        ("asymmetric", "ceil", [0, 2]),
        ("align_corners", "floor", [0, 3]),
    ],
)
def test_each_rounding_of_a_source(on_the_oracle, coordinates, rounding, want):
    assert resample(np.int32([0, 1, 2, 3]), [2], coordinates=coordinates, rounding=rounding).tolist() == want


def test_the_gradient_of_a_grid_that_lies_on_pixels_is_the_slope_to_the_right(place):
    grid = kg.asarray([[[-1.0], [0.0]]], requires_grad=True)
    ops.grid_sample(kg.asarray([[[1.0, 2.0, 7.0]]]), grid, align_corners=True).sum().backward()
    assert grid.grad.ravel().tolist() == [1, 5]


def test_instance_norm_keeps_and_uses_running_statistics(place):
    torch, x = peers.torch(), RANDOM.standard_normal((2, 3, 5), np.float32)
    ours, theirs = [np.zeros(3, "f4"), np.ones(3, "f4")], [torch.zeros(3), torch.ones(3)]
    for use_input_stats in True, False:
        want = torch.nn.functional.instance_norm(torch.tensor(x), *theirs, None, None, use_input_stats, 0.3)
        np.testing.assert_allclose(ops.instance_norm(x, *ours, None, None, use_input_stats, 0.3), want, atol=1e-5)
        np.testing.assert_allclose(ours, np.stack(theirs), atol=1e-6)


@pytest.mark.parametrize("n", [1, 2, 12, 19, 34])
def test_real_transforms_give_and_take_complex_numbers(on_the_oracle, n):
    x = RANDOM.standard_normal((20, 2), np.float32)
    spectrum = ops.rfft(x, n, 0)
    assert spectrum.dtype == np.complex64
    np.testing.assert_allclose(spectrum, np.fft.rfft(x, n, 0), atol=2e-5)
    for length in n, n + 5, max(n - 3, 1):
        np.testing.assert_allclose(ops.irfft(spectrum, length, 0), np.fft.irfft(spectrum, length, 0), atol=2e-5)


@pytest.mark.parametrize(("kind", "size", "halves"), [("Q4_K", 144, (0, 2)), ("Q6_K", 210, (208,))])
def test_k_quants_are_those_of_the_gguf_package(place, kind, size, halves):
    gguf, blocks = peers.require("gguf"), RANDOM.integers(0, 256, (5, 2, size), np.uint8)
    for at in halves:
        blocks[..., at : at + 2] = RANDOM.uniform(-0.01, 0.01, (5, 2, 1)).astype(np.float16).view(np.uint8)
    blocks, kind = blocks.reshape(5, -1), gguf.GGMLQuantizationType[kind]
    weights, x = gguf.quants.dequantize(blocks, kind), RANDOM.standard_normal((2, 512), np.float32)
    np.testing.assert_array_equal(ops.dequantize_gguf(blocks, kind), weights, strict=True)
    error = np.abs(ops.matmul_gguf(x, blocks, kind) - x.astype("f8") @ weights.T)
    assert (error <= 514 * 2.0**-23 * (np.abs(x) @ np.abs(weights.T))).all()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 4, kg.i8), (-(2**31), 2**31, kg.i32), (5, 2**32, kg.u32), (2**40, 2**40 + 9, kg.i64)],
)
def test_random_integers_are_the_top_of_a_wide_product(on_the_oracle, low, high, dtype):
    words = ops.random.bits((50, 2), seed=3).tolist()
    want = [low + ((upper << 32 | lower) * (high - low) >> 64) for upper, lower in words]
    assert ops.random.randint(low, high, 50, dtype=dtype, seed=3).tolist() == want


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (2, True)])
def test_categories_are_drawn_in_proportion_to_their_weights(place, count, replacement):
    rows, shares = 3000, np.array([0, 0.1, 0, 0.3, 0.6, 0])
    drawn = ops.random.multinomial(np.tile(np.float32(7 * shares), (rows, 1)), count, replacement, seed=0)
    want = shares
    if count == 2:
        want = np.outer(shares, shares) if replacement else np.outer(shares / (1 - shares), shares) * (1 - np.eye(6))
    found = np.zeros_like(want)
    np.add.at(found, tuple(drawn.T), 1 / rows)
    assert (np.abs(found - want) <= 4 * np.sqrt(want * (1 - want) / rows)).all()


@pytest.mark.parametrize(
    ("weights", "count", "replacement"),
    [([1, -1, 2], 1, False), ([1, np.nan], 3, True), ([1, np.inf], 2, False), ([0, 0], 1, False), ([0, 1], 2, False)],
)
def test_weights_that_give_no_distribution_are_refused(place, weights, count, replacement):
    with pytest.raises(kg.Error, match="weights must be finite and not negative"):
        ops.random.multinomial(np.float32([np.ones(len(weights)), weights]), count, replacement)


IMAGE, INDEX = np.zeros((1, 4, 5, 5), np.float32), np.zeros((3, 6), np.int32)
BAD_OPTIONS = {
    "split(X, 0)": "must be at least 1",
    "repeat(X, [1, -1, 1], 0)": "none negative",
    "roll(X, (1, 2, 3), (0, 1))": "shift has 3 items",
    "meshgrid(X, indexing='yx')": "indexing must be one of",
    "searchsorted(X[0], X, 'middle')": "side must be one of",
    "scatter(X, 0, INDEX, X, 'median')": "reduce must be one of",
    "interpolate(IMAGE)": "either size or scale_factor",
    "interpolate(IMAGE, 3, mode='nearest', align_corners=True)": "takes neither",
    "interpolate(IMAGE, scale_factor=-1.0)": "must be positive",
    "grid_sample(IMAGE, IMAGE[..., :2], padding_mode='wrap')": "padding_mode must be one of",
    "elu(X, '1')": "alpha must be a number",
    "elu(X, beta=1)": "beta= is not supported",
    "normalize(X, 0)": "p must be positive",
    "conv2d(IMAGE, IMAGE, stride=0)": "stride must be at least 1",
    "max_pool2d(IMAGE, 2, padding=((0, 2), 0))": "less than kernel_size",
    "adaptive_avg_pool2d(IMAGE, (1, 2, 3))": "one integer or 2",
    "random.randint(3, 3)": "from 1 to 2**32 numbers",
    "random.multinomial(X, 7)": "only 6 categories",
}
BAD_SHAPES = {
    "split(X, 4, 1)": "do not divide into 4",
    "tensordot(X, X[:, :1], (1, 1))": "do not match",
    "searchsorted(X, X[0])": "the rows of v",
    "interpolate(IMAGE, 3, mode='linear')": "and 1 more dimensions",
    "grid_sample(IMAGE, IMAGE)": "must have 2 coordinates",
    "group_norm(IMAGE, 3)": "do not divide into 3 groups",
    "pixel_shuffle(IMAGE, 3)": "no multiple of 9",
    "prelu(IMAGE, X[0])": "(1,) or (4,)",
    "glu(IMAGE)": "even extent",
    "adaptive_max_pool3d(X, 2)": "x must have 5 dimensions",
}


@pytest.mark.parametrize(("call", "message"), (BAD_OPTIONS | BAD_SHAPES).items())
def test_a_mistake_is_named(on_the_oracle, call, message):
    with pytest.raises(kg.ShapeError, match=re.escape(message)) as caught:
        eval(f"ops.{call}")
    assert isinstance(caught.value, kg.ArgumentError) == (call in BAD_OPTIONS)


def test_softplus_has_its_whole_slope_at_the_threshold(place):
    for value, beta, threshold in (20, 1.0, 20.0), (0.5, 2.0, 1.0):
        x = kg.asarray(np.float32([value]), requires_grad=True)
        ops.softplus(x, beta, threshold).sum().backward()
        np.testing.assert_allclose(x.grad.numpy(), 1 / (1 + np.exp(-threshold)), 1e-6)


def test_a_bundle_refuses_an_extent_whose_scaled_size_floats_round_down(tmp_path):
    def shrunk(x):
        return ops.interpolate(x, scale_factor=0.7, mode="linear")

    assert [int(n * 0.7) for n in (10, 90, 100)] == [7, 62, 70]
    with open_device("wgpu"):
        program = kg.load_program(kg.compile(shrunk, "f32[1, 1, L]").save(tmp_path)[-1])
        for length, size in (10, 7), (89, 62), (91, 63), (100, 70):
            assert program(np.ones((1, 1, length), np.float32)).shape == (1, 1, size)
        x = np.ones((1, 1, 90), np.float32)
        with pytest.raises(kg.ShapeError, match="this bundle was compiled for"):
            program(x)
        program = kg.load_program(kg.compile(shrunk, "f32[1, 1, L]", typical={"L": 90}).save(tmp_path)[-1])
        assert program(x).shape == shrunk(x).shape == (1, 1, 62)


def resized(x):
    doubled = ops.interpolate(x, scale_factor=2) + ops.interpolate(x, scale_factor=2.0, mode="bilinear")
    return ops.interpolate(doubled, scale_factor=0.75, mode="nearest-exact"), ops.interpolate(x, 3, mode="bicubic")


def pooled(x):
    x = ops.hardswish(ops.instance_norm(ops.group_norm(ops.pixel_shuffle(x, 2), 1)))
    return ops.adaptive_avg_pool2d(x, (1, 3)), ops.avg_pool2d(x, 2), ops.adaptive_max_pool2d(x, 2)


def sampled(x):
    return (ops.grid_sample(x, x.transpose(0, 2, 3, 1)[..., :2]),)


def rearranged(x):
    a, b = ops.split(ops.tile(ops.roll(x, 1, 2), (1, 2)), 2, 3)
    steps = ops.linspace(0, 1, x.shape[3], device=x.device) + ops.arange(x.shape[3], device=x.device)
    return ops.diff(ops.repeat(a * b + steps, 2, 2), axis=2), ops.pad(x, [(0, 0)] * 3 + [(0, x.shape[2])])


def indexed(x):
    order = ops.argsort(x, descending=True)
    return ops.scatter(x, 3, order // 2, x, "max"), ops.searchsorted(ops.sort(x), x), ops.one_hot(order % 3, 3)


def contracted(x):
    return ops.tensordot(x, x, ([1, 2], [1, 2])), ops.normalize(ops.glu(x, 1))


def drawn_and_transformed(x):
    weights = ops.relu6(x) + 1
    draws = ops.random.multinomial(weights, 1, seed=1), ops.random.multinomial(weights, 3, True, seed=2)
    return *draws, ops.random.randint(5, size=x.shape, seed=3, device=x.device), ops.irfft(ops.rfft(x, axis=1), axis=1)


PROGRAMS = [drawn_and_transformed, resized, pooled, sampled, rearranged, indexed, contracted]


def assert_as_when_eager(run, program, shapes):
    for shape in shapes:
        x = RANDOM.standard_normal(shape, np.float32)
        got = run(x)
        for ours, want in zip(
            got if isinstance(got, tuple) else [got], program(kg.asarray(x, device="cpu")), strict=True
        ):
            np.testing.assert_allclose(np.asarray(ours), want.numpy(), atol=3e-5, strict=True)


@pytest.mark.driver
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_bundle_takes_every_size(tmp_path, program):
    with open_device("wgpu") as device:
        kg.compile(program, "f32[B, 4, H, W]", typical={"B": 2, "H": 6, "W": 8}).save(tmp_path)
        assert_as_when_eager(kg.load_program(tmp_path, device=device), program, [(2, 4, 3, 5), (1, 4, 7, 2)])


@pytest.mark.parametrize("program", PROGRAMS)
def test_under_capture(on_the_oracle, program):
    captured = kg.capture(program)
    assert_as_when_eager(lambda x: captured(kg.asarray(x)), program, [(2, 4, 3, 5)] * 4)
    assert captured.cache_info().replays

"""The results and the gradients of every op that has one are PyTorch's."""

import contextlib
import functools
import inspect
import re

import numpy as np
import pytest

import kgen as kg
from kgen import ops
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support import peers
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH, spread

RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(0, 5, (3, 4)).astype(np.int32), np.array([1, 4, -100, 0], np.int32)
KEEP = RANDOM.random((5, 7)) < 0.6
KEEP[1] = False
QUANTS = RANDOM.integers(-127, 128, (3, 32)).astype(np.int8)
ORDER = np.argsort(RANDOM.random((3, 5)))[:, :4].astype(np.int32)
WHOLE, WILD = np.arange(-6, 7, dtype=np.float32), np.float32([0, np.nan, np.inf, -np.inf])


class Positive(tuple):
    """The shape of an input between 0.2 and 0.9."""


def same(text, *shapes):
    return text, text, shapes


def like(ours, theirs, *shapes):
    return ours, theirs, shapes


def named(name, arguments, *shapes, module="T"):
    return like(f"ops.{name}({arguments})", f"{module}.{name}({arguments})", *shapes)


def layer(name, arguments, *shapes):
    return named(name, arguments, *shapes, module="F")


M, P, IMAGE, HEADS = (3, 4), Positive((3, 4)), (2, 4, 7, 6), ((2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3))
UNARY = "abs sign floor ceil round exp exp2 expm1 sin cos tanh sigmoid erf erfc negative positive square"
KINKED = "relu6 leaky_relu elu hardtanh hardsigmoid hardswish logsigmoid hardshrink softshrink"
MODES = "nearest nearest-exact bilinear bicubic area"
CASES = [
    *(named(name, "a", M) for name in UNARY.split()),
    *(named(name, "a", P) for name in ("sqrt", "rsqrt", "log", "log2", "log1p", "tan", "reciprocal")),
    *(named(name, "a, b", M, (4,)) for name in ("add", "subtract", "multiply", "minimum", "maximum", "atan2")),
    *(named(name, "a, b", (3, 1), P) for name in ("divide", "remainder")),
    like("ops.power(a, b)", "a**b", P, M),
    like("ops.floor_divide(a, b) + a", "(a / b).floor() + a", M, P),
    same("a**2 + a**3 + abs(a) ** 0.5 + a**-1 + a**0 + 2.5**a + abs(a) ** 1.7", M),
    named("maximum", "a, a * 1", M),
    named("clip", "a, -0.5, 0.7", M),
    named("where", "a > 0, a, b", M, (3, 1)),
    named("masked_fill", "a, a > 0.3, 2.0", M),
    *(layer(name, "a", M) for name in ("relu", "silu", "gelu")),
    layer("gelu", "a, approximate='tanh'", M),
    layer("softplus", "a * 9, 2.0", M),
    *(named(name, "a, (0, 2)", (2, 3, 4)) for name in ("sum", "mean", "logsumexp")),
    named("prod", "a * (a > -1), 1", (6, 4)),
    like("ops.max(a, 1), ops.min(a)", "a.amax(1), a.amin()", M),
    like("ops.max(ops.round(a) + 0 * a + (a - a.detach()), 1)", "T.max(T.round(a) + (a - a.detach()), 1)[0]", (6, 9)),
    like("ops.var(a, 1), ops.std(a, 0, ddof=1)", "a.var(1, correction=0), a.std(0)", M),
    named("cumsum", "a, 0", M),
    named("cumprod", "a * (a > -1), 1", (4, 7)),
    like("ops.sort(a, 0)", "T.sort(a, 0)[0]", M),
    like("ops.topk(a, 3)[0]", "T.topk(a, 3)[0]", (2, 9)),
    like("ops.topk(a, 2)[0]", "T.topk(a, 2)[0]", (1, 600)),
    like(
        "ops.reshape(a.T, (2, 6)), ops.flip(a, 1), a[1:, ::-2]", "a.T.reshape(2, 6), a.flip(1), a.flip(1)[1:, ::2]", M
    ),
    like(
        "ops.transpose(a, (1, 2, 0)), ops.permute_dims(a, (2, 1, 0))",
        "a.permute(1, 2, 0), a.permute(2, 1, 0)",
        (2, 3, 4),
    ),
    like("ops.squeeze(ops.expand_dims(a, 1))", "a", M),
    *(named(name, "a, 0, 2", (2, 3, 4)) for name in ("swapaxes", "moveaxis")),
    named("broadcast_to", "a[:, 1:2], (2, 3, 5)", M),
    like("ops.ascontiguousarray(a.T), ops.astype(a, kg.f32)", "a.T, a", M),
    named("concatenate", "[a, b, a * 2], 1", M, (3, 2)),
    named("stack", "[a, b], 1", M, M),
    like("ops.pad(a, ((1, 2), (0, 3)))", "F.pad(a, (0, 3, 1, 2))", M),
    like("ops.pad(a, ((0, 0), (2, 3)), 'reflect')", "F.pad(a, (2, 3), 'reflect')", M),
    like("ops.pad(a, ((0, 0), (2, 3)), 'edge')", "F.pad(a, (2, 3), 'replicate')", M),
    *(named(name, "a, 1", M) for name in ("tril", "triu")),
    named("matmul", "a, b", (9, 10), (10, 11)),
    named("matmul", "a, b", (2, 1, 3, 4), (3, 4, 5)),
    same("a @ b, b @ b", M, (4,)),
    like("ops.gemm(a, b, c, 2.0, 0.5, trans_b=True)", "2 * a @ b.T + 0.5 * c", M, (5, 4), (1, 5)),
    layer("linear", "a, b, c", (2, 5, 9), (8, 9), (8,)),
    named("einsum", "'ij,jk,kl->li', a, b, c", M, (4, 5), (5, 2)),
    named("einsum", "'iij,j->i', a, b", (3, 3, 4), (4,)),
    layer("conv1d", "a, b, c, 3, 2", (2, 3, 11), (4, 3, 2), (4,)),
    layer("conv2d", "a, b, c, 1, 1", (1, 8, 5, 4), (8, 8, 3, 3), (8,)),
    layer("conv2d", "a, b, None, 2, 1", (2, 8, 7, 6), (4, 8, 3, 3)),
    layer("conv2d", "a, b, c, (2, 1), (1, 2), (3, 2), 2", IMAGE, (6, 2, 2, 3), (6,)),
    layer("conv2d", "a, b, None, 2, 0, 1, 4", IMAGE, (4, 1, 1, 1)),
    layer("conv3d", "a, b, None, 1, 'same'", (1, 2, 3, 4, 3), (2, 2, 3, 1, 3)),
    layer("conv_transpose2d", "a, b, c, 2, 1, 1, 2", (2, 4, 3, 4), (4, 3, 3, 2), (6,)),
    layer("conv_transpose2d", "a, b, None, 2, 1, 0, 1, 2", (1, 2, 3, 4), (2, 3, 3, 2)),
    layer("unfold", "a, (2, 3), 2, 1, 2", IMAGE),
    layer("fold", "a, (4, 5), 2, 1, 1, 2", (2, 8, 9)),
    layer("max_pool2d", "a, 2", IMAGE),
    layer("max_pool2d", "a - a.detach() + (a > 0), 3, 2, 1", IMAGE),
    layer("avg_pool2d", "a, 3, 2, 1, True, False", IMAGE),
    like("ops.attention(a, b, c)", "attend(a, b, c)", *HEADS),
    like("ops.attention(a, b, c, causal=True)", "attend(a, b, c, is_causal=True)", (1, 4, 9, 4), *[(1, 2, 8, 4)] * 2),
    like("ops.attention(a, b, c, KEEP, scale=0.3)", "attend(a, b, c, KEEP, scale=0.3)", *HEADS),
    like("ops.attention(a, b, c, d)", "attend(a, b, c, d)", *HEADS, (2, 1, 7)),
    like(
        "ops.attention(a, b, c, d, True)", "attend(a, b, c, d + future)", (1, 4, 5, 4), *[(1, 2, 7, 4)] * 2, (4, 5, 7)
    ),
    like(
        "ops.rope(a, b, c)", "T.cat([a[:, :2] * b - a[:, 2:] * c, a[:, :2] * c + a[:, 2:] * b], 1)", M, (3, 2), (3, 2)
    ),
    like(
        "ops.rope(a, interleaved=True)",
        "T.view_as_real(T.view_as_complex(a.reshape(3, 2, 2)) * T.exp(1j * T.tensor([[0, 0], [1, 0.01], [2, 0.02]]))).reshape(3, 4)",  # noqa: E501
        M,
    ),
    *(layer(name, "a * 3, 1", (2, 5, 3)) for name in ("softmax", "log_softmax")),
    like("ops.layer_norm(a, b, c)", "F.layer_norm(a, (4,), b, c)", (2, 3, 4), (4,), (4,)),
    like("ops.rms_norm(a, b)", "F.rms_norm(a, (4,), b, 1e-6)", M, (4,)),
    layer("batch_norm", "a, b.detach() * 0, b.detach() * 0, b, c, True", IMAGE, (4,), (4,)),
    layer("batch_norm", "a, c.detach(), b.detach(), b, c", IMAGE, Positive((4,)), (4,)),
    like("ops.take(a, IDS - 2, 1)", "a[:, IDS - 2]", (2, 5)),
    same("a[IDS, IDS % 2], a[a > 0]", (5, 2)),
    like("ops.take_along_axis(a, IDS, 1)", "T.gather(a, 1, IDS)", (3, 5)),
    layer("embedding", "IDS, a", (6, 3)),
    named("scatter_add", "a, 1, IDS, b", (3, 5), M),
    like("ops.scatter_add(a, 1, IDS, b, deterministic=True)", "T.scatter_add(a, 1, IDS, b)", (3, 5), M),
    like("ops.matmul_q8(a, QUANTS, b)", "a @ (QUANTS * b).T", (2, 32), (3, 1)),
    like("ops.dequantize_q8(kg.asarray(QUANTS), a)", "QUANTS * a", (3, 1)),
    like("ops.fft(a)", "T.view_as_real(T.fft.fft(T.view_as_complex(a)))", (2, 32, 2)),
    like("ops.ifft(a)", "T.view_as_real(T.fft.ifft(T.view_as_complex(a)))", (6, 2)),
    layer("mse_loss", "a, b", M, M),
    layer("huber_loss", "a, b, reduction='none'", M, M),
    layer("kl_div", "a, b, reduction='batchmean'", M, P),
    layer("binary_cross_entropy_with_logits", "a, b", M, P),
    layer("cross_entropy", "a, LABELS", (4, 5)),
    layer("cross_entropy", "a, LABELS, b.detach(), label_smoothing=0.1", (4, 5), Positive((5,))),
    layer("cross_entropy", "a, b, reduction='sum'", M, P),
    *(named(name, "a", P) for name in ("asin", "acos", "atanh", "log10", "lgamma", "erfinv")),
    *(named(name, "a * 2", M) for name in ("atan", "sinh", "cosh", "asinh", "trunc")),
    named("acosh", "a + 1", P),
    *(named(name, "a, b", M, (4,)) for name in ("hypot", "copysign", "fmod")),
    named("nan_to_num", "a + WILD, nan=2.0, posinf=3.0, neginf=-4.0", M),
    # Whole numbers meet each kink.
    *(layer(name, "a * 3", (40,)) for name in ("selu", "mish", "logsigmoid", "softsign", "hardswish")),
    *(layer(name, "a - a.detach() + WHOLE", (13,)) for name in KINKED.split()),
    *(layer(name, "a * 2, 0.7", M) for name in ("leaky_relu", "elu", "celu", "hardshrink", "softshrink")),
    layer("hardtanh", "a, -0.2, 0.5", M),
    layer("threshold", "a, 0.1, -7.0", M),
    layer("prelu", "a, b", IMAGE, (4,)),
    layer("prelu", "a, b", (5,), (1,)),
    layer("glu", "a, 1", (2, 6, 3)),
    like("ops.split(a, [1, 3, 9], 1)", "a.tensor_split([1, 3, 9], 1)", (2, 5)),
    named("chunk", "a, 3, -1", (2, 7)),
    like("ops.repeat(a, 3, 0), ops.repeat(a, 2)", "a.repeat_interleave(3, 0), a.repeat_interleave(2)", M),
    like("ops.repeat(a, [2, 0, 1], 0)", "a.repeat_interleave(T.tensor([2, 0, 1]), 0)", M),
    named("tile", "a, (2, 1, 3)", M),
    named("roll", "a, (2, -9), (0, 2)", (3, 2, 4)),
    named("roll", "a, 5", M),
    named("meshgrid", "a, b, c, indexing='xy'", (2,), (3,), (4,)),
    like("ops.dot(a, b), ops.outer(a, c)", "T.einsum('ij,kjl->ikl', a, b), a.ravel().outer(c)", M, (2, 4, 5), (2,)),
    named("tensordot", "a, b, ([2, 0], [0, 1])", (2, 3, 4), (4, 2, 5)),
    named("diff", "a, 2, 1, b", M, (3, 1)),
    like("ops.pad(a, (1, 2), constant_values=b)", "T.cat([b[:1], a, b[1:], b[1:]])", (3,), (2,)),
    like("ops.scatter(a, 1, ORDER, b)", "a.scatter(1, ORDER, b)", (3, 5), M),
    like("ops.scatter(a, 1, IDS[:2], 7.0)", "a.scatter(1, IDS[:2], 7.0)", (3, 5)),
    *(
        like(f"ops.scatter({call})", f"T.scatter_reduce({call})", (3, 5), M)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for call in (f"a, 1, IDS, b, '{how}'", f"a, 1, IDS, b, '{how}', include_self=False")
    ),
    layer("conv_transpose1d", "a, b, c, 3, 1, 2", (2, 3, 5), (3, 2, 4), (2,)),
    layer("conv_transpose3d", "a, b, None, (2, 1, 2), (1, 0, 0)", (2, 3, 2, 3), (2, 2, 3, 2, 2)),
    like("ops.conv1d(a, b, None, 2, [(0, 3)])", "F.conv1d(F.pad(a, (0, 3)), b, None, 2)", (2, 3, 7), (2, 3, 3)),
    like("ops.conv_transpose1d(a, b, None, 2, [(1, 2)])", "F.conv_transpose1d(a, b, None, 2)[..., 1:-2]", M, (3, 2, 4)),
    layer("max_pool1d", "a, 3, 2, 1, 2, True, return_indices=True", (2, 3, 11)),
    layer("max_pool3d", "a, (2, 3, 2), None, (1, 1, 0), return_indices=True", (2, 4, 5, 4)),
    like("ops.max_pool1d(a, 3, 2, [(0, 2)])", "F.max_pool1d(F.pad(a, (0, 2), value=-1e9), 3, 2)", (2, 7)),
    layer("avg_pool1d", "a, 3, 2, 1, True", (2, 3, 8)),
    layer("avg_pool3d", "a, 2, (1, 2, 2), 1, False, False", (1, 2, 3, 4, 5)),
    like(
        "ops.avg_pool1d(a, 2, 1, [(2, 0)], False, False, dilation=2)",
        "T.cat([a[:, :2], (a[:, 2:] + a[:, :-2]) / 2], 1)",
        (2, 6),
    ),
    *(layer(f"adaptive_{kind}_pool1d", "a, 7", (2, 5)) for kind in ("avg", "max")),
    *(layer(f"adaptive_{kind}_pool3d", "a, (1, None, 2)", (1, 2, 3, 4, 6)) for kind in ("avg", "max")),
    layer("adaptive_avg_pool2d", "a, (3, 4)", IMAGE),
    layer("adaptive_max_pool2d", "a, (4, 3), return_indices=True", IMAGE),
    layer("group_norm", "a, 2, b, c", IMAGE, (4,), (4,)),
    layer("group_norm", "a, 2", (3, 8)),
    layer("instance_norm", "a, weight=b, bias=c", IMAGE, (4,), (4,)),
    *(layer("normalize", f"a, {p}, 0", M) for p in ("1.0", "2.0", "2.5", "float('inf')")),
    layer("pixel_shuffle", "a, 2", (2, 8, 3, 2)),
    layer("pixel_unshuffle", "a, 3", (2, 6, 3)),
    *(layer("interpolate", f"a, (9, 4), mode='{mode}'", IMAGE) for mode in MODES.split()),
    layer("interpolate", "a, scale_factor=(2, 3)", IMAGE),
    layer("interpolate", "a, scale_factor=1.7, mode='linear'", (2, 3, 5)),
    layer("interpolate", "a, (4, 1, 7), mode='trilinear', align_corners=True", (1, 2, 3, 4, 5)),
    layer("interpolate", "a, (3, 8), mode='bicubic', antialias=True", (1, 2, 13, 6)),
    layer("interpolate", "a, scale_factor=0.4, mode='bilinear', antialias=True", (1, 2, 13, 6)),
    *(
        layer("grid_sample", f"a, b * 1.5, '{mode}', '{padding}', {aligned}", (2, 2, 4, 5), (2, 3, 4, 2))
        for mode in ("bilinear", "bicubic")
        for padding, aligned in (("zeros", False), ("border", True), ("reflection", False), ("reflection", True))
    ),
    layer("grid_sample", "a, b.detach(), 'nearest', 'border', False", (2, 2, 4, 5), (2, 3, 4, 2)),
    layer("grid_sample", "a, b, align_corners=True", (1, 2, 3, 4, 5), (1, 2, 3, 2, 3)),
    like("ops.sort(a, descending=True)", "a.sort(descending=True)[0]", M),
    like("ops.rfft(a, 6, 0), ops.rfft(a, 3)", "R(T.fft.rfft(a, 6, 0)), R(T.fft.rfft(a, 3))", M),
    like("ops.irfft(a), ops.irfft(a, 17)", "T.fft.irfft(C(a)), T.fft.irfft(C(a), 17)", (2, 5, 2)),
]
UNUSED = {("momentum", ops.instance_norm), ("base", ops.rope)}
"""Options that have no effect in the calls above."""
TESTED_ELSEWHERE = {"dropout", "matmul_gguf"}
NO_DERIVATIVE = """
    all any arange argmax argmin argsort bitcast bitwise_and bitwise_or bitwise_xor clz dequantize_gguf empty empty_like
    equal eye full full_like greater greater_equal invert isfinite isinf isnan left_shift less less_equal logical_and
    logical_not logical_or logical_xor mulhi nonzero not_equal ones ones_like popcount quantize_q8 right_shift zeros
    zeros_like ctz linspace one_hot searchsorted
"""


def gradients(text, names, leaves, weigh):
    """The gradients of a fixed random weighting of the results, and then those results."""
    results = eval(text, names | dict(zip("abcd", leaves, strict=False)))
    draw = np.random.default_rng(1)
    results = results if isinstance(results, tuple | list) else (results,)
    sum((r * weigh(draw.standard_normal(tuple(r.shape)).astype(np.float32))).sum() for r in results).backward()
    return [leaf.grad for leaf in leaves] + [result.detach() for result in results]


@functools.cache
def expected(number):
    torch, (_, text, shapes), draw = peers.torch(), CASES[number], np.random.default_rng(number)
    inputs = [draw.uniform(0.2, 0.9, s) if type(s) is Positive else draw.standard_normal(s) for s in shapes]
    inputs = [x.astype(np.float32) for x in inputs]
    names = {name: torch.tensor(globals()[name]) for name in ("KEEP", "QUANTS", "WHOLE", "WILD")}
    names |= {name: torch.tensor(globals()[name]).long() for name in ("IDS", "LABELS", "ORDER")}
    names |= {"R": torch.view_as_real, "C": torch.view_as_complex}
    names |= {"T": torch, "F": torch.nn.functional, "future": torch.full((5, 7), -np.inf).triu(1)}
    names["attend"] = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    return inputs, [None if g is None else g.numpy() for g in gradients(text, names, leaves, torch.tensor)]


def check(number, device):
    inputs, wanted = expected(number)
    with device:
        leaves = [kg.asarray(x, requires_grad=True) for x in inputs]
        found = gradients(CASES[number][0], dict(globals()), leaves, kg.asarray)
    for got, want in zip(found, wanted, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert got.shape == want.shape
            np.testing.assert_allclose(got.numpy(), want, rtol=0, atol=2e-5 * np.abs(want).max(initial=1e-3))


def label(value):
    return CASES[value][0] if isinstance(value, int) else str(value)


@functools.cache
def simulator():
    return from_backend(SimulatorBackend(tensor_core_target()))


@pytest.mark.parametrize("number", range(len(CASES)), ids=label)
def test_on_the_oracle(number):
    check(number, kg.device("cpu"))


@pytest.mark.parametrize("number", range(0, len(CASES), 1 if THOROUGH else 3), ids=label)
def test_in_the_simulator(number):
    check(number, simulator())


@pytest.mark.parametrize(
    ("number", "api", "profile"), spread(range(1, len(CASES), 1 if THOROUGH else 9), GPUS), ids=label
)
def test_on_drivers(number, api, profile):
    check(number, open_device(api, profile))


@pytest.mark.parametrize(
    ("text", "dtype", "shapes"),
    [
        ("ops.conv2d(a, b, None, 2, 1)", kg.f16, [(2, 16, 9, 8), (16, 16, 3, 3)]),
        ("ops.attention(a, b, c, causal=True)", kg.f16, [(1, 2, 70, 16), (1, 1, 90, 16), (1, 1, 90, 32)]),
        ("ops.attention(a, b, c, d)", kg.f32, [(1, 1, 40, 16), (1, 1, 70, 16), (1, 1, 70, 8), (40, 70)]),
        ("ops.cumprod(1 + a / 200)", kg.f32, [(17000,)]),
        ("ops.layer_norm(a, b)", kg.bf16, [(300, 20), (20,)]),
    ],
)
def test_tiled_and_split_backward_kernels_give_what_the_oracle_does(text, dtype, shapes):
    found = []
    for device in kg.device("cpu"), simulator():
        draw = np.random.default_rng(0)
        with device:
            leaves = [kg.asarray(draw.standard_normal(shape), dtype, requires_grad=True) for shape in shapes]
            found.append([g.numpy().astype(np.float32) for g in gradients(text, dict(globals()), leaves, kg.asarray)])
    tolerance = {kg.f32: 1e-4, kg.f16: 3e-3, kg.bf16: 1e-2}[dtype]
    for want, got in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def test_no_argument_takes_a_tracked_array_for_a_number(on_the_oracle):
    """Puts one in the place of each number that an op is called with above, or has as a default."""
    calls, tried = {}, 0

    class Spy:
        def __getattr__(self, name):
            return lambda *args, **keywords: noted(getattr(ops, name), args, keywords)

    def noted(op, args, keywords):
        bound = inspect.signature(op).bind(*args, **keywords)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if type(value) in (int, float) or value is None:
                calls.setdefault((op, name), bound)
        return op(*args, **keywords)

    for text, _, shapes in CASES:
        eval(text, globals() | {"ops": Spy()} | dict(zip("abcd", map(ops.ones, shapes), strict=False)))
    for (op, name), bound in calls.items():
        if name in ("align_corners", "recompute_scale_factor", "stable") or (name, op) in UNUSED:
            continue
        number, tried = kg.asarray(0.5, requires_grad=True), tried + 1
        changed = inspect.BoundArguments(bound.signature, bound.arguments | {name: number})
        with contextlib.suppress(kg.Error):
            result = op(*changed.args, **changed.kwargs)
            assert (result[0] if isinstance(result, tuple | list) else result).requires_grad, (op, name)
    assert tried > 150


def test_every_op_is_accounted_for():
    tested = {name for ours, _, _ in CASES for name in re.findall(r"ops\.(\w+)", ours)}
    every = {name for name in ops.__all__ if not inspect.ismodule(getattr(ops, name))}
    assert every - tested - TESTED_ELSEWHERE == set(NO_DERIVATIVE.split())


def test_dropout_passes_gradients_where_it_passes_values():
    x = kg.asarray(np.ones(500, np.float32), device="cpu", requires_grad=True)
    y = ops.dropout(x, 0.25)
    y.sum().backward()
    assert np.array_equal(x.grad.numpy(), y.numpy())
    assert set(y.numpy()) == {0, np.float32(4 / 3)}


def test_a_product_with_gguf_blocks_has_a_gradient_for_its_input():
    scales = np.full((3, 1), 0.5, np.float16).view(np.uint8)
    x = kg.asarray(np.ones((2, 32), np.float32), device="cpu", requires_grad=True)
    ops.matmul_gguf(x, np.concatenate([scales, QUANTS.view(np.uint8)], 1), "Q8_0").sum().backward()
    assert np.array_equal(x.grad.numpy(), np.tile(0.5 * QUANTS.sum(0), (2, 1)))

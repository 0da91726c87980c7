"""ONNX's operators in terms of kgen.ops. Attributes arrive as keywords, and inputs that are left out as None.

Data arrives as `kg.Array`s, and every result must come from an op. `host` reads the inputs that only give settings.
"""

import functools
import math

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

import kgen as kg
from kgen import ops


class LeftOut(Exception):
    """The case needs something that no op offers."""


def unless(condition, what):
    if not condition:
        raise LeftOut(what)


def host(x, default=None):
    return default if x is None else x.numpy().tolist()


def numpy_type(code):
    dtype = tensor_dtype_to_np_dtype(code)
    unless(dtype.name in TYPES, "a type that kgen lacks")
    return np.dtype(np.int32) if dtype == np.int64 else dtype


TYPES = {"float32", "float16", "bfloat16", "int64", "int32", "uint32", "int16", "uint16", "int8", "uint8", "bool"}
_SAME = (
    "Abs Add Ceil Cos Equal Erf Exp Expm1 Floor Greater IsNaN=isnan Less Log Log1p Reciprocal Relu Round Sigmoid Sign "
    "Sin Softplus Sqrt Tan Tanh Where MatMul Sub=subtract Mul=multiply Neg=negative And=logical_and Or=logical_or "
    "Xor=logical_xor Not=logical_not GreaterOrEqual=greater_equal LessOrEqual=less_equal BitwiseAnd=bitwise_and "
    "BitwiseOr=bitwise_or BitwiseXor=bitwise_xor BitwiseNot=invert Clip Gelu Softmax LogSoftmax=log_softmax"
)
OPERATORS = {name.split("=")[0]: getattr(ops, name.split("=")[-1].lower()) for name in _SAME.split()}
OPERATORS |= {
    "Pow": lambda a, b: ops.astype(ops.power(a, ops.astype(b, kg.f32) if a.dtype.kind == "f" else b), a.dtype),
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
    "Sum": lambda *xs: functools.reduce(ops.add, xs),
    "BitShift": lambda a, b, direction: (ops.left_shift if direction == "LEFT" else ops.right_shift)(a, b),
    "BitCast": lambda x, to: ops.bitcast(x, numpy_type(to)),
    "Cast": lambda x, to, **_: ops.astype(x, numpy_type(to)),
    "CastLike": lambda x, like, **_: ops.astype(x, like.dtype),
    "Swish": lambda x, alpha: ops.silu(alpha * x) / alpha,
    "Range": lambda start, stop, step: ops.arange(host(start), host(stop), host(step), start.dtype),
    "ConstantOfShape": lambda shape, value: ops.full(host(shape), value.item(), value.dtype),
    "EyeLike": lambda x, k=0, dtype=0: ops.eye(*x.shape, k, numpy_type(dtype) if dtype else x.dtype),
    "Flatten": lambda x, axis=1: ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Transpose": lambda x, perm=None: ops.transpose(x, perm),
    "Squeeze": lambda x, axes=None: ops.squeeze(x, host(axes)),
    "Unsqueeze": lambda x, axes: ops.expand_dims(x, host(axes)),
    "Expand": lambda x, shape: ops.broadcast_to(x, np.broadcast_shapes(x.shape, host(shape))),
    "Concat": lambda *xs, axis: ops.concatenate(xs, axis),
    "Trilu": lambda x, k=None, upper=1: (ops.triu if upper else ops.tril)(x, host(k, 0)),
    "Gather": lambda x, indices, axis=0: ops.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: ops.take_along_axis(x, indices, axis),
    "NonZero": lambda x: ops.stack(ops.nonzero(x)),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: ops.topk(x, host(k)[0], axis, largest, sorted),
    "Einsum": lambda *xs, equation: ops.einsum(equation, *xs),
    "GlobalAveragePool": lambda x: ops.mean(x, range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda x: ops.max(x, range(2, x.ndim), keepdims=True),
}


def operator(function):
    OPERATORS[function.__name__] = function


@operator
def Gemm(a, b, c=None, alpha=1, beta=1, transA=0, transB=0):
    """Beyond two dimensions, `a` is a stack of rows."""
    if a.ndim == 2:
        return ops.gemm(a, b, c, alpha, beta, transA, transB)
    a = ops.swapaxes(a, -1, -2) if transA else a
    out = alpha * ops.linear(a, b if transB else b.T)
    return out if c is None else out + beta * c


@operator
def Div(a, b):
    """ONNX truncates integer quotients."""
    return ops.divide(a, b) if a.dtype.kind == "f" else abs(a) // abs(b) * ops.sign(a) * ops.sign(b)


@operator
def Mod(a, b, fmod=0):
    unless(not fmod, "C's fmod")
    return ops.remainder(a, b)


@operator
def IsInf(x, detect_negative=1, detect_positive=1):
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator
def Reshape(x, shape, allowzero=0):
    return ops.reshape(x, [n if n or allowzero else x.shape[d] for d, n in enumerate(host(shape))])


def _sliced(x, slices):
    """`slices` pairs axes with what to keep of them."""
    wanted = {axis % x.ndim: part for axis, part in slices}
    return x[tuple(wanted.get(axis, slice(None)) for axis in range(x.ndim))]


@operator
def Slice(x, starts, ends, axes=None, steps=None):
    parts = map(slice, host(starts), host(ends), host(steps, [1] * len(starts)))
    return _sliced(x, zip(host(axes, range(len(starts))), parts, strict=True))


@operator
def Pad(x, pads, value=None, axes=None, mode="constant"):
    unless(min(host(pads)) >= 0, "negative padding")
    widths = np.zeros((x.ndim, 2), int)
    widths[host(axes, slice(None))] = np.reshape(host(pads), (2, -1)).T
    return ops.pad(x, widths.tolist(), mode, constant_values=host(value, 0))


def _reduction(op, x, axes=None, keepdims=1, noop_with_empty_axes=0):
    along = tuple(host(axes, [])) or (() if noop_with_empty_axes else None)
    unless(x.size or op not in (ops.max, ops.min), "the extreme of nothing, which raises as in NumPy")
    return op(x, along, keepdims=bool(keepdims))


def _extreme_index(op, x, axis=0, keepdims=1, select_last_index=0):
    found = op(ops.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _running(op, identity, x, axis, exclusive=0, reverse=0):
    axis = host(axis) % x.ndim
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        widths = [(d == axis, 0) for d in range(x.ndim)]
        x = _sliced(ops.pad(x, np.int32(widths).tolist(), constant_values=identity), [(axis, slice(-1))])
    return ops.flip(op(x, axis), axis) if reverse else op(x, axis)


for _name in "Sum", "Mean", "Prod", "Max", "Min", "LogSumExp":
    OPERATORS[f"Reduce{_name}"] = functools.partial(_reduction, getattr(ops, _name.lower()))
OPERATORS["ArgMax"], OPERATORS["ArgMin"] = (functools.partial(_extreme_index, op) for op in (ops.argmax, ops.argmin))
OPERATORS["CumSum"] = functools.partial(_running, ops.cumsum, 0)
OPERATORS["CumProd"] = functools.partial(_running, ops.cumprod, 1)


@operator
def ScatterElements(x, indices, updates, axis=0, reduction="none"):
    unless(reduction == "add", "a scatter that does not add")
    return ops.scatter_add(x, axis, indices, updates)


def _pads(image, size, strides, dilations, pads, auto_pad):
    """A pair for each spatial dimension."""
    if not auto_pad.startswith("SAME"):
        return np.reshape(pads or [0] * 2 * len(image), (2, -1)).T.tolist()
    each = zip(image, size, strides, dilations, strict=True)
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in each]
    return [[t // 2, t - t // 2][:: 1 if auto_pad == "SAME_UPPER" else -1] for t in totals]


def _is_even(pads, size=None):
    """Whether an op's own `padding` can say this. A pool's is at most half of its window."""
    return all(a == b and (size is None or 2 * a <= size[n]) for n, (a, b) in enumerate(pads))


@operator
def Conv(x, w, bias=None, *, strides=None, dilations=None, pads=None, auto_pad="", group=1, kernel_shape=None):
    strides, dilations = (given or [1] * (x.ndim - 2) for given in (strides, dilations))
    pads = _pads(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    x, padding = (x, [a for a, _ in pads]) if _is_even(pads) else (ops.pad(x, [(0, 0), (0, 0), *pads]), 0)
    return getattr(ops, f"conv{x.ndim - 2}d")(x, w, bias, strides, padding, dilations, group)


def _two_dimensional(function):
    """Runs a 1-D case as a 2-D one of height 1."""

    @functools.wraps(function)
    def adapted(*inputs, **attributes):
        unless(inputs[0].ndim <= 4, "a pool, fold or transposed convolution in 3-D")
        if inputs[0].ndim == 4:
            return function(*inputs, **attributes)
        for name, value in attributes.items():
            if isinstance(value, list):
                attributes[name] = [0, value[0], 0, value[1]] if name == "pads" else [1, *value]
        results = function(*[x[:, :, None] for x in inputs], **attributes)
        return tuple(x[:, :, 0] for x in results) if isinstance(results, tuple) else results[:, :, 0]

    return adapted


@operator
@_two_dimensional
def ConvTranspose(x, w, *, strides=(1, 1), dilations=1, pads=(0,) * 4, output_padding=0, group=1, **sizing):
    out = ops.conv_transpose2d(x, w, None, strides, pads[:2], output_padding, group, dilations)
    if "output_shape" in sizing and not output_padding:
        extra = np.subtract(sizing["output_shape"], out.shape[2:])
        return ops.conv_transpose2d(x, w, None, strides, pads[:2], extra, group, dilations)
    return out[..., : x.shape[2] * strides[0], : x.shape[3] * strides[1]] if "auto_pad" in sizing else out


@operator
@_two_dimensional
def MaxPool(x, kernel_shape, strides=(1, 1), dilations=(1, 1), pads=None, auto_pad="", ceil_mode=0, storage_order=0):
    pads = _pads(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if not _is_even(pads, kernel_shape):
        x = ops.pad(x, [(0, 0), (0, 0), *pads], constant_values=-np.inf)
        return ops.max_pool2d(x, kernel_shape, strides, 0, dilations, ceil_mode)
    peak, index = ops.max_pool2d(x, kernel_shape, strides, [a for a, _ in pads], dilations, ceil_mode, True)
    return peak, index % x.shape[3] * x.shape[2] + index // x.shape[3] if storage_order else index


@operator
@_two_dimensional
def AveragePool(
    x, kernel_shape, strides=(1, 1), dilations=None, pads=None, auto_pad="", ceil_mode=0, count_include_pad=0
):
    unless(dilations is None, "a dilated mean pool")
    pads = _pads(x.shape[2:], kernel_shape, strides, (1, 1), pads, auto_pad)
    if _is_even(pads, kernel_shape):
        return ops.avg_pool2d(x, kernel_shape, strides, [a for a, _ in pads], ceil_mode, count_include_pad)
    total, share = (ops.avg_pool2d(ops.pad(y, [(0, 0), (0, 0), *pads]), kernel_shape, strides) for y in (x, x * 0 + 1))
    return total if count_include_pad else total / share


@operator
def Col2Im(x, image, block, dilations=1, pads=(0,) * 4, strides=1):
    unless(len(image) == 2, "a pool, fold or transposed convolution in 3-D")
    return ops.fold(x, host(image), host(block), dilations, pads[:2], strides)


def _by_heads(x, heads):
    return x if x.ndim == 4 else ops.swapaxes(x.reshape(*x.shape[:2], heads, -1), 1, 2)


def _like(x, original):
    return x if original.ndim == 4 else ops.swapaxes(x, 1, 2).reshape(*original.shape[:2], -1)


@operator
def Attention(query, k, v, mask=None, past_k=None, past_v=None, lengths=None, *, is_causal=0, scale=None, **rest):
    unless("softcap" not in rest, "attention with capped scores")
    q, (k, v) = _by_heads(query, rest.get("q_num_heads")), (_by_heads(x, rest.get("kv_num_heads")) for x in (k, v))
    shift = 0 if lengths is None else lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    if past_k is not None:
        k, v, shift = ops.concatenate([past_k, k], 2), ops.concatenate([past_v, v], 2), past_k.shape[2]
    # What `causal` cannot say goes into the mask.
    j, tests = ops.arange(k.shape[2]), []
    ahead = j - ops.arange(q.shape[2])[:, None] - shift
    causal = is_causal and lengths is None and past_k is None
    tests += [ahead <= 0] * (is_causal and not causal)
    tests += [] if lengths is None else [j < lengths.reshape(-1, 1, 1, 1)]
    tests += [side * ahead <= rest[key] for key, side in _WINDOWS if rest.get(key, -1) >= 0]
    if mask is not None:
        never = False if mask.dtype == kg.bool else -np.inf
        mask = ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])], constant_values=never)
    for test in tests:
        mask = test if mask is None else ops.where(test, mask, False if mask.dtype == kg.bool else -np.inf)
    return _like(ops.attention(q, k, v, mask, causal, scale), query), k, v


_WINDOWS = ("left_window_size", -1), ("right_window_size", 1)


@operator
def RotaryEmbedding(x, cos, sin, places=None, interleaved=0, num_heads=0, rotary_embedding_dim=0):
    cos, sin = ((table if places is None else ops.embedding(places, table))[:, None] for table in (cos, sin))
    return _like(ops.rope(_by_heads(x, num_heads), cos, sin, interleaved=interleaved), x)


def _rows(x, axis):
    return x.reshape(*x.shape[:axis], -1)


@operator
def LayerNormalization(x, weight, bias, axis=-1, epsilon=1e-5):
    out, along = ops.layer_norm(_rows(x, axis), weight.reshape(-1), bias.reshape(-1), epsilon), range(x.ndim)[axis:]
    return (
        out.reshape(x.shape),
        ops.mean(x, along, keepdims=True),
        ops.rsqrt(ops.var(x, along, keepdims=True) + epsilon),
    )


@operator
def RMSNormalization(x, weight, axis=-1, epsilon=1e-5):
    return ops.rms_norm(_rows(x, axis), weight.reshape(-1), epsilon).reshape(x.shape)


@operator
def BatchNormalization(x, weight, bias, mean, variance, epsilon=1e-5, training_mode=0):
    kept, count = 0.9 * variance, x.size // x.shape[1]
    out = ops.batch_norm(x, mean, variance, weight, bias, training_mode, 0.1, epsilon)
    # ONNX tracks the biased variance.
    return out, mean, kept + (variance - kept) * ((count - 1) / count)


@operator
def Dropout(x, p=None, training=None, seed=None, ratio=0.5):
    unless(not (host(training) and host(p)), "NumPy's own random stream")
    keeps = ops.dropout(ops.ones_like(x), host(p, ratio), host(training, False)) != 0
    return ops.dropout(x, host(p, ratio), host(training, False)), keeps


@operator
def DequantizePacked(x, format, shape, output_dtype=1):
    unless(format in ("gguf:q8_0", "gguf:q4_0"), "another GGUF format")
    return ops.astype(ops.dequantize_gguf(x, format[5:]).reshape(shape), numpy_type(output_dtype))


@operator
def DFT(x, length=None, along=None, axis=-2, inverse=0, onesided=0):
    unless(not (inverse and onesided), "the inverse of a one-sided transform")
    axis = host(along, axis) % x.ndim
    pairs = ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 2 - x.shape[-1])])
    out = (ops.ifft if inverse else ops.fft)(pairs, axis)
    return _sliced(out, [(axis, slice(x.shape[axis] // 2 + 1))]) if onesided else out


@operator
def SoftmaxCrossEntropyLoss(x, labels, weight=None, ignore_index=-100, reduction="mean"):
    return ops.cross_entropy(x, labels, weight, ignore_index, reduction), ops.log_softmax(x, 1)

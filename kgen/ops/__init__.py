"""The op library. Each op is kernels in the public language, and ordinary Python that picks among them."""

from kgen.ops import random
from kgen.ops.attending import attention, rope
from kgen.ops.contraction import einsum
from kgen.ops.convolution import conv1d, conv2d, conv3d, conv_transpose2d, fold, unfold
from kgen.ops.copies import ascontiguousarray, astype, concatenate, masked_fill, pad, stack, tril, triu
from kgen.ops.creation import arange, empty, empty_like, eye, full, full_like, ones, ones_like, zeros, zeros_like
from kgen.ops.indexing import embedding, nonzero, scatter_add, take, take_along_axis, where
from kgen.ops.losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, mse_loss
from kgen.ops.normalising import batch_norm, dropout, layer_norm, log_softmax, rms_norm, softmax
from kgen.ops.pointwise import (
    abs,
    add,
    atan2,
    bitcast,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    clz,
    cos,
    divide,
    equal,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    gelu,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    mulhi,
    multiply,
    negative,
    not_equal,
    popcount,
    positive,
    power,
    reciprocal,
    relu,
    remainder,
    right_shift,
    round,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
)
from kgen.ops.pooling import avg_pool2d, max_pool2d
from kgen.ops.products import gemm, linear, matmul
from kgen.ops.quantised import dequantize_gguf, dequantize_q8, matmul_gguf, matmul_q8, quantize_q8
from kgen.ops.reductions import all, any, argmax, argmin, logsumexp, max, mean, min, prod, std, sum, var
from kgen.ops.scans import cumprod, cumsum
from kgen.ops.sorting import argsort, sort, topk
from kgen.ops.spectral import fft, ifft
from kgen.ops.views import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from kgen.pickles import publish as _publish

__all__ = [
    "abs", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "ascontiguousarray", "astype", "atan2",
    "attention", "avg_pool2d", "batch_norm", "binary_cross_entropy_with_logits", "bitcast", "bitwise_and", "bitwise_or",
    "bitwise_xor", "broadcast_to", "ceil", "clip", "clz", "concatenate", "conv1d", "conv2d", "conv3d",
    "conv_transpose2d", "cos", "cross_entropy", "cumprod", "cumsum", "dequantize_gguf", "dequantize_q8", "divide",
    "dropout", "einsum", "embedding", "empty", "empty_like", "equal", "erf", "erfc", "exp", "exp2", "expand_dims",
    "expm1", "eye", "fft", "flip", "floor", "floor_divide", "fold", "full", "full_like", "gelu", "gemm", "greater",
    "greater_equal", "huber_loss", "ifft", "invert", "isfinite", "isinf", "isnan", "kl_div", "layer_norm", "left_shift",
    "less", "less_equal", "linear", "log", "log1p", "log2", "log_softmax", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logsumexp", "masked_fill", "matmul", "matmul_gguf", "matmul_q8", "max", "max_pool2d", "maximum",
    "mean", "min", "minimum", "moveaxis", "mse_loss", "mulhi", "multiply", "negative", "nonzero", "not_equal", "ones",
    "ones_like", "pad", "permute_dims", "popcount", "positive", "power", "prod", "quantize_q8", "random", "reciprocal",
    "relu", "remainder", "reshape", "right_shift", "rms_norm", "rope", "round", "rsqrt", "scatter_add", "sigmoid",
    "sign", "silu", "sin", "softmax", "softplus", "sort", "sqrt", "square", "squeeze", "stack", "std", "subtract",
    "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "topk", "transpose", "tril", "triu", "unfold", "var",
    "where", "zeros", "zeros_like",
]  # fmt: skip
_publish(__name__, __all__)

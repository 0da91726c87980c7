"""GPT-2's kernels, fused so that a layer takes six dispatches for one token. Most take a whole prompt too.

A `weight` is `(matrix,)` or Q8's `(quants, scales)`, with a row for each output. The residual stream `x` is f32, with a
row for each token. Every shape comes back at each step, so all are literal; the position is a scalar.
"""

import math

import kgen as kg

Weight = tuple[kg.Tensor, ...]
_Q8_BLOCK = 32


def _element(weight: Weight, n: kg.Value, k: kg.Value) -> kg.Value:
    """One element of a weight, which is scaled if the weight is quantised."""
    if len(weight) == 1:
        return weight[0][n, k]
    quants, scales = weight
    return quants[n, k] * scales[n, k // _Q8_BLOCK]


def _factor(v: kg.Value, weight: Weight, tokens: int) -> kg.Value:
    """Tensor cores need factors of f16. For one token, that rounding would buy nothing."""
    return v.astype(kg.f16 if tokens > 1 and weight[0].dtype != kg.f32 else kg.f32)


def _project(v: kg.Value, weight: Weight, n: kg.Value, k: kg.Value, tokens: int) -> kg.Value:
    """The product of `v` and a weight's rows, summed along `k`."""
    return kg.sum(_factor(v, weight, tokens) * _factor(_element(weight, n, k), weight, tokens), over=k)


def _normalised(v: kg.Value, norm: kg.Tensor, k: kg.Value, eps: float) -> kg.Value:
    """Layer norm. The rows of `norm` are its gain and its bias."""
    centred = v - kg.mean(v, over=k)
    return centred * kg.rsqrt(kg.mean(centred * centred, over=k) + eps) * norm[0, k] + norm[1, k]


def _place(t: kg.Value, position: int, tokens: int) -> kg.Value:
    """A prompt starts the sequence; a lone token is at `position`."""
    return t + (position if tokens == 1 else 0)


@kg.kernel(shapes="literal")
def embed(tokens: kg.Tensor, position: int, places: kg.Tensor, *weight: kg.Tensor) -> kg.Tensor:
    """The embedding of each token, plus that of its place."""
    t, k = kg.axes(2)
    return (_element(weight, tokens[t], k) + places[_place(t, position, tokens.shape[0]), k]).order(t, k)


@kg.kernel(shapes="literal")
def remember(
    cache: kg.Tensor, position: int, x: kg.Tensor, norm: kg.Tensor, bias: kg.Tensor, *weight: kg.Tensor, eps: float
) -> None:
    """Writes each token's query, key and value into its column of the cache."""
    (t, n, k), tokens = kg.axes(3), x.shape[0]
    projected = _project(_normalised(x[t, k], norm, k, eps), weight, n, k, tokens)
    cache[n, _place(t, position, tokens)] = projected + bias[n]


@kg.kernel(shapes="literal")
def score(cache: kg.Tensor, position: int) -> kg.Tensor:
    """One token's query against every key. `cache` is [query | key | value, head, width, position]."""
    h, d, j = kg.axes(3)
    product = kg.sum(cache[0, h, d, position].astype(kg.f32) * cache[1, h, d, j], over=d)
    return kg.where(j <= position, product / math.sqrt(cache.shape[2]), -kg.inf).order(h, j)


@kg.kernel(shapes="literal")
def attend(cache: kg.Tensor, position: int, scores: kg.Tensor) -> kg.Tensor:
    """The values, weighted by the softmax of the scores. Columns past the token hold what an older sequence left."""
    t, (h, e, j) = kg.arange(1), kg.axes(3)
    share = kg.exp(scores[h, j] - kg.max(scores[h, j], over=j))
    value = kg.where(j <= position, cache[2, h, e, j], 0)
    return kg.sum(share / kg.sum(share, over=j) * value, over=j).order(t, (h, e))


@kg.kernel(shapes="literal")
def add_projection(x: kg.Tensor, v: kg.Tensor, bias: kg.Tensor, *weight: kg.Tensor) -> kg.Tensor:
    """The residual stream `x`, plus a linear layer of `v`."""
    t, n, k = kg.axes(3)
    return (x[t, n] + _project(v[t, k], weight, n, k, x.shape[0]) + bias[n]).order(t, n)


@kg.kernel(shapes="literal")
def expand(x: kg.Tensor, norm: kg.Tensor, bias: kg.Tensor, *weight: kg.Tensor, eps: float) -> kg.Tensor:
    """Layer norm, the first product of the MLP, and GELU."""
    (t, n, k), tokens = kg.axes(3), x.shape[0]
    v = _project(_normalised(x[t, k], norm, k, eps), weight, n, k, tokens) + bias[n]
    activated = 0.5 * v * (1 + kg.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))
    return _factor(activated, weight, tokens).order(t, n)


@kg.kernel(shapes="literal")
def predict(x: kg.Tensor, position: int, norm: kg.Tensor, *weight: kg.Tensor, eps: float) -> kg.Tensor:
    """The logits that follow the token at `position`."""
    n, k = kg.axes(2)
    last = x[position if x.shape[0] > 1 else 0, k]
    return _project(_normalised(last, norm, k, eps), weight, n, k, 1).order(n)

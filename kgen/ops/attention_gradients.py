"""The backward rule of attention. Each kernel computes its tiles of weights again, from the rows' logsumexp."""

from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.ops.stretching import broadcast

Weights = Callable[[kg.Value, kg.Value], tuple[kg.Value, kg.Value]]


@kg.kernel
def _row_terms(grad: kg.Tensor, out: kg.Tensor, logsumexp: kg.Tensor) -> tuple[kg.Tensor, kg.Tensor]:
    """What each row's scores are shifted by, and its mean gradient of a weight."""
    b, h, i, e = kg.axes(4)
    # A row with nothing to attend to gets weights of 0.
    shift = kg.where(logsumexp[b, h, i] == -kg.inf, kg.inf, logsumexp[b, h, i])
    return shift.order(b, h, i), kg.sum(grad[b, h, i, e].astype(kg.f32) * out[b, h, i, e], over=e).order(b, h, i)


def _weights(
    tensors: tuple[kg.Tensor, ...], b: kg.Value, h: kg.Value, head: Any, factor: Any, stretched: int
) -> Weights:
    """For a query and a key: the weight, and the gradient of the score."""
    grad, shift, mean, q, k, v, *mask = tensors

    def at(i: kg.Value, j: kg.Value) -> tuple[kg.Value, kg.Value]:
        d, e = kg.axes(2)
        score = kg.sum(q[b, head, i, d] * k[b, h, j, d], over=d).astype(kg.f32) * factor
        if mask:
            given = broadcast(mask[0], (b, head, i, j), stretched)
            score = kg.where(given, score, -kg.inf) if given.dtype == kg.bool else score + given
        weight = kg.exp(score - shift[b, head, i])
        return weight, weight * (kg.sum(grad[b, head, i, e] * v[b, h, j, e], over=e) - mean[b, head, i])

    return at


def _factor(q: kg.Tensor, scale: float | None) -> Any:
    return max(q.shape[3], 1) ** -0.5 if scale is None else scale


@kg.kernel
def _query_gradient(*tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, stretched: int) -> kg.Tensor:
    q, k = tensors[3:5]
    (b, h, i, d), g = kg.axes(4), kg.arange(sharing)
    head, heads = (h, h) if sharing == 1 else (h * sharing + g, (h, g))
    weights = _weights(tensors, b, h, head, _factor(q, scale), stretched)
    total: Any = 0.0
    for j in kg.tiles(kg.minimum(i + 1, k.shape[2]) if causal else k.shape[2]):
        total += kg.sum(weights(i, j)[1].astype(k.dtype) * k[b, h, j, d], over=j)
    out: kg.Tensor = (total * _factor(q, scale)).astype(q.dtype).order(b, heads, i, d)
    return out


@kg.kernel
def _key_gradient(
    *tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, stretched: int, of_values: bool
) -> kg.Tensor:
    """That of the keys, or of the values."""
    grad, _, _, q, k, v = tensors[:6]
    (b, h, j, d), g = kg.axes(4), kg.arange(sharing)
    head = h if sharing == 1 else h * sharing + g
    weights, rows = _weights(tensors, b, h, head, _factor(q, scale), stretched), grad if of_values else q
    total: Any = 0.0
    for i in kg.tiles(j if causal else 0, q.shape[2]):
        total += kg.sum(weights(i, j)[0 if of_values else 1].astype(rows.dtype) * rows[b, head, i, d], over=i)
    total = total if sharing == 1 else kg.sum(total, over=g)
    out: kg.Tensor = (total.astype(v.dtype) if of_values else (total * _factor(q, scale)).astype(k.dtype)).order(
        b, h, j, d
    )
    return out


@kg.kernel
def _mask_gradient(*tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, stretched: int) -> kg.Tensor:
    q, mask = tensors[3], tensors[6]
    (b, h, i, j), g = kg.axes(4), kg.arange(sharing)
    head, heads = (h, (h,)) if sharing == 1 else (h * sharing + g, (h, g))
    value = _weights(tensors, b, h, head, _factor(q, scale), stretched)(i, j)[1]
    groups: list[tuple[kg.Value, ...]] = [(b,), heads, (i,), (j,)]
    kept = [() if stretched >> 3 - d & 1 or d < 4 - mask.ndim else group for d, group in enumerate(groups)]
    over = [axis for group, own in zip(groups, kept, strict=True) if not own for axis in group]
    total = kg.sum(kg.where(j <= i, value, 0.0) if causal else value, over=over)
    return total.astype(mask.dtype).order(*kept[4 - mask.ndim :])


def attention_backward(
    grad: Array, _: Array, out: Array, logsumexp: Array, /, *arguments: Array, **constants: Any
) -> list[Array | None]:
    """The logsumexp is returned only for this rule, and so has no gradient of its own."""
    tensors = (grad, *_row_terms(grad, out, logsumexp), *arguments)
    settings = {name: constants[name] for name in ("causal", "scale", "sharing", "stretched")}
    rules: tuple[Callable[[], Array], ...] = (
        lambda: _query_gradient(*tensors, **settings),
        lambda: _key_gradient(*tensors, **settings, of_values=False),
        lambda: _key_gradient(*tensors, **settings, of_values=True),
        lambda: _mask_gradient(*tensors, **settings),
    )
    return [rule() if x.requires_grad else None for x, rule in zip(arguments, rules, strict=False)]

"""The backward rule of attention. Each kernel computes its tiles of weights again, from the rows' logsumexp."""

from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.ops.broadcast_loads import is_broadcast, load_broadcast

TileTerms = Callable[[kg.Value, kg.Value], tuple[kg.Value, kg.Value]]


@kg.kernel
def _row_terms(grad: kg.Tensor, out: kg.Tensor, logsumexp: kg.Tensor) -> tuple[kg.Tensor, kg.Tensor]:
    """What each row's scores are shifted by, and its mean gradient of a weight."""
    b, h, i, e = kg.axes(4)
    # A row with nothing to attend to gets weights of 0.
    shift = kg.where(logsumexp[b, h, i] == -kg.inf, kg.inf, logsumexp[b, h, i])
    return shift.order(b, h, i), kg.sum(grad[b, h, i, e].astype(kg.f32) * out[b, h, i, e], over=e).order(b, h, i)


def _tile_terms(
    tensors: tuple[kg.Tensor, ...], b: kg.Value, h: kg.Value, head: Any, factor: Any, mask_bits: int
) -> TileTerms:
    """The function that gives, for a query and a key, their weight and the gradient of their score."""
    grad, shift, mean, q, k, v, *mask = tensors

    def at(i: kg.Value, j: kg.Value) -> tuple[kg.Value, kg.Value]:
        d, e = kg.axes(2)
        score = kg.sum(q[b, head, i, d] * k[b, h, j, d], over=d).astype(kg.f32) * factor
        if mask:
            given = load_broadcast(mask[0], (b, head, i, j), mask_bits)
            score = kg.where(given, score, -kg.inf) if given.dtype == kg.bool else score + given
        weight = kg.exp(score - shift[b, head, i])
        return weight, weight * (kg.sum(grad[b, head, i, e] * v[b, h, j, e], over=e) - mean[b, head, i])

    return at


def _score_scale(q: kg.Tensor, scale: float | None) -> Any:
    """What the scores are multiplied by."""
    return max(q.shape[3], 1) ** -0.5 if scale is None else scale


@kg.kernel
def _query_gradient(*tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, mask_bits: int) -> kg.Tensor:
    """The gradient of the queries.

    `tensors` are the gradient of the result, the row terms, and the forward arguments.
    """
    q, k = tensors[3:5]
    (b, h, i, d), g = kg.axes(4), kg.arange(sharing)
    head, heads = (h, h) if sharing == 1 else (h * sharing + g, (h, g))
    terms = _tile_terms(tensors, b, h, head, _score_scale(q, scale), mask_bits)
    total: Any = 0.0
    for j in kg.tiles(kg.minimum(i + 1, k.shape[2]) if causal else k.shape[2]):
        total += kg.sum(terms(i, j)[1].astype(k.dtype) * k[b, h, j, d], over=j)
    out: kg.Tensor = (total * _score_scale(q, scale)).astype(q.dtype).order(b, heads, i, d)
    return out


@kg.kernel
def _key_gradient(
    *tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, mask_bits: int, of_values: bool
) -> kg.Tensor:
    """The gradient of the keys, or with `of_values` that of the values."""
    grad, _, _, q, k, v = tensors[:6]
    (b, h, j, d), g = kg.axes(4), kg.arange(sharing)
    head = h if sharing == 1 else h * sharing + g
    terms, rows = _tile_terms(tensors, b, h, head, _score_scale(q, scale), mask_bits), grad if of_values else q
    total: Any = 0.0
    for i in kg.tiles(j if causal else 0, q.shape[2]):
        weight, score_gradient = terms(i, j)
        factor = weight if of_values else score_gradient
        total += kg.sum(factor.astype(rows.dtype) * rows[b, head, i, d], over=i)
    total = total if sharing == 1 else kg.sum(total, over=g)
    total = total.astype(v.dtype) if of_values else (total * _score_scale(q, scale)).astype(k.dtype)
    out: kg.Tensor = total.order(b, h, j, d)
    return out


@kg.kernel
def _mask_gradient(*tensors: kg.Tensor, causal: bool, scale: float | None, sharing: int, mask_bits: int) -> kg.Tensor:
    """The gradient of an additive mask, summed along the dimensions in which that is broadcast."""
    q, mask = tensors[3], tensors[6]
    (b, h, i, j), g = kg.axes(4), kg.arange(sharing)
    head, heads = (h, (h,)) if sharing == 1 else (h * sharing + g, (h, g))
    value = _tile_terms(tensors, b, h, head, _score_scale(q, scale), mask_bits)(i, j)[1]
    groups: list[tuple[kg.Value, ...]] = [(b,), heads, (i,), (j,)]
    lacking = len(groups) - mask.ndim
    kept = [() if d < lacking or is_broadcast(mask_bits, 3 - d) else group for d, group in enumerate(groups)]
    over = [axis for group, own in zip(groups, kept, strict=True) if not own for axis in group]
    total = kg.sum(kg.where(j <= i, value, 0.0) if causal else value, over=over)
    return total.astype(mask.dtype).order(*kept[lacking:])


def attention_backward(
    grad: Array, _: Array, out: Array, logsumexp: Array, /, *arguments: Array, **constants: Any
) -> list[Array | None]:
    """The gradients of those arguments that require one.

    The logsumexp is returned only for this rule, and so has no gradient of its own.
    """
    tensors = (grad, *_row_terms(grad, out, logsumexp), *arguments)
    settings = {name: constants[name] for name in ("causal", "scale", "sharing", "mask_bits")}
    rules: tuple[Callable[[], Array], ...] = (
        lambda: _query_gradient(*tensors, **settings),
        lambda: _key_gradient(*tensors, **settings, of_values=False),
        lambda: _key_gradient(*tensors, **settings, of_values=True),
        lambda: _mask_gradient(*tensors, **settings),
    )
    return [rule() if x.requires_grad else None for x, rule in zip(arguments, rules, strict=False)]

"""Attention in one pass over the keys, and rotary position embeddings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, integer, number, op
from kgen.ops.attention_gradients import attention_backward
from kgen.ops.stretching import broadcast, stretched_to
from kgen.runtime.layout import Shape
from kgen.runtime.symbolic import typical

_ROWS_A_TILE, _ENOUGH_TILES, _SHORTEST_PART = 64, 256, 256
"""Queries that make fewer tiles than this leave a large GPU idle, so their keys are cut into parts."""
_FEWEST_ROWS = 8
"""Fewer queries of one key head make no tile: they are plain reductions, which the compiler cuts up by itself."""


def _finite(peak: kg.Value) -> kg.Value:
    """What to subtract from scores: their peak, unless nothing but -inf has been seen."""
    return kg.where(peak == -kg.inf, 0.0, peak)


def _running_softmax(
    score_at: Callable[[kg.Value], kg.Value], value_at: Callable[[kg.Value], kg.Value], count: Any, tiled: bool
) -> tuple[kg.Value, kg.Value, kg.Value]:
    """The peak score, and the sums of `exp(score - peak)` and of the values weighted by that."""
    peak: Any = -kg.inf
    total: Any = 0.0
    weighted: Any = 0.0
    for j in kg.tiles(count):
        score, value = score_at(j), value_at(j)
        top = kg.maximum(peak, kg.max(score, over=j))
        weight, decay = kg.exp(score - _finite(top)), kg.exp(peak - _finite(top))
        total = total * decay + kg.sum(weight, over=j)
        # Matrix units need both factors narrow. With no tile, that rounding would buy nothing.
        weighted = weighted * decay + kg.sum((weight.astype(value.dtype) if tiled else weight) * value, over=j)
        peak = top
    return peak, total, weighted


@kg.kernel
def _attention(
    q: kg.Tensor,
    k: kg.Tensor,
    v: kg.Tensor,
    *mask: kg.Tensor,
    causal: bool = False,
    scale: float | None = None,
    sharing: int = 1,
    stretched: int = 0,
    tiled: bool = True,
    part: int = 0,
    logsumexp: bool = False,
) -> kg.Tensor | tuple[kg.Tensor, kg.Tensor]:
    """`sharing` query heads use each key head. A `part` is how many keys are taken at a time, in parallel.

    With `logsumexp`, that of each row's scores is returned too: all that a backward pass needs to recompute weights.
    """
    assert q.dtype.kind == k.dtype.kind == v.dtype.kind == "f", "q, k and v must hold floats"
    assert k.shape[:3] == v.shape[:3], f"k and v may differ only in width, but are {k.shape} and {v.shape}"
    assert q.shape[0] == k.shape[0], f"q has a batch of {q.shape[0]}, but k one of {k.shape[0]}"
    assert q.shape[1] == k.shape[1] * sharing, f"q has {q.shape[1]} heads, which is no multiple of k's {k.shape[1]}"
    assert q.shape[3] == k.shape[3], f"q has a width of {q.shape[3]}, but k one of {k.shape[3]}"
    p = kg.arange((k.shape[2] + part - 1) // part if part else 1)
    (b, h), g, (i, d, e) = kg.axes(2), kg.arange(sharing), kg.axes(3)
    head, heads = (h, h) if sharing == 1 else (h * sharing + g, (h, g))
    factor = max(q.shape[3], 1) ** -0.5 if scale is None else scale

    def score_at(j: kg.Value) -> kg.Value:
        score = kg.sum(q[b, head, i, d] * k[b, h, j, d], over=d).astype(kg.f32) * factor
        if not mask:
            return score
        assert mask[0].dtype.kind in "bf", f"mask must hold bools or floats, not {mask[0].dtype}"
        given = broadcast(mask[0], (b, head, i, j), stretched)
        return kg.where(given, score, -kg.inf) if given.dtype == kg.bool else score + given

    stop: Any = kg.minimum(i + 1, k.shape[2]) if causal else k.shape[2]
    if not part:
        peak, total, weighted = _running_softmax(score_at, lambda j: v[b, h, j, e], stop, tiled)
    else:
        peaks, totals, parts = _running_softmax(
            lambda j: score_at(p * part + j),
            lambda j: v[b, h, p * part + j, e],
            kg.minimum(stop - p * part, part),
            tiled,
        )
        peak = kg.max(peaks, over=p)
        share = kg.exp(peaks - _finite(peak))
        total, weighted = kg.sum(share * totals, over=p), kg.sum(share * parts, over=p)
    out = kg.where(total == 0, 0.0, weighted / total).astype(q.dtype).order(b, heads, i, e)
    return (out, (peak + kg.log(total)).order(b, heads, i)) if logsumexp else out


def _how_to_cut(heads: int, rows: int, keys: int) -> dict[str, Any]:
    """For `rows` queries of each key head. Any answer is right at any size: this only decides speed."""
    tiles = heads * -(-rows // _ROWS_A_TILE)
    if rows < _FEWEST_ROWS or not 0 < tiles < _ENOUGH_TILES // 2 or keys < 4 * _SHORTEST_PART:
        return {"tiled": rows >= _FEWEST_ROWS, "part": 0}
    # A power of two, so that a growing cache seldom compiles.
    return {"tiled": True, "part": max(_SHORTEST_PART, 1 << (keys * tiles // _ENOUGH_TILES).bit_length() >> 1)}


_attention.backward(attention_backward)


@functools.lru_cache(1024)
def _attention_constants(q: Shape, k: Shape, v: Shape, mask: Shape | None, causal: bool) -> dict[str, Any]:
    if not len(q) == len(k) == len(v) == 4:
        raise ShapeError(f"q, k and v must be [batch, heads, length, width], not {q}, {k} and {v}")
    sharing = 1 if q[1] == k[1] or not k[1] else q[1] // k[1]
    stretched = 0 if mask is None else stretched_to(mask, (*q[:3], k[2]), "mask")
    heads, rows, queries, keys = typical((q[0] * k[1], sharing * q[2], q[2], k[2]))
    cut = _how_to_cut(heads, rows, min(queries, keys) if causal else keys)
    return {"causal": causal, "sharing": sharing, "stretched": stretched, **cut}


@op("q", "k", "v", "mask")
def attention(q: Data, k: Data, v: Data, mask: Data = None, causal: bool = False, scale: float | None = None) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` on `[batch, heads, length, width]`, with no score matrix in memory.

    A boolean mask is true where a query attends. `causal` keeps the keys whose index is at most the query's. A row
    with nothing to attend to gives zeros. Neighbouring query heads share a key head, if there are fewer of those.
    """
    constants = _attention_constants(q.shape, k.shape, v.shape, None if mask is None else mask.shape, bool(causal))
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    scale = None if scale is None else number(scale, "scale")
    if is_recorded(tensors):
        return _attention(*tensors, **constants, scale=scale, logsumexp=True)[0]
    return _attention(*tensors, **constants, scale=scale)


def _rotated(
    x: kg.Tensor, rows: tuple[kg.Value, ...], pairs: int, turn: Callable[[kg.Value], Any], interleaved: bool
) -> kg.Tensor:
    """`turn` gives the cosine and the sine for a pair."""
    assert x.dtype.kind == "f", f"x must hold floats, not {x.dtype}"
    d = kg.arange(2 * pairs if interleaved else pairs)
    first, second = (d // 2 * 2, d // 2 * 2 + 1) if interleaved else (d, d + pairs)
    cos, sin = turn(d // 2 if interleaved else d)
    a, b = x[*rows, first] * cos - x[*rows, second] * sin, x[*rows, first] * sin + x[*rows, second] * cos
    out = kg.empty(x.shape, x.dtype)
    if interleaved:
        # Neighbours may share a word, which one store writes whole.
        out[*rows, d] = kg.where(d % 2 == 0, a, b)
    else:
        out[*rows, first], out[*rows, second] = a, b
    return out


@kg.kernel
def _rope(x: kg.Tensor, offset: int, log2_base: float, *, interleaved: bool = False) -> kg.Tensor:
    assert x.shape[-1] % 2 == 0, f"x must have an even width, not {x.shape[-1]}"
    rows, pairs = kg.axes(x.ndim - 1), x.shape[-1] // 2

    def turn(pair: kg.Value) -> tuple[kg.Value, kg.Value]:
        angle = (rows[-1] + offset) * kg.exp2(-log2_base * pair / pairs)
        return kg.cos(angle), kg.sin(angle)

    return _rotated(x, rows, pairs, turn, interleaved)


@kg.kernel
def _rope_by_tables(
    x: kg.Tensor, cos: kg.Tensor, sin: kg.Tensor, *, interleaved: bool = False, stretched: int = 0, whole: bool = True
) -> kg.Tensor:
    assert cos.shape == sin.shape, f"cos and sin must have one shape, not {cos.shape} and {sin.shape}"
    rows, pairs, width = kg.axes(x.ndim - 1), cos.shape[-1], x.shape[-1]
    assert (2 * pairs == width) if whole else (2 * pairs < width), f"{pairs} angles do not fit a width of {width}"
    out = _rotated(x, rows, pairs, lambda n: [broadcast(t, (*rows, n), stretched) for t in (cos, sin)], interleaved)
    if not whole:
        rest = 2 * pairs + kg.arange(width - 2 * pairs)
        out[*rows, rest] = x[*rows, rest]
    return out


@op("x", "cos", "sin")
def rope(
    x: Data, cos: Data = None, sin: Data = None, offset: int = 0, base: float = 10000.0, interleaved: bool = False
) -> Any:
    """Rotates pairs of `x[..., length, width]`: elements n and n + width / 2, or neighbours if `interleaved`.

    Pair n of row t turns by `(t + offset) * base ** (-2 * n / width)`. Tables `[..., length, pairs]` that broadcast
    against `x` give other angles; elements beyond their pairs are left as they are.
    """
    if x.ndim < 2:
        raise ShapeError(f"x must be [..., length, width], not {x.shape}")
    if cos is None and sin is None:
        if not (base := number(base, "base")) > 0:
            raise CallArgumentError(f"base must be positive, not {base}")
        return _rope(x, integer(offset, "offset"), math.log2(base), interleaved=bool(interleaved))
    if cos is None or sin is None or not cos.ndim:
        raise CallArgumentError("cos and sin must both be given, as [..., length, pairs]")
    if offset:
        raise CallArgumentError(
            "offset has no meaning with tables", remedy="Slice them: cos[offset : offset + length]."
        )
    pairs = cos.shape[-1]
    stretched, whole = stretched_to(cos.shape, (*x.shape[:-1], pairs), "cos"), 2 * pairs == x.shape[-1]
    return _rope_by_tables(x, cos, sin, interleaved=bool(interleaved), stretched=stretched, whole=whole)

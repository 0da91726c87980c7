"""Scaled dot-product attention, in one pass over the keys."""

import functools
from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import ShapeError
from kgen.ir.types import divide_up
from kgen.ops.arguments import Data, integer, number, op
from kgen.ops.attention_gradients import attention_backward
from kgen.ops.broadcast_loads import broadcast_bits, load_broadcast
from kgen.ops.creation import arange
from kgen.ops.gathers import where
from kgen.runtime.layout import Shape
from kgen.runtime.symbolic import is_unit, surely_equal, typical

_ROWS_A_TILE = 64
"""About how many queries one workgroup takes."""
_ENOUGH_TILES = 256
"""How many tiles fill a large GPU."""
_FEW_TILES = _ENOUGH_TILES // 2
"""Queries that make fewer tiles than this leave much of the GPU idle, so their keys are cut into parts."""
_SHORTEST_PART = 256
"""A part of fewer keys does not repay the partial result that it writes."""
_FEWEST_PARTS = 4
"""Keys that make fewer parts do not repay the dispatch that combines them."""
_FEWEST_KEYS_TO_CUT = 512
"""Fewer keys do not repay that dispatch, however short their parts may be."""
_FEWEST_KEYS = 16
"""Fewer keys do not fill a matrix unit, so rounding their weights for one would only lose accuracy."""
_FEWEST_ROWS = 2
"""One query of a key head makes no tile: it is plain reductions, which the compiler cuts up by itself."""
_THIN_ROWS, _SHORTEST_THIN_PART = 8, _SHORTEST_PART // 4
"""Fewer queries than `_THIN_ROWS` make so small a workgroup that shorter parts pay."""


def _finite_peak(peak: kg.Value) -> kg.Value:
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
        weight, decay = kg.exp(score - _finite_peak(top)), kg.exp(peak - _finite_peak(top))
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
    *rest: Any,
    is_bounded: bool = False,
    causal: bool = False,
    scale: float | None = None,
    sharing: int = 1,
    mask_bits: int = 0,
    tiled: bool = True,
    part: int = 0,
    logsumexp: bool = False,
) -> kg.Tensor | tuple[kg.Tensor, kg.Tensor]:
    """Attention with a running softmax.

    `sharing` query heads use each key head. Unless `part` is 0, the keys are cut into parts of that many, which run in
    parallel and are then combined. With `logsumexp`, that of each row's scores is returned too: it is all that a
    backward pass needs to compute the weights again. `rest` is the mask if there is one, and then, if `is_bounded`, the
    key length and the query offset.
    """
    keys: int | kg.Value = k.shape[2]
    mask, offset = rest, 0
    if is_bounded:
        mask, length, offset = rest[:-2], rest[-2], rest[-1]
        assert 0 <= length <= keys, f"key_length is {length}, but there are {keys} keys"
        assert offset >= 0, f"query_offset is {offset}, and cannot be negative"
        keys = kg.minimum(length, keys)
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
        given = load_broadcast(mask[0], (b, head, i, j), mask_bits)
        return kg.where(given, score, -kg.inf) if given.dtype == kg.bool else score + given

    stop: Any = kg.minimum(i + (offset + 1), keys) if causal else keys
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
        share = kg.exp(peaks - _finite_peak(peak))
        total, weighted = kg.sum(share * totals, over=p), kg.sum(share * parts, over=p)
    out = kg.where(total == 0, 0.0, weighted / total).astype(q.dtype).order(b, heads, i, e)
    return (out, (peak + kg.log(total)).order(b, heads, i)) if logsumexp else out


def _key_split(heads: int, rows: int, keys: int) -> dict[str, Any]:
    """The constants `tiled` and `part` of the kernel, for `rows` queries of each of `heads` key heads.

    Any answer is right at any size: this only decides speed.
    """
    tiles = heads * divide_up(rows, _ROWS_A_TILE)
    shortest = _SHORTEST_THIN_PART if rows < _THIN_ROWS else _SHORTEST_PART
    leaves_device_idle = rows >= _FEWEST_ROWS and 0 < tiles < _FEW_TILES
    if not leaves_device_idle or keys < max(_FEWEST_PARTS * shortest, _FEWEST_KEYS_TO_CUT):
        return {"tiled": rows >= _FEWEST_ROWS and keys >= _FEWEST_KEYS, "part": 0}
    wanted = max(keys * tiles // _ENOUGH_TILES, shortest)
    # Rounded down to a power of two, so that a growing cache seldom compiles.
    return {"tiled": True, "part": 2 ** (wanted.bit_length() - 1)}


_attention.backward(attention_backward)


@functools.lru_cache(1024)
def _attention_constants(
    q: Shape, k: Shape, v: Shape, mask: Shape | None, causal: bool, is_bounded: bool = False
) -> dict[str, Any]:
    """Checks the shapes, and gives the constants of the kernel that follow from them."""
    if not len(q) == len(k) == len(v) == 4:
        raise ShapeError(f"q, k and v must be [batch, heads, length, width], not {q}, {k} and {v}")
    sharing = 1 if q[1] == k[1] or not k[1] else q[1] // k[1]
    mask_bits = 0 if mask is None else broadcast_bits(mask, (*q[:3], k[2]), "mask")
    heads, rows, queries, keys = typical((q[0] * k[1], sharing * q[2], q[2], k[2]))
    cut = _key_split(heads, rows, min(queries, keys) if causal and not is_bounded else keys)
    return {"causal": causal, "sharing": sharing, "mask_bits": mask_bits, **cut}


@op("q", "k", "v", "mask")
def attention(
    q: Data,
    k: Data,
    v: Data,
    mask: Data = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_length: int | None = None,
    query_offset: int = 0,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` on `[batch, heads, length, width]`, with no score matrix in memory.

    A boolean mask is true where a query attends. `causal` keeps the keys whose index is at most the query's. A row
    with nothing to attend to gives zeros. Neighbouring query heads share a key head, if there are fewer of those.

    For a cache that is partly filled, only the first `key_length` keys are read, and `causal` takes the first query to
    stand at `query_offset`. Both may change from call to call with no new compilation or recording.
    """
    offset = integer(query_offset, "query_offset")
    is_bounded = key_length is not None or not surely_equal(offset, 0)
    shapes = q.shape, k.shape, v.shape, None if mask is None else mask.shape
    constants = _attention_constants(*shapes, bool(causal), is_bounded)
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    scale = None if scale is None else number(scale, "scale")
    if is_bounded:
        length = k.shape[2] if key_length is None else integer(key_length, "key_length")
        if is_recorded(tensors):
            return _bounded_by_a_mask(q, k, v, mask, bool(causal), scale, length, offset)
        return _attention(*tensors, length, offset, is_bounded=True, **constants, scale=scale)
    if is_recorded(tensors):
        return _attention(*tensors, **constants, scale=scale, logsumexp=True)[0]
    return _attention(*tensors, **constants, scale=scale)


def _bounded_by_a_mask(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, length: int, offset: int) -> Any:
    """The same attention in terms that the backward rule knows: slices of the keys, and a mask."""
    if not (0 <= length <= k.shape[2] and offset >= 0):
        raise ShapeError(f"key_length {length} or query_offset {offset} does not fit {k.shape[2]} keys")
    if mask is not None and mask.ndim and not is_unit(mask.shape[-1]):
        mask = mask[..., :length]
    if causal:
        is_visible = arange(length, device=q.device) <= arange(q.shape[2], device=q.device)[:, None] + offset
        if mask is None or mask.dtype == kg.bool:
            mask = is_visible if mask is None else mask & is_visible
        else:
            mask = where(is_visible, mask, -kg.inf)
    return attention(q, k[:, :, :length], v[:, :, :length], mask, scale=scale)

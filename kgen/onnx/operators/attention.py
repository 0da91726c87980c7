"""Attention and rotary embeddings, as ONNX and as ONNX Runtime define them."""

from __future__ import annotations

import math
from typing import Any

from kgen import ops
from kgen.ir.types import boolean, f32
from kgen.onnx.operators.indexing import positions
from kgen.onnx.operators.shapes import pieces
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.values import Tensor, cast, only
from kgen.runtime.symbolic import is_unit

_RANK = 4
"""The rank of `[batch, heads, length, width]`, and of the scores, `[batch, heads, queries, keys]`."""


def _split_heads(x: Tensor, heads: int) -> Any:
    """Turns `[batch, length, heads * width]` into `[batch, heads, length, width]`, unless it has that form already."""
    if x.ndim == _RANK:
        return x
    batch, length, width = x.shape
    return x.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)


def _merge_heads(x: Tensor) -> Any:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def _per_batch(x: Tensor) -> Any:
    """Shapes a vector with a value for each sequence so that it broadcasts to the scores."""
    return x.reshape(-1, 1, 1, 1)


def _restricted(mask: Tensor, allowed: Tensor) -> Any:
    """Gives a mask that hides what `mask` does, if there is one, and also the keys that are not `allowed`."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == boolean else ops.where(allowed, mask, -math.inf)


def _banded(mask: Tensor, q: Tensor, k: Tensor, offset: Any, before: int, after: int) -> Any:
    """Gives a mask that also hides the keys which are too far `before` or `after` a query.

    A query's position is its index plus `offset`. A negative limit means that there is none.
    """
    if before < 0 and after < 0:
        return mask
    distance = positions(k.shape[2], 3, _RANK) - (positions(q.shape[2], 2, _RANK) + offset)
    if before >= 0:
        mask = _restricted(mask, distance >= -before)
    return _restricted(mask, distance <= after) if after >= 0 else mask


def _attend_by_steps(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Any, softcap: float
) -> tuple[Any, list[Any]]:
    """Attention with its scores in memory. Gives the result, and the scores: raw, capped, masked, and as weights."""
    k, v = (ops.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    raw = ops.matmul(cast(q, f32), k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)
    capped = ops.tanh(raw / softcap) * softcap if softcap else raw
    masked = capped
    if mask is not None:
        masked = ops.where(mask, capped, -math.inf) if mask.dtype == boolean else capped + mask
    is_empty = ops.max(masked, -1, keepdims=True) == -math.inf
    weights = ops.where(is_empty, 0.0, ops.softmax(masked))
    return cast(ops.matmul(weights, v), q.dtype), [raw, capped, masked, weights]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Any, softcap: float = 0.0) -> Any:
    return _attend_by_steps(q, k, v, mask, scale, softcap)[0] if softcap else ops.attention(q, k, v, mask, scale=scale)


@operator(most_outputs=4, choices={"qk_matmul_output_mode": range(4)})
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    key_lengths: Tensor = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    outputs: int,
) -> Any:
    is_merged = q.ndim < _RANK
    q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    offset = 0
    if past_k is not None:
        offset, k, v = past_k.shape[2], ops.concatenate([past_k, k], 2), ops.concatenate([past_v, v], 2)
    if mask is not None:
        mask = mask if mask.dtype.kind in "fb" else cast(mask, f32)
        if not is_unit(mask.shape[-1]) and mask.shape[-1] < k.shape[2]:  # The keys past a short mask are hidden.
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
            mask = ops.pad(mask, widths, constant_values=False if mask.dtype == boolean else -math.inf)
    if key_lengths is not None:
        mask = _restricted(mask, positions(k.shape[2], 3, _RANK) < _per_batch(key_lengths))
        offset = _per_batch(key_lengths) - q.shape[2] if past_k is None else offset
    is_plain = outputs < 4 and not softcap
    # The op's own causal mask skips the keys that it hides, but starts at the first key.
    op_is_causal = bool(is_causal) and is_plain and past_k is None and key_lengths is None
    after = 0 if is_causal and not op_is_causal else right_window_size
    mask = _banded(mask, q, k, offset, left_window_size, after)
    if is_plain:
        result, shown = ops.attention(q, k, v, mask, op_is_causal, scale), None
    else:
        result, scores = _attend_by_steps(q, k, v, mask, scale, softcap)
        shown = cast(scores[qk_matmul_output_mode], q.dtype)
    return _merge_heads(result) if is_merged else result, k, v, shown


@operator(MICROSOFT + "MultiHeadAttention", most_outputs=3, refused=("past_length", "cache_indirection"))
def MultiHeadAttention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor = None,
    padding: Tensor = None,
    mask: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    past_length: Tensor = None,
    cache_indirection: Tensor = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    if bias is not None:
        q = q + bias[: q.shape[-1]]
        if k.ndim < _RANK:
            k, v = k + bias[q.shape[-1] : 2 * q.shape[-1]], v + bias[2 * q.shape[-1] :]
    q, k, v = (_split_heads(x, num_heads) for x in (q, k, v))
    if past_k is not None:
        k, v = ops.concatenate([past_k, k], 2), ops.concatenate([past_v, v], 2)
    if padding is not None:
        if padding.ndim == 1:  # The length of each sequence.
            is_kept = positions(k.shape[2], 3, _RANK) < _per_batch(padding)
        else:  # A flag for each key, or for each query and key.
            is_kept = (padding[:, None, None] if padding.ndim == 2 else padding[:, None]) > 0
        penalty = ops.where(is_kept, 0.0, mask_filter_value)
        mask = penalty if mask is None else mask + penalty
    if unidirectional:
        mask = _banded(mask, q, k, 0 if past_k is None else past_k.shape[2], -1, 0)
    return _merge_heads(_attend(q, k, v, mask, scale or None)), k, v


@operator(
    MICROSOFT + "Attention",
    takes_halves=True,
    refused=("past", "past_length"),
    choices={"do_rotary": (0,), "past_present_share_buffer": (0,)},
)
def ProjectedAttention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    padding: Tensor = None,
    past: Tensor = None,
    mask: Tensor = None,
    past_length: Tensor = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    """Self-attention with its projection, as ONNX Runtime's optimiser writes it for BERT."""
    q, k, v = pieces(ops.linear(x, weight.T, bias), -1, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    options: dict[str, Any] = {"mask_filter_value": mask_filter_value, "scale": scale, "unidirectional": unidirectional}
    return MultiHeadAttention(q, k, v, None, padding, mask, num_heads=num_heads, **options)[0]


@operator(
    MICROSOFT + "GroupQueryAttention",
    most_outputs=3,
    settings=("total_length",),
    refused=("head_sink",),
    choices={"smooth_softmax": (0, -1), "qk_output": (0,)},
)
def GroupQueryAttention(
    q: Tensor,
    k: Tensor = None,
    v: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    last_positions: Tensor = None,
    total_length: Tensor = None,
    cos: Tensor = None,
    sin: Tensor = None,
    position_ids: Tensor = None,
    mask: Tensor = None,
    head_sink: Tensor = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Any:
    """Causal attention that adds its keys to a cache. `last_positions` is each sequence's length, less one.

    Sequences are padded on the right, and the cache grows to `total_length` if it is shorter.
    """
    if k is None:  # The three are packed side by side.
        width = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = pieces(q, -1, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    length = q.shape[2]
    # A first prompt starts at 0, even where it is padded.
    offset = ops.maximum(_per_batch(last_positions) + 1 - length, 0)
    places = offset + positions(length, 2, _RANK)
    if do_rotary:
        turns = places[..., 0] if position_ids is None else position_ids[:, None]
        q, k = (ops.rope(x, cos[turns], sin[turns], interleaved=bool(rotary_interleaved)) for x in (q, k))
    if past_k is not None:
        growth = [(0, 0), (0, 0), (0, max(only(total_length) - past_k.shape[2], 0)), (0, 0)]
        index = ops.broadcast_to(places, k.shape)
        k, v = ops.scatter(ops.pad(past_k, growth), 2, index, k), ops.scatter(ops.pad(past_v, growth), 2, index, v)
    mask = _banded(mask, q, k, offset, local_window_size - 1 if local_window_size > 0 else -1, 0)
    return _merge_heads(_attend(q, k, v, mask, scale or None, softcap)), k, v


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, heads: int, interleaved: int) -> Any:
    """Rotates the heads of `x`, in either layout, by tables of `[batch, length, pairs]`."""
    rotated = ops.rope(_split_heads(x, heads), cos[:, None], sin[:, None], interleaved=bool(interleaved))
    return rotated if x.ndim == _RANK else _merge_heads(rotated)


@operator()
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    if rotary_embedding_dim:
        cos, sin = cos[..., : rotary_embedding_dim // 2], sin[..., : rotary_embedding_dim // 2]
    return _rotated(x, cos, sin, num_heads, interleaved)


@operator(MICROSOFT + "RotaryEmbedding", choices={"is_packed_batching": (0,), "scale": (1.0,)})
def RuntimeRotaryEmbedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    if position_ids.ndim < 2:  # Only the first position is given.
        position_ids = position_ids.reshape(1, 1) + positions(x.shape[-2], 1, 2)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return RotaryEmbedding(x, cos, sin, position_ids, **options)

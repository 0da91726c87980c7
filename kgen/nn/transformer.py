"""Attention layers. As in PyTorch's layers, and unlike in `ops.attention`, a true in a mask forbids attending."""

from collections.abc import Callable
from typing import Any

import numpy as np

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.nn import initial
from kgen.nn.layers import Dropout, Linear
from kgen.nn.module import Module
from kgen.nn.norms import LayerNorm
from kgen.ops.arguments import Data, integer, probability, resident
from kgen.ops.creation import Place

_LONGEST_WAVE = 1e4
"""The wavelengths of the positional encoding run from 2 pi up to this many times that."""


@kg.kernel
def _attention_weights(q: kg.Tensor, k: kg.Tensor, *mask: kg.Tensor, causal: bool) -> kg.Tensor:
    """The attention weights, which `ops.attention` never stores.

    As there, a query with nothing to attend to gets zeros.
    """
    b, h, i, j, d = kg.axes(5)
    score = kg.sum(q[b, h, i, d] * k[b, h, j, d], over=d).astype(kg.f32) * q.shape[3] ** -0.5
    score += mask[0][b, h, i, j] if mask else 0.0
    scores = (kg.where(j <= i, score, -kg.inf) if causal else score).order(b, h, i, j)
    peak = kg.max(scores[b, h, i, j], over=j)
    share = kg.exp(scores[b, h, i, j] - kg.where(peak == -kg.inf, 0.0, peak))
    total = kg.sum(share, over=j)
    return (share / kg.where(total == 0, 1.0, total)).astype(q.dtype).order(b, h, i, j)


def _additive(mask: Array, name: str) -> Any:
    """Converts a mask to the floats that it adds to the scores: -inf for a true."""
    if mask.dtype.kind not in "bf":
        raise ShapeError(f"{name} must hold bools or floats, not {mask.dtype}")
    return ops.where(mask, -kg.inf, 0.0) if mask.dtype == kg.bool else mask


class MultiheadAttention(Module):
    """Attention in several heads, between learned projections. It returns the output and the attention weights.

    With `need_weights=False`, and no dropout at work, it is one fused kernel that stores no score matrix.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.embed_dim, self.num_heads = integer(embed_dim, "embed_dim", 1), integer(num_heads, "num_heads", 1)
        if embed_dim % num_heads:
            raise CallArgumentError(f"{num_heads} heads do not divide an embed_dim of {embed_dim}")
        self.head_dim, self.dropout = embed_dim // num_heads, probability(dropout, "dropout")
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        self.kdim = embed_dim if kdim is None else integer(kdim, "kdim", 1)
        self.vdim = embed_dim if vdim is None else integer(vdim, "vdim", 1)

        def glorot(rows: int, columns: int) -> Array:
            """Uniform within plus and minus `sqrt(6 / (rows + columns))`."""
            return initial.uniform((rows, columns), (rows + columns) / 6, device, dtype)

        def extra_row() -> Array:
            """A learned key or value, which `add_bias_kv` appends to every sequence."""
            row = ops.random.normal(0, embed_dim**-0.5, (1, 1, embed_dim), dtype=initial.or_f32(dtype), device=device)
            return initial.parameter(row)

        self.in_proj_weight = glorot(3 * embed_dim, embed_dim) if self.kdim == self.vdim == embed_dim else None
        if self.in_proj_weight is None:
            self.q_proj_weight = glorot(embed_dim, embed_dim)
            self.k_proj_weight, self.v_proj_weight = glorot(embed_dim, self.kdim), glorot(embed_dim, self.vdim)
        self.in_proj_bias = initial.filled((3 * embed_dim,), 0.0, device, dtype) if bias else None
        self.bias_k = extra_row() if add_bias_kv else None
        self.bias_v = extra_row() if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, False, device, dtype)
        self.out_proj.bias = initial.filled((embed_dim,), 0.0, device, dtype) if bias else None

    def forward(
        self,
        query: Data,
        key: Data,
        value: Data,
        key_padding_mask: Data = None,
        need_weights: bool = True,
        attn_mask: Data = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """Attends from `query` to `key` and `value`, and gives `(output, weights)`.

        The three are `[length, batch, width]`, or with `batch_first` `[batch, length, width]`, or have no batch. A true
        in `key_padding_mask[batch, keys]` or `attn_mask[queries, keys]` forbids attending, and a mask of floats is
        added to the scores. `is_causal` needs no `attn_mask`; given both, a query attends only where both allow. The
        weights are None unless `need_weights`, and `average_attn_weights` takes their mean over the heads.
        """
        if not query.ndim == key.ndim == value.ndim or query.ndim not in (2, 3):
            shapes = f"{query.shape}, {key.shape} and {value.shape}"
            raise ShapeError(f"query, key and value must all have 3 dimensions, or all 2, and have {shapes}")
        is_batched = query.ndim == 3
        is_sequence_first = is_batched and not self.batch_first
        # To [batch, heads, length, width].
        order = (1, 2, 0, 3) if is_sequence_first else (0, 2, 1, 3)
        q, k, v = [x.transpose(order) for x in self._projected(query, key, value)]
        mask = self._mask(q, k, attn_mask, key_padding_mask, is_batched)
        if self.bias_k is not None or self.add_zero_attn:
            k, v, mask = self._extended(q, k, v, mask, is_causal)
            is_causal = False
        weights = None
        if need_weights or (self.training and self.dropout):
            masks = [] if mask is None else [ops.broadcast_to(mask, (*q.shape[:3], k.shape[2]))]
            weights = ops.dropout(_attention_weights(q, k, *masks, causal=bool(is_causal)), self.dropout, self.training)
            heads = weights @ v
        else:
            heads = ops.attention(q, k, v, mask, causal=is_causal)
        out = self.out_proj(heads.transpose((2, 0, 1, 3) if is_sequence_first else (0, 2, 1, 3)).reshape(query.shape))
        if weights is None or not need_weights:
            return out, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return out, weights if is_batched else weights[0]

    def _projected(self, query: Data, key: Data, value: Data) -> list[Any]:
        """The projected queries, keys and values.

        Each has its first two dimensions as given, or a batch of one, and then heads and their width.
        """
        packed, size, split = self.in_proj_weight, self.embed_dim, (self.num_heads, self.head_dim)

        def leading(x: Data) -> Any:
            return x.shape[:2] if x.ndim == 3 else (1, x.shape[0])

        if packed is not None and query is key is value:
            together = ops.linear(query, packed, self.in_proj_bias).reshape(*leading(query), 3, *split)
            return [together[:, :, n] for n in range(3)]
        results = []
        for n, (name, x) in enumerate(zip("qkv", (query, key, value), strict=True)):
            rows = slice(n * size, (n + 1) * size)
            weight = getattr(self, f"{name}_proj_weight") if packed is None else packed[rows]
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            results.append(ops.linear(x, weight, bias).reshape(*leading(x), *split))
        return results

    def _mask(self, q: Array, k: Array, attn_mask: Data, padding: Data, is_batched: bool) -> Any:
        """Combines both masks into what to add to the scores `[batch, heads, queries, keys]`, or None."""
        batch, heads, queries, _ = q.shape
        keys, mask = k.shape[2], None
        if attn_mask is not None:
            mask = _additive(resident(attn_mask, "attn_mask", q.device), "attn_mask")
            if mask.shape not in (shapes := ((queries, keys), (batch * heads, queries, keys))):
                raise ShapeError(f"attn_mask must have the shape {shapes[0]} or {shapes[1]}, not {mask.shape}")
            mask = mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys)
        if padding is not None:
            padding = _additive(resident(padding, "key_padding_mask", q.device), "key_padding_mask")
            if padding.shape != (shape := (batch, keys) if is_batched else (keys,)):
                raise ShapeError(f"key_padding_mask must have the shape {shape}, not {padding.shape}")
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _extended(self, q: Array, k: Array, v: Array, mask: Any, is_causal: bool) -> tuple[Any, Any, Any]:
        """Appends the rows of `add_bias_kv` and `add_zero_attn` to the keys and the values.

        Every query attends to those, so the mask that it gives with them includes the causal one.
        """
        if is_causal:
            future = ops.triu(ops.full((q.shape[2], k.shape[2]), -kg.inf, device=q.device), 1)
            mask = future if mask is None else mask + future
        row = (*k.shape[:2], 1, self.head_dim)
        longer = []
        for x, learned in ((k, self.bias_k), (v, self.bias_v)):
            rows = [] if learned is None else [ops.broadcast_to(learned.reshape(row[1:]), row)]
            if self.add_zero_attn:
                rows.append(ops.zeros(row, x.dtype, device=x.device))
            longer.append(ops.concatenate([x, *rows], axis=2))
        if mask is not None:
            mask = ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, longer[0].shape[2] - k.shape[2])])
        return longer[0], longer[1], mask


class PositionalEncoding(Module):
    """Adds the sines and cosines of "Attention Is All You Need" to `[length, batch, d_model]`, then applies dropout."""

    pe: Array

    def __init__(
        self,
        d_model: int,
        dropout: float = 0.1,
        max_len: int = 5000,
        batch_first: bool = False,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.dropout, self.batch_first = Dropout(dropout), batch_first
        column = np.arange(integer(d_model, "d_model", 1))
        frequency = _LONGEST_WAVE ** (-2 * (column // 2) / d_model)
        angle = np.arange(integer(max_len, "max_len", 1))[:, None, None] * frequency
        table = np.where(column % 2, np.cos(angle), np.sin(angle))
        self.register_buffer("pe", kg.asarray(table, initial.or_f32(dtype), device))

    def forward(self, x: Data) -> Any:
        """Adds each position's encoding to `x`. With `batch_first`, that is `[batch, length, d_model]`."""
        most, _, width = self.pe.shape
        is_sequence_first = x.ndim == 3 and not self.batch_first
        if x.ndim not in (2, 3) or x.shape[-1] != width or (length := x.shape[0 if is_sequence_first else -2]) > most:
            raise ShapeError(f"PositionalEncoding takes up to {most} positions of width {width}, not {x.shape}")
        return self.dropout(x + (self.pe[:length] if is_sequence_first else self.pe[:length, 0]))


class TransformerEncoderLayer(Module):
    """Self-attention, then two linear layers. `activation` is "relu", "gelu" or any function, such as a kernel."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Any], Any] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise CallArgumentError(f'activation must be "relu", "gelu" or a function, not {activation!r}')
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **shared) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation if callable(activation) else getattr(ops, activation)
        self.norm_first = norm_first

    def forward(
        self, src: Data, src_mask: Data = None, src_key_padding_mask: Data = None, is_causal: bool = False
    ) -> Any:
        """Maps `src` to an array of its shape. Its layout and the masks are as in `MultiheadAttention.forward`."""

        def self_attention(x: Data) -> Any:
            return self.dropout1(self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0])

        def feed_forward(x: Data) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        if self.norm_first:
            x = src + self_attention(self.norm1(src))
            return x + feed_forward(self.norm2(x))
        x = self.norm1(src + self_attention(src))
        return self.norm2(x + feed_forward(x))

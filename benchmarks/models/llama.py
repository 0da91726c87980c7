"""A decoder in the shape of Llama 3.2 1B. It gives the logits of the last token, and fills its cache as it goes."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.models.weights import Model, Weights
from kgen import ops

_EPSILON, _ROPE_BASE = 1e-5, 500_000.0


class _Layer(NamedTuple):
    attention_gain: Any
    project: Any
    """The queries, keys and values are one matrix, and so are the gate and the up projection."""
    mix: Any
    mlp_gain: Any
    gate_and_up: Any
    down: Any
    keys: Any
    values: Any


def build(library: Any, weights: Weights, small: bool, prefill: bool) -> Model:
    """With `prefill` it takes half a context of tokens, and otherwise the one token that fills the context."""
    sizes = (64, 4, 2, 128, 2, 100, 32) if small else (2048, 32, 8, 8192, 16, 128256, 1024)
    width, heads, groups, hidden, depth, vocabulary, context = sizes
    size, count = width // heads, context // 2 if prefill else 1
    angles = np.arange(context)[:, None] * _ROPE_BASE ** (-np.arange(0, size, 2) / size)
    cosines, sines = (weights.place(table.astype(np.float16)) for table in (np.cos(angles), np.sin(angles)))
    words, last_gain = weights.normal(vocabulary, width, scale=0.05), weights.gain(width)
    layers = [
        _Layer(
            weights.gain(width),
            weights.matrix((heads + 2 * groups) * size, width),
            weights.matrix(width, width),
            weights.gain(width),
            weights.matrix(2 * hidden, width),
            weights.matrix(width, hidden),
            weights.normal(1, groups, context, size),
            weights.normal(1, groups, context, size),
        )
        for _ in range(depth)
    ]

    def norm(x: Any, gain: Any) -> Any:
        return ops.rms_norm(x, gain, _EPSILON) if library is ops else library.rms_norm(x, (width,), gain, _EPSILON)

    def rotated(x: Any, cos: Any, sin: Any) -> Any:
        if library is ops:
            return ops.rope(x, cos, sin)
        a, b = x.chunk(2, -1)
        return library.torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attended(q: Any, layer: _Layer, end: int) -> Any:
        if library is ops:
            return ops.attention(q, layer.keys, layer.values, causal=prefill, key_length=end)
        keys, values = layer.keys[:, :, :end], layer.values[:, :, :end]
        return library.scaled_dot_product_attention(q, keys, values, is_causal=prefill, enable_gqa=True)

    def forward(ids: Any, position: int) -> Any:
        end = position + count
        x, cos, sin = library.embedding(ids, words), cosines[position:end], sines[position:end]
        for layer in layers:
            qkv = (
                library.linear(norm(x, layer.attention_gain), layer.project).reshape(1, count, -1, size).swapaxes(1, 2)
            )
            qk = rotated(qkv[:, : heads + groups], cos, sin)
            layer.keys[:, :, position:end], layer.values[:, :, position:end] = qk[:, heads:], qkv[:, heads + groups :]
            x = x + library.linear(attended(qk[:, :heads], layer, end).swapaxes(1, 2).reshape(count, width), layer.mix)
            both = library.linear(norm(x, layer.mlp_gain), layer.gate_and_up)
            x = x + library.linear(library.silu(both[:, :hidden]) * both[:, hidden:], layer.down)
        return library.linear(norm(x[-1:], last_gain), words)

    return Model(forward, (weights.tokens(vocabulary, count), 0 if prefill else context - 1))

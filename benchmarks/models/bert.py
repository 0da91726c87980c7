"""BERT-base on padded sequences. The queries, keys and values of a layer come from one matrix."""

from typing import Any

import numpy as np

from benchmarks.models.weights import Model, Weights
from kgen import ops

_EPSILON = 1e-12


def build(library: Any, weights: Weights, small: bool, batch: int) -> Model:
    """`library` is `kgen.ops` or `torch.nn.functional`."""
    width, heads, depth, vocabulary, length = (64, 2, 2, 100, 16) if small else (768, 12, 12, 30522, 128)
    batch = min(batch, 2) if small else batch
    attention = ops.attention if library is ops else library.scaled_dot_product_attention

    def dense(outputs: int, inputs: int) -> tuple[Any, Any]:
        return weights.matrix(outputs, inputs), weights.normal(outputs, scale=0.02)

    def affine() -> tuple[Any, Any]:
        return weights.gain(width), weights.normal(width, scale=0.1)

    def norm(x: Any, parameters: tuple[Any, Any]) -> Any:
        shape = () if library is ops else ((width,),)
        return library.layer_norm(x, *shape, *parameters, _EPSILON)

    words, places, first_norm = weights.normal(vocabulary, width), weights.normal(length, width), affine()
    layers = [
        (
            dense(3 * width, width),
            dense(width, width),
            affine(),
            dense(4 * width, width),
            dense(width, 4 * width),
            affine(),
        )
        for _ in range(depth)
    ]

    def forward(ids: Any, mask: Any) -> Any:
        x = norm(library.embedding(ids, words) + places, first_norm)
        for project, mix, attention_norm, up, down, output_norm in layers:
            qkv = library.linear(x, *project).reshape(batch, length, 3, heads, -1).swapaxes(1, 3)
            attended = attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], mask)
            x = norm(x + library.linear(attended.swapaxes(1, 2).reshape(batch, length, width), *mix), attention_norm)
            x = norm(x + library.linear(library.gelu(library.linear(x, *up)), *down), output_norm)
        return x

    lengths = length - 3 - np.arange(batch) * (length // 2) // batch
    mask = (np.arange(length) < lengths[:, None])[:, None, None, :]
    return Model(forward, (weights.tokens(vocabulary, batch, length), weights.place(mask)))

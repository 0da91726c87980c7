"""Linear, embedding, dropout and activation layers."""

import math
from typing import Any

import kgen as kg
from kgen import ops
from kgen.errors import CallArgumentError
from kgen.nn import initial
from kgen.nn.module import Module
from kgen.ops.arguments import Data, axis_of, integer, probability
from kgen.ops.creation import Place


class Linear(Module):
    """A fully connected layer: `x @ weight.T + bias`, with a learned `weight[out_features, in_features]`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Place = None, dtype: Any = None
    ) -> None:
        self.in_features = integer(in_features, "in_features", 0)
        self.out_features = integer(out_features, "out_features", 0)
        self.weight = initial.uniform((out_features, in_features), in_features, device, dtype)
        self.bias = initial.uniform((out_features,), in_features, device, dtype) if bias else None

    def forward(self, x: Data) -> Any:
        """Maps `[..., in_features]` to `[..., out_features]`."""
        return ops.linear(x, self.weight, self.bias)


class Embedding(Module):
    """A learned table with a row for each index. The row at `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings = integer(num_embeddings, "num_embeddings", 0)
        self.embedding_dim = integer(embedding_dim, "embedding_dim", 0)
        self.padding_idx = None
        weight = ops.random.normal(size=(num_embeddings, embedding_dim), dtype=initial.or_f32(dtype), device=device)
        if padding_idx is not None:
            if not -num_embeddings <= integer(padding_idx, "padding_idx") < num_embeddings:
                raise CallArgumentError(f"padding_idx is {padding_idx}, and there are {num_embeddings} embeddings")
            self.padding_idx = padding_idx % num_embeddings
            weight[self.padding_idx] = 0.0
        self.weight = initial.parameter(weight)

    def forward(self, indices: Data) -> Any:
        """Maps integers of any shape to their rows, `[..., embedding_dim]`."""
        rows = ops.embedding(indices, self.weight)
        if self.padding_idx is None or not rows.requires_grad:
            return rows
        is_padding = kg.asarray(indices, kg.i32, rows.device)[..., None] == self.padding_idx
        return ops.where(is_padding, rows.detach(), rows)


class Dropout(Module):
    """In training, zeros each element with the probability `p`, and divides the rest by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = probability(p, "p")

    def forward(self, x: Data) -> Any:
        """Drops elements of `x` in training, and otherwise leaves it as it is."""
        return ops.dropout(x, self.p, self.training)


class Flatten(Module):
    """Merges the dimensions from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Data) -> Any:
        """Reshapes `x`, to a view where its strides allow one."""
        first, last = axis_of(self.start_dim, x.ndim, "start_dim"), axis_of(self.end_dim, x.ndim, "end_dim")
        if first > last:
            raise CallArgumentError(f"start_dim is {self.start_dim}, which comes after end_dim, {self.end_dim}")
        return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


class ReLU(Module):
    """Applies `ops.relu`. `inplace` is accepted, but the result is always a new array."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Data) -> Any:
        """Gives `maximum(x, 0)`."""
        return ops.relu(x)


class GELU(Module):
    """Applies `ops.gelu`. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Data) -> Any:
        """Gives the GELU of each element."""
        return ops.gelu(x, approximate=self.approximate)


class Tanh(Module):
    """Applies `ops.tanh`."""

    def forward(self, x: Data) -> Any:
        """Gives the hyperbolic tangent of each element."""
        return ops.tanh(x)


class Sigmoid(Module):
    """Applies `ops.sigmoid`."""

    def forward(self, x: Data) -> Any:
        """Gives `1 / (1 + exp(-x))`."""
        return ops.sigmoid(x)

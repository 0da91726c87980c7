"""GPT-2 with a cache of keys and values, for one sequence."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from examples.gpt2 import kernels
from kgen import ops

PRECISIONS = ("f32", "f16", "q8")
_SHORTEST_PROMPT = 16


@dataclass(frozen=True)
class Config:
    """Named as in a checkpoint's config.json. The defaults are those of the smallest GPT-2."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = 50256


class _Layer(NamedTuple):
    """The arguments of its kernels."""

    cache: kg.Array
    cache_by_head: kg.Array
    attention_in: tuple[kg.Array, ...]
    attention_out: tuple[kg.Array, ...]
    mlp_in: tuple[kg.Array, ...]
    mlp_out: tuple[kg.Array, ...]


def _attention(cache: kg.Array, position: int, count: int) -> Any:
    if count == 1:
        # A slice that grew with the position could not be replayed, so these take the whole cache and mask it.
        return kernels.attend(cache, position, kernels.score(cache, position))
    q, k, v = (ops.swapaxes(cache[part, None, :, :, :count], 2, 3) for part in range(3))
    return ops.swapaxes(ops.attention(q, k, v, causal=True), 1, 2).reshape(count, -1)


class GPT2:
    """Lives on the device that is current when it is made. `weights` has the names and layout of a checkpoint."""

    def __init__(self, config: Config, weights: Mapping[str, Any], precision: str = "f32") -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        self.config, self.precision = config, precision
        dtype = kg.f32 if precision == "f32" else kg.f16
        weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}

        def read(name: str) -> Any:
            if name not in weights:
                raise ValueError(f"the checkpoint has no tensor {name}")
            return np.asarray(weights[name], np.float32)

        def weight(matrix: Any) -> tuple[kg.Array, ...]:
            return ops.quantize_q8(kg.asarray(matrix)) if precision == "q8" else (kg.asarray(matrix, dtype),)

        def norm(name: str) -> kg.Array:
            return kg.asarray(np.stack([read(f"{name}.weight"), read(f"{name}.bias")]))

        def linear(name: str) -> tuple[kg.Array, ...]:
            return kg.asarray(read(f"{name}.bias")), *weight(read(f"{name}.weight").T)

        def layer(name: str) -> _Layer:
            cache = ops.zeros((3 * config.n_embd, config.n_positions), dtype)
            return _Layer(
                cache,
                cache.reshape(3, config.n_head, -1, config.n_positions),
                (norm(f"{name}.ln_1"), *linear(f"{name}.attn.c_attn")),
                linear(f"{name}.attn.c_proj"),
                (norm(f"{name}.ln_2"), *linear(f"{name}.mlp.c_fc")),
                linear(f"{name}.mlp.c_proj"),
            )

        self._vocabulary, self._places = weight(read("wte.weight")), kg.asarray(read("wpe.weight"))
        self._layers, self._final_norm = [layer(f"h.{n}") for n in range(config.n_layer)], norm("ln_f")
        self.device = self._places.device
        self.length = 0
        """How many tokens the cache holds."""
        self.captured = kg.capture(self._forward)

    def _forward(self, tokens: kg.Array, position: int) -> tuple[kg.Array, kg.Array]:
        """Takes one token at `position`, or a padded prompt that ends there."""
        eps = self.config.layer_norm_epsilon
        x = kernels.embed(tokens, position, self._places, *self._vocabulary)
        for layer in self._layers:
            kernels.remember(layer.cache, position, x, *layer.attention_in, eps=eps)
            attended = _attention(layer.cache_by_head, position, len(tokens))
            x = kernels.add_projection(x, attended, *layer.attention_out)
            x = kernels.add_projection(x, kernels.expand(x, *layer.mlp_in, eps=eps), *layer.mlp_out)
        logits = kernels.predict(x, position, self._final_norm, *self._vocabulary, eps=eps)
        return logits, ops.argmax(logits, axis=0, keepdims=True)

    def prefill(self, prompt: Sequence[int]) -> tuple[kg.Array, kg.Array]:
        """Starts a new sequence. Gives the next token's logits, and the likeliest token as an array of one."""
        count, most = len(prompt), self.config.n_positions
        if not 0 < count <= most:
            raise ValueError(f"the prompt must have from 1 to {most} tokens, but has {count}")
        # Padding to a power of two leaves few shapes to compile. No token attends to it, and steps overwrite it.
        tokens = np.zeros(min(max(1 << (count - 1).bit_length(), _SHORTEST_PROMPT), most), np.int32)
        tokens[:count] = prompt
        logits, likeliest = self.captured(kg.asarray(tokens, device=self.device), count - 1)
        self.length = count
        return logits, likeliest

    def step(self, token: kg.Array) -> tuple[kg.Array, kg.Array]:
        """Appends a token, an i32 array of one, and gives what `prefill` does. Nothing waits for the device."""
        if token.shape != (1,):
            raise ValueError(f"a step takes one token, not an array of the shape {token.shape}")
        if self.length == self.config.n_positions:
            raise ValueError(f"the context is full: it holds {self.length} tokens")
        logits, likeliest = self.captured(token, self.length)
        self.length += 1
        return logits, likeliest

    def generate(self, prompt: Sequence[int], temperature: float = 0.0, seed: int | None = None) -> Iterator[int]:
        """Yields tokens until the text ends or the context is full. At a temperature of 0 they are the likeliest."""
        if not temperature >= 0:
            raise ValueError(f"the temperature must be 0 or more, not {temperature}")
        random = np.random.default_rng(seed)
        logits, token = self.prefill(prompt)
        while True:
            if temperature:
                # The largest logit under Gumbel noise is a draw from the softmax.
                drawn = np.argmax(logits.numpy() + temperature * random.gumbel(size=logits.shape))
                token = kg.asarray(np.array([drawn], np.int32), device=self.device)
            if (chosen := int(token.item())) == self.config.eos_token_id:
                return
            yield chosen
            if self.length == self.config.n_positions:
                return
            logits, token = self.step(token)

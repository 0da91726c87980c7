"""Builds a page on which GPT-2 continues a text, and serves it. The cache of keys and values is the bundle's state.

python -m examples.browser.generate [PORT]
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

import kgen as kg
from examples.browser.build import serve
from examples.browser.sites import HERE, add_tokeniser, copy_page
from examples.gpt2.checkpoint import locate, read_config
from examples.gpt2.model import Config
from kgen import ops

MODEL = "openai-community/gpt2"
CONTEXT = 256
"""The tokens that the cache holds. It is part of the download, so the page keeps it short of the model's 1,024."""


class GPT2:
    """GPT-2 in plain ops, with its matrices and its cache in f16. `weights` is a checkpoint of Hugging Face."""

    def __init__(self, config: Config, weights: Mapping[str, Any], context: int) -> None:
        self.config = config
        named = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
        self.weights = {name: kg.asarray(x, kg.f16 if x.ndim > 1 else kg.f32) for name, x in named.items()}
        shape = (1, config.n_head, context, config.n_embd // config.n_head)
        for layer in range(config.n_layer):
            self.weights |= {f"h.{layer}.cache.{part}": ops.zeros(shape, kg.f16) for part in ("keys", "values")}

    def state_dict(self) -> dict[str, kg.Array]:
        """The names under which a bundle stores the arrays."""
        return self.weights

    def __call__(self, tokens: kg.Array, position: int) -> kg.Array:
        """Takes the tokens from `position` on, and gives the logits of the one after them."""
        table, places = self.weights["wte.weight"], position + ops.arange(tokens.shape[0])
        x = ops.embedding(tokens, table).astype(kg.f32) + ops.embedding(places, self.weights["wpe.weight"])
        for layer in (f"h.{number}" for number in range(self.config.n_layer)):
            x = x + self._linear(self._attend(self._norm(x, f"{layer}.ln_1"), layer, position), f"{layer}.attn.c_proj")
            wide = ops.gelu(self._linear(self._norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"), "tanh")
            x = x + self._linear(wide, f"{layer}.mlp.c_proj")
        return ops.linear(self._norm(x[-1], "ln_f"), table)

    def _attend(self, x: kg.Array, layer: str, position: int) -> kg.Array:
        count, end = x.shape[0], position + x.shape[0]
        parts = self._linear(x, f"{layer}.attn.c_attn").reshape(count, 3, 1, self.config.n_head, -1)
        q, k, v = (parts[:, part].transpose(1, 2, 0, 3) for part in range(3))
        keys, values = self.weights[f"{layer}.cache.keys"], self.weights[f"{layer}.cache.values"]
        keys[:, :, position:end], values[:, :, position:end] = k, v
        heads = ops.attention(q, keys, values, causal=True, key_length=end, query_offset=position)
        return heads[0].swapaxes(0, 1).reshape(count, self.config.n_embd)

    def _norm(self, x: kg.Array, name: str) -> kg.Array:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ops.layer_norm(x, weight, bias, self.config.layer_norm_epsilon)

    def _linear(self, x: kg.Array, name: str) -> kg.Array:
        return ops.linear(x, self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"])


def build(site: Path, folder: Path) -> None:
    """`folder` holds a checkpoint."""
    config = read_config(folder)
    with kg.device("cpu"):
        gpt2 = GPT2(config, load_file(folder / "model.safetensors"), CONTEXT)
    # One plan is for a prompt, and one for each token after it.
    typical = [{"L": 16, "position": 1}, {"L": 1, "position": CONTEXT // 4}]
    kg.compile(gpt2, "i32[L], i32", typical=typical, name="gpt2").save(site, host="js")
    (site / "settings.json").write_text(json.dumps({"context": CONTEXT, "end_token": config.eos_token_id}))
    add_tokeniser(folder / "tokenizer.json", site)
    copy_page("generate", site)


if __name__ == "__main__":
    build(HERE / "build" / "generate", locate(MODEL))
    serve(HERE / "build" / "generate")

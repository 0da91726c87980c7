"""Checks and times GPT-2 at batch 1, with random weights, beside Transformers on PyTorch.

Every contender takes the same prompt, then decodes greedily with the choice made on the device.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers

import kgen as kg
from benchmarks.cuda_graphs import graphed
from examples.gpt2.model import GPT2, Config

SMALL = Config(vocab_size=101, n_positions=40, n_embd=64, n_layer=2, n_head=2, eos_token_id=None)
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "q8": 6e-2}
"""The largest error in a logit, as a share of the largest one. The answer is Transformers in f32."""
_CHECKED_STEPS, _ROUNDS = 4, 3


class Decoder(Protocol):
    """Both methods give the logits, and an array that holds the likeliest token."""

    def prefill(self, prompt: list[int]) -> tuple[Any, Any]: ...
    def step(self, token: Any) -> tuple[Any, Any]: ...


class Eager:
    """The model's own forward pass and cache, without the further overhead of `generate`."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache = model, None

    def prefill(self, prompt: list[int]) -> tuple[Any, Any]:
        self.cache = None
        return self.step(torch.tensor(prompt, device=self.model.device))

    def step(self, token: Any) -> tuple[Any, Any]:
        output = self.model(token[None], self.cache, use_cache=True, logits_to_keep=1)
        self.cache, logits = output.past_key_values, output.logits[0, -1]
        return logits, logits.argmax(0, keepdim=True)


class Graphed:
    """The model's layers over a cache of fixed size, with a step compiled, and replayed as a CUDA graph.

    The prompt is run eagerly.
    """

    def __init__(self, model: Any) -> None:
        self.model, config, device = model, model.config, model.device
        shape = (config.n_layer, 2, 1, config.n_head, config.n_positions, config.n_embd // config.n_head)
        self.cache = torch.zeros(shape, dtype=model.dtype, device=device)
        self.token, self.position = (torch.zeros(1, dtype=torch.long, device=device) for _ in range(2))
        self.places = torch.arange(config.n_positions, device=device)
        if device.type == "cuda":
            self.run_step = graphed(functools.partial(torch.compile(self._forward), self.token, self.position))
        else:
            self.run_step = functools.partial(self._forward, self.token, self.position)

    def _forward(self, tokens: Any, positions: Any) -> tuple[Any, Any]:
        body, count = self.model.transformer, len(tokens)
        x = body.wte(tokens) + body.wpe(positions)
        mask = x.new_zeros(1, 1, count, len(self.places)).masked_fill_(self.places > positions[:, None], -torch.inf)
        for block, cache in zip(body.h, self.cache, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).view(1, count, 3, self.model.config.n_head, -1)
            qkv = qkv.permute(2, 0, 3, 1, 4)
            cache.index_copy_(3, positions, qkv[1:])
            attended = torch.nn.functional.scaled_dot_product_attention(qkv[0], cache[0], cache[1], mask)
            x = x + block.attn.c_proj(attended.transpose(1, 2).reshape(count, -1))
            hidden = torch.nn.functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + block.mlp.c_proj(hidden)
        logits = self.model.lm_head(body.ln_f(x[-1:]))[0]
        return logits, logits.argmax(0, keepdim=True)

    def prefill(self, prompt: list[int]) -> tuple[Any, Any]:
        self.position.fill_(len(prompt) - 1)
        return self._forward(torch.tensor(prompt, device=self.model.device), self.places[: len(prompt)])

    def step(self, token: Any) -> tuple[Any, Any]:
        self.token.copy_(token)
        self.position += 1
        return self.run_step()


def random_model(config: Config, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**dataclasses.asdict(config), bos_token_id=None))
    # Biases start at 0 and gains at 1, where leaving them out would pass the check.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model.train(False)


def error(decoder: Decoder, prompt: list[int], judge: Any) -> float:
    rows, tokens = [], []
    logits, token = decoder.prefill(prompt)
    for _ in range(_CHECKED_STEPS + 1):
        rows.append(np.float32(logits.cpu() if isinstance(logits, torch.Tensor) else logits.numpy()))
        tokens.append(int(token.item()))
        logits, token = decoder.step(token)
    answer = judge(torch.tensor([prompt + tokens[:-1]], device=judge.device)).logits[0, len(prompt) - 1 :].cpu().numpy()
    return float(np.abs(np.array(rows) - answer).max() / np.abs(answer).max())


def speeds(decoder: Decoder, prompt: list[int], steps: int) -> dict[str, float]:
    """Medians of a few rounds, after one to warm up."""

    def one_round(reads_each: bool) -> tuple[float, float]:
        start = time.perf_counter()
        _, token = decoder.prefill(prompt)
        token.item()
        middle = time.perf_counter()
        for _ in range(steps):
            _, token = decoder.step(token)
            if reads_each:
                token.item()
        token.item()
        return middle - start, steps / (time.perf_counter() - middle)

    one_round(False)
    queued, streamed = ([one_round(reads_each) for _ in range(_ROUNDS)] for reads_each in (False, True))
    return {
        "queued": statistics.median(rate for _, rate in queued),
        "streamed": statistics.median(rate for _, rate in streamed),
        "prefill": statistics.median(seconds for seconds, _ in queued + streamed),
    }


def table_row(row: dict[str, Any], eager: dict[str, Any]) -> str:
    rates = [f"{row[way]:,.0f} ({row[way] / eager[way]:.1f}x)" for way in ("queued", "streamed")]
    return f"| {row['name']} | {' | '.join(rates)} | {row['prefill'] * 1e3:.2f} | {row['error']:.1e} |"


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, with PyTorch on the CPU and no graph")
    parser.add_argument("--routes", default="vulkan/f16,wgpu/f16,vulkan/f32,vulkan/q8", help="each is device/precision")
    parser.add_argument("--json", type=Path, default=Path("decoding.json"))
    options = parser.parse_args(arguments)
    config, place, length, steps = (SMALL, "cpu", 16, 5) if options.small else (Config(), "cuda", 512, 64)
    judge, half = random_model(config, place), random_model(config, place).half()
    weights = {name: tensor.cpu().numpy() for name, tensor in judge.transformer.state_dict().items()}
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=length).tolist()
    card = "the CPU" if options.small else torch.cuda.get_device_name()
    setting = f"{card}, PyTorch {torch.__version__}, Transformers {transformers.__version__}"
    rows: list[dict[str, Any]] = []

    def run(name: str, precision: str, make: Callable[[], Decoder]) -> None:
        """Each row is saved and printed at once, so that a later failure loses nothing."""
        decoder = make()
        if not (off := error(decoder, prompt, judge)) <= TOLERANCES[precision]:
            raise AssertionError(f"{name}: the logits are off by {off:.2g}")
        rows.append({"name": f"{name}, {precision}", "error": off, **speeds(decoder, prompt, steps)})
        options.json.write_text(json.dumps({"setting": setting, "rows": rows}, indent=1) + "\n")
        print(table_row(rows[-1], rows[0]), flush=True)

    def run_kgen(route: str, precision: str) -> None:
        with kg.device(route):
            run(f"kgen on {route}", precision, lambda: GPT2(config, weights, precision))

    print(f"{steps} tokens after a prompt of {length}, on {setting}\n")
    print("| | tokens a second | reading each one | prefill, ms | error |\n| --- | --- | --- | --- | --- |")
    run("Transformers, eager", "f16", lambda: Eager(half))
    failed = []
    for route in options.routes.split(","):
        try:
            run_kgen(*route.split("/"))
        except (kg.Error, AssertionError):
            traceback.print_exc()
            failed.append(route)
    run("PyTorch, " + ("fixed cache" if options.small else "compiled, in a CUDA graph"), "f16", lambda: Graphed(half))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

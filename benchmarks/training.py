"""Checks and times optimisers, fused expressions and whole training steps beside PyTorch.

A captured step is held against `torch.compile` in a CUDA graph, and all else against PyTorch's eager mode.
"""

import argparse
import copy
import functools
import json
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks import measure
from benchmarks.cuda_graphs import graphed
from examples import mnist, transformer
from kgen import ops, optim

Row = dict[str, Any]
"""Has a `name`, a `unit`, a `target`, and a figure for "torch" and for each route."""

_CHECKED_STEPS = 4
_TRAINING_TOLERANCE = 1e-3
"""In norm. Rounding alone can flip a ReLU or a maximum, and with it a whole term of a gradient."""


@dataclass(frozen=True)
class Setting:
    peer: str = "cuda"
    elements: int = 2**26
    images: tuple[int, int] = (256, 28)
    """The batch and the side."""
    batch: int = 16
    transformer: tuple[int, ...] = (256, 256, 256, 4, 4)
    """Symbols, length, width, heads and layers."""
    steps: int = 1000
    warm_up: float = 0.3

    def time_peer(self, call: Callable[[], object]) -> float:
        return measure.seconds(call, torch.cuda.synchronize if self.peer == "cuda" else tuple, self.warm_up) * 1e3

    def time(self, call: Callable[[], object], route: str) -> float:
        return measure.seconds(call, kg.device(route).synchronize, self.warm_up) * 1e3

    def normal(self, count: int) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [torch.randn(self.elements, device=self.peer) for _ in range(count)]


SMALL = Setting("cpu", 2**12, (4, 8), 2, (16, 8, 16, 2, 1), 10, 0.0)


def adamw(routes: Sequence[str], setting: Setting) -> Iterator[Row]:
    options, (start, grad) = {"lr": 0.1, "weight_decay": 0.1}, setting.normal(2)

    def peer(dtype: torch.dtype) -> tuple[torch.Tensor, Callable[[], object]]:
        param = torch.nn.Parameter(start.to(dtype, copy=True))
        param.grad = grad.to(dtype)
        return param.detach(), torch.optim.AdamW([param], fused=True, **options).step

    answer, exact = peer(torch.float64)
    for _ in range(_CHECKED_STEPS):
        exact()
    row = _row(f"AdamW step, {setting.elements:,} f32 (PyTorch's fused one)", "ms", "1.1")
    row["torch"], hosts = setting.time_peer(peer(torch.float32)[1]), [x.cpu().numpy() for x in (start, grad)]
    for route in routes:
        param = kg.asarray(hosts[0], device=route, requires_grad=True)
        param.grad, step = hosts[1], optim.AdamW([param], **options).step
        for _ in range(_CHECKED_STEPS):
            step()
        measure.error(param, answer)
        row[route] = setting.time(step, route)
    yield row


def _eight_ops(kit: Any, x: Any, y: Any) -> Any:
    return kit.tanh(kit.relu(x * y + 0.5) * 2 - y) * kit.sigmoid(x)


def chain(routes: Sequence[str], setting: Setting) -> Iterator[Row]:
    inputs, row = setting.normal(2), _row(f"eight pointwise ops, {setting.elements:,} f32", "ms", "4")
    answer, hosts = _eight_ops(torch, *(x.double() for x in inputs)), [x.cpu().numpy() for x in inputs]
    row["torch"] = setting.time_peer(lambda: _eight_ops(torch, *inputs))
    for route in routes:
        call = functools.partial(_eight_ops, ops, *(kg.asarray(x, device=route) for x in hosts))
        measure.error(call(), answer)
        row[route] = setting.time(lambda call=call: kg.eval(call()), route)
    yield row


class PeerBlock(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        nn = torch.nn
        self.norm1, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.sharpness = nn.Parameter(torch.ones(2 * width))

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False, attn_mask=future, is_causal=True)[0]
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(gate * torch.sigmoid(self.sharpness * gate) * value)


class PeerTransformer(torch.nn.Module):
    """The example's, with the same keys."""

    def __init__(self, symbols: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.positions = torch.nn.Embedding(symbols, width), torch.nn.Module()
        self.positions.register_buffer("pe", torch.randn(length, 1, width))
        self.register_buffer("future", torch.full((length, length), -torch.inf).triu(1), persistent=False)
        self.blocks = torch.nn.ModuleList(PeerBlock(width, heads) for _ in range(layers))
        self.norm, self.head = torch.nn.LayerNorm(width), torch.nn.Linear(width, symbols)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions.pe[:, 0]
        for block in self.blocks:
            x = block(x, self.future)
        return self.head(self.norm(x))


def _stepper(model: Any, optimizer: Any, cross_entropy: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        logits = model(inputs)
        loss = cross_entropy(logits.reshape(-1, logits.shape[-1]), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _trace(call: Callable[[], Any], model: Any) -> list[np.ndarray]:
    """The first gradients, and the losses of the first steps."""

    def host(x: Any) -> np.ndarray:
        return np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x).ravel()

    losses = [call()]
    grads = np.concatenate([host(p.grad) for _, p in sorted(model.named_parameters())])
    losses += [call() for _ in range(_CHECKED_STEPS - 1)]
    return [grads, np.concatenate([host(loss) for loss in losses])]


def _check(got: list[np.ndarray], answer: list[np.ndarray]) -> None:
    for what, ours, exact in zip(("gradients", "losses"), got, answer, strict=True):
        if not (off := np.linalg.norm(ours - exact) / np.linalg.norm(exact)) <= _TRAINING_TOLERANCE:
            raise AssertionError(f"wrong {what}: off by {off:.2g}")


def _training(
    name: str, make: Callable[[], Any], peer: Any, batch: list[torch.Tensor], routes: Sequence[str], setting: Setting
) -> Iterator[Row]:
    def peer_run(dtype: torch.dtype, compiled: bool = False) -> tuple[Callable[[], Any], Any]:
        model = copy.deepcopy(peer).to(setting.peer, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=compiled)
        step = _stepper(torch.compile(model) if compiled else model, optimizer, functional.cross_entropy)
        given = [x.to(setting.peer, dtype if x.is_floating_point() else None) for x in batch]
        return functools.partial(step, *given), model

    answer, peer_time = _trace(*peer_run(torch.float64)), setting.time_peer(peer_run(torch.float32)[0])
    eager, captured = (_row(f"{name}, {how}", "ms") | {"torch": peer_time} for how in ("eager", "captured"))
    if setting.peer == "cuda":
        captured["torch"] = setting.time_peer(graphed(peer_run(torch.float32, compiled=True)[0]))
    held = _row(f"{name}, device memory", "MiB")
    growth = _row(f"{name}, its growth over {setting.steps:,} steps", "MiB", "0")
    for route in routes:
        with kg.device(route) as device:
            pool = device._context.pool
            pool._release(pool.held_bytes)
            before = pool.held_bytes
            given = [kg.asarray(x.numpy(), kg.f32 if x.is_floating_point() else kg.i32) for x in batch]
            for row, wrap in ((eager, lambda step: step), (captured, kg.capture)):
                model = make()
                model.load_state_dict(peer.state_dict())
                call = functools.partial(
                    wrap(_stepper(model, optim.AdamW(model.parameters()), ops.cross_entropy)), *given
                )
                _check(_trace(call, model), answer)
                row[route] = setting.time(call, route)
                if row is eager:
                    held[route] = (pool.held_bytes - before) / 2**20
                if row is eager and name.startswith("CNN"):
                    for _ in range(setting.steps):
                        call()
                    growth[route] = (pool.held_bytes - before) / 2**20 - held[route]
            if not call.func.cache_info().replays:
                raise AssertionError("the captured step was never replayed")
            del model, call, given
    yield from (row for row in (eager, captured, held, growth) if routes[0] in row)


def cnn(routes: Sequence[str], setting: Setting) -> Iterator[Row]:
    torch.manual_seed(0)
    (count, side), name = setting.images, "CNN step, {} images of {} x {}".format(*setting.images, setting.images[1])
    batch = [torch.rand(count, 1, side, side), torch.randint(10, (count,))]
    return _training(name, lambda: mnist.cnn(side), mnist.cnn(side, torch.nn), batch, routes, setting)


def small_transformer(routes: Sequence[str], setting: Setting) -> Iterator[Row]:
    torch.manual_seed(0)
    symbols, length, width, _, layers = sizes = setting.transformer
    name = f"transformer step, {setting.batch} x {length} tokens, width {width}, depth {layers}"
    batch = [torch.randint(symbols, (setting.batch, length)), torch.randint(symbols, (setting.batch * length,))]
    return _training(name, lambda: transformer.Transformer(*sizes), PeerTransformer(*sizes), batch, routes, setting)


PARTS = {"adamw": adamw, "chain": chain, "cnn": cnn, "transformer": small_transformer}


def _row(name: str, unit: str, target: str = "") -> Row:
    return {"name": name, "unit": unit, "target": target, "torch": None}


def rows(routes: Sequence[str], setting: Setting | None = None, parts: Sequence[str] = tuple(PARTS)) -> Iterator[Row]:
    for part in parts:
        yield from PARTS[part](routes, setting or Setting())


def heading(routes: Sequence[str]) -> str:
    columns = ["work", "PyTorch", *(cell for route in routes for cell in (route, "ratio")), "target"]
    return f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|"


def line(row: Row, routes: Sequence[str]) -> str:
    """Ratios are to PyTorch's speed."""
    cells = [row["name"], f"{row['torch']:.3f} {row['unit']}" if row["torch"] else ""]
    for route in routes:
        figure = f"{row[route]:.{3 if row['unit'] == 'ms' else 1}f} {row['unit']}"
        cells += [figure, f"{row['torch'] / row[route]:.2f}" if row["torch"] else ""]
    return f"| {' | '.join(cells)} | {row['target']} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--routes", default="wgpu,vulkan")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and PyTorch on the CPU: a test of the script")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    routes, found, start = options.routes.split(","), [], time.perf_counter()
    print(f"{'CPU' if options.small else measure.prepare_peer()}, PyTorch {torch.__version__}\n\n{heading(routes)}")
    failed = []
    for part in options.parts or PARTS:
        try:
            for row in rows(routes, SMALL if options.small else None, [part]):
                print(line(row, routes), flush=True)
                found.append(row)
        except (AssertionError, kg.Error):
            traceback.print_exc()
            failed.append(part)
    if options.json:
        options.json.write_text(json.dumps(found, indent=1) + "\n")
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

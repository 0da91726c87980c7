"""Checks and times whole models under `kg.capture`, beside `torch.compile` in a CUDA graph.

Each contender has a process of its own. All compile side by side with cold caches, and then take turns to be timed.
"""

import argparse
import functools
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from benchmarks.models import bert, llama, resnet
from benchmarks.models.weights import Model, Weights
from benchmarks.timing import WAKING_SECONDS, seconds
from kgen import ops

_TOLERANCE = 2e-2
"""The largest error, as a share of the largest result. Both sides round to f16 after every op."""


class Case(NamedTuple):
    build: Callable[..., Model]
    target: float
    """The least ratio to PyTorch's speed that Vulkan should reach."""


CASES = {
    "ResNet-50, batch 1": Case(functools.partial(resnet.build, batch=1), 1.0),
    "ResNet-50, batch 32": Case(functools.partial(resnet.build, batch=32), 0.7),
    "BERT-base, 1 x 128": Case(functools.partial(bert.build, batch=1), 0.8),
    "BERT-base, 32 x 128": Case(functools.partial(bert.build, batch=32), 0.55),
    "Llama 1B, one token at 1,024": Case(functools.partial(llama.build, prefill=False), 1.0),
    "Llama 1B, prefill of 512": Case(functools.partial(llama.build, prefill=True), 0.55),
}


class Contender(NamedTuple):
    """A model that is ready to be timed. `facts` has its output, and whatever else is to be reported."""

    call: Callable[[], Any]
    wait: Callable[[], Any]
    facts: dict[str, Any]


def in_kgen(name: str, route: str, options: argparse.Namespace) -> Contender:
    device = kg.device(route)
    model = CASES[name].build(ops, Weights(functools.partial(kg.asarray, device=device)), options.small)
    call = functools.partial(kg.capture(model.forward), *model.arguments)
    device.synchronize()
    start = time.perf_counter()
    call().numpy()
    first_call = time.perf_counter() - start
    facts = {"output": call().numpy(), "first_call": first_call}
    if not call.func.cache_info().replays:
        raise AssertionError("the captured model was not replayed")
    return Contender(call, device.synchronize, facts)


def in_pytorch(name: str, options: argparse.Namespace) -> Contender:
    import torch

    from benchmarks.cuda_graphs import graphed

    def place(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array).to("cpu" if options.small else "cuda")
        # Channels last is PyTorch's best layout for images in f16.
        return tensor.contiguous(memory_format=torch.channels_last) if "ResNet" in name and array.ndim == 4 else tensor

    torch.set_grad_enabled(False)
    model = CASES[name].build(torch.nn.functional, Weights(place), options.small)
    if options.small:
        call = functools.partial(model.forward, *model.arguments)
        return Contender(call, tuple, {"output": call().numpy(), "card": f"the CPU, PyTorch {torch.__version__}"})
    call = graphed(
        functools.partial(model.forward if options.eager else torch.compile(model.forward), *model.arguments)
    )
    card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    return Contender(call, torch.cuda.synchronize, {"output": call().cpu().numpy(), "card": card})


def work(name: str, route: str, options: argparse.Namespace, ready: Any, turn: Any, results: Any) -> None:
    """The life of one process. It reports None if it fails, and waits for the others either way."""
    facts = contender = None
    try:
        contender = in_pytorch(name, options) if route == "torch" else in_kgen(name, route, options)
    except Exception:
        traceback.print_exc()
    if ready.wait() == 0 and contender and not options.small:
        seconds(contender.call, contender.wait, WAKING_SECONDS)
    ready.wait()
    try:
        with turn:
            facts = contender and timed(contender, route, options)
    finally:
        results.put((name, route, facts))
        # To free many buffers slows the device for a while, so no process ends before all are timed.
        ready.wait()


def timed(contender: Contender, route: str, options: argparse.Namespace) -> dict[str, Any]:
    facts = contender.facts | {"seconds": seconds(contender.call, contender.wait, 0 if options.small else 0.2)}
    if route != "torch":
        with kg.profile() as profile:
            contender.call()
        facts |= {"dispatches": len(profile.events), "profile": [(*each[:3], each.seconds) for each in profile.events]}
    return facts


def table(found: dict[tuple[str, str], Any], names: Sequence[str], routes: Sequence[str]) -> list[str]:
    """Raises if a result is missing or wrong."""
    columns = ["model", "PyTorch, µs", *(f"{route}{part}" for route in routes for part in (", µs", ", ratio"))]
    lines = [f"| {' | '.join(columns)} | target | dispatches | first call, s |", "| --- " * (len(columns) + 3) + "|"]
    for name in names:
        peer, ours = found[name, "torch"], [found[name, route] for route in routes]
        if peer is None or None in ours:
            raise SystemExit(f"{name} failed")
        cells = [name, f"{peer['seconds'] * 1e6:,.0f}"]
        for route, facts in zip(routes, ours, strict=True):
            answer = peer["output"].astype(np.float32)
            if not (off := np.abs(facts["output"] - answer).max() / np.abs(answer).max()) <= _TOLERANCE:
                raise SystemExit(f"{name} on {route} is off by {off:.2g}")
            cells += f"{facts['seconds'] * 1e6:,.0f}", f"{peer['seconds'] / facts['seconds']:.2f}"
        cells += str(CASES[name].target), str(ours[0]["dispatches"]), f"{ours[0]['first_call']:.1f}"
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--routes", default="vulkan,wgpu")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and PyTorch on the CPU: a test of the script")
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out, which takes a minute")
    parser.add_argument("--json", type=Path, help="write the times here too, with that of each dispatch")
    options = parser.parse_args(arguments)
    names = [name for name in CASES if not options.words or any(word in name for word in options.words)]
    routes, context = options.routes.split(","), multiprocessing.get_context("spawn")
    jobs = [(name, route) for name in names for route in ("torch", *routes)]
    if not jobs:
        parser.error(f"no model has any of {options.words} in its name")
    shared = context.Barrier(len(jobs)), context.Lock(), context.Queue()
    with tempfile.TemporaryDirectory() as caches:
        workers = []
        for number, job in enumerate(jobs):
            cache = f"{caches}/{number}"
            os.environ.update(KGEN_CACHE_DIR=cache, __GL_SHADER_DISK_CACHE="0", TORCHINDUCTOR_COMPILE_THREADS="2")
            workers.append(context.Process(target=work, args=(*job, options, *shared)))
            workers[-1].start()
        found = {(name, route): facts for name, route, facts in (shared[2].get() for _ in jobs)}
        for worker in workers:
            worker.join()
    if options.json:
        rows = [
            {"model": name, "route": route, **(facts or {}), "output": None} for (name, route), facts in found.items()
        ]
        options.json.write_text(json.dumps(rows) + "\n")
    lines = table(found, names, routes)
    print(found[names[0], "torch"]["card"], "", *lines, sep="\n")

"""Checks and times one call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

TOLERANCES = {np.dtype("f4"): 3e-5, np.dtype("f2"): 3e-3}
"""The largest error, as a share of the answer's largest magnitude."""


def seconds(call: Callable[[], object], wait: Callable[[], object], warm_up: float = 0.5, batch: float = 0.03) -> float:
    """The median of five batches of calls, each with one wait at its end."""

    def each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    each(1)
    count, until = 2, time.perf_counter() + warm_up
    while True:
        count = min(max(int(batch / each(count)), 2), 2000)
        if time.perf_counter() > until:
            return statistics.median(each(count) for _ in range(5))


def error(result: Any, answer: torch.Tensor) -> float:
    """Raises if a result is off by more than its type allows."""
    got = np.asarray(result)
    off = float((torch.as_tensor(got).to(answer.device) - answer).abs().max() / answer.abs().max())
    if got.shape != answer.shape or not off <= TOLERANCES[got.dtype]:
        raise AssertionError(f"wrong result: shape {got.shape}, off by {off:.2g}")
    return off


def rate(amount: float, unit: str, time: float) -> float:
    return amount / time / (1e9 if unit == "GB/s" else 1e12)


def prepare_peer() -> str:
    """Holds PyTorch to true f32, lets it search its convolutions, and names the card."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch.cuda.get_device_name()

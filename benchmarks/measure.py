"""Checks results against PyTorch's, and reports speeds."""

from typing import Any

import numpy as np
import torch

from benchmarks.timing import WAKING_SECONDS, seconds

__all__ = ["error", "prepare_peer", "rate", "seconds", "wake"]

TOLERANCES = {np.dtype("f4"): 3e-5, np.dtype("f2"): 3e-3, np.dtype("i4"): 0, np.dtype("u1"): 1 / 255}
"""The largest error, as a share of the answer's largest magnitude. A pixel may round the other way."""


def error(result: Any, answer: Any, is_exact: bool = True) -> float:
    """Raises if a result is off by more than its type allows. An answer that is not exact may be as far off itself."""
    if isinstance(answer, tuple):
        return max(error(*pair, is_exact) for pair in zip(result, answer, strict=True))
    got = np.asarray(result)
    if got.shape != answer.shape:
        raise AssertionError(f"wrong result: shape {got.shape}, not {answer.shape}")
    wanted = answer.double()
    off = float((torch.as_tensor(got).to(answer.device) - wanted).abs().max() / wanted.abs().max())
    if not off <= TOLERANCES[got.dtype] * (1 if is_exact else 2):
        raise AssertionError(f"wrong result: off by {off:.2g}")
    return off


def rate(amount: float, unit: str, time: float) -> float:
    return amount / time / (1e9 if unit == "GB/s" else 1e12)


def wake() -> None:
    """Keeps the GPU busy until it is at full speed."""
    x = torch.zeros(2**26, device="cuda")
    seconds(x.neg_, torch.cuda.synchronize, WAKING_SECONDS)


def prepare_peer() -> str:
    """Holds PyTorch to true f32, lets it search its convolutions, and names the card."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch.cuda.get_device_name()

"""What a benchmark's case is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import kgen as kg

_BLOCK = 1_000_003
"""Large arrays repeat a random block of this prime length, which is quick and lines up with no row."""
_WGPU_SHARE = 0.9
"""A target on wgpu, as a share of that on Vulkan."""


class Random(NamedTuple):
    """An array that is drawn only when a case runs: normal floats of deviation `scale`, or integers below it."""

    shape: tuple[int, ...]
    dtype: Any = np.float32
    scale: float = 1.0

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        size = math.prod(self.shape)
        if np.dtype(self.dtype).kind == "f":
            block = rng.standard_normal(min(size, _BLOCK), np.float32) * np.float32(self.scale)
        else:
            block = rng.integers(0, int(self.scale), min(size, _BLOCK))
        return np.resize(block.astype(self.dtype), size).reshape(self.shape)


def f32(*shape: int, scale: float = 1.0) -> Random:
    return Random(shape, np.float32, scale)


def f16(*shape: int, scale: float = 1.0) -> Random:
    return Random(shape, np.float16, scale)


def below(limit: int, *shape: int, dtype: Any = np.int32) -> Random:
    return Random(shape, dtype, limit)


def uniform(low: float, high: float, *shape: int) -> np.ndarray:
    """Floats that are spread evenly over a range. Other arguments give unrelated ones."""
    size = math.prod(shape)
    rng = np.random.default_rng(abs(hash((low, high, *shape))))
    return np.resize(rng.uniform(low, high, min(size, _BLOCK)).astype(np.float32), shape)


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of some rows starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


@dataclass(frozen=True)
class Case:
    """One row of a table: some work, as kgen and as PyTorch do it."""

    name: str
    op: Callable[..., Any]
    peer: Callable[..., Any]
    arguments: Callable[..., Sequence[Random | np.ndarray]]
    """Its keyword arguments are the sizes of the work, with those to time as their defaults."""
    targets: dict[str, float] = field(default_factory=dict)
    """The wanted ratio to the peer's speed, on each route that has one."""
    needs_matrices: bool = False
    """Tensor cores bind it, so it is not timed through wgpu, which cannot reach them."""
    amount: float = 0
    unit: str = ""
    """`amount` counts bytes for GB/s, and operations for TFLOP/s."""
    formula: kg.Kernel | None = None
    """The same work as a user would write it, where `op` is the library's."""
    constants: dict[str, Any] = field(default_factory=dict)
    answer: Callable[..., Any] | None = None
    """Gives the right result from float64 arguments. Without it, the peer's own result is the answer."""
    peer_arguments: Callable[..., Sequence[Any]] | None = None
    """Converts the arguments, before the peer is timed, into those that it takes."""
    earlier_call: Callable[..., Sequence[Any]] | None = None
    """Gives other arguments, with which `op` is called first."""
    small: dict[str, int] | None = None
    """Sizes at which the tests check it."""

    def runs_on(self, route: str) -> bool:
        return route == "vulkan" or not self.needs_matrices

    def inputs(self, **sizes: int) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [each.draw(rng) if isinstance(each, Random) else each for each in self.arguments(**sizes)]


class Table(list[Case]):
    """Cases that are declared by marking their PyTorch functions."""

    def __init__(self, usual_target: float | None = None, matrix_target: float | None = None) -> None:
        super().__init__()
        self._targets = {False: usual_target, True: matrix_target}

    def peer_of(
        self, name: str, op: Any, arguments: Callable[..., Any], target: float | None = None, **rest: Any
    ) -> Callable[[Any], Any]:
        """Marks a function as PyTorch's version of `op`. `target` is for Vulkan."""
        target = target or self._targets[rest.get("needs_matrices", False)]
        targets = {"vulkan": target, "wgpu": round(target * _WGPU_SHARE, 2)} if target else {}

        def register(peer: Any) -> Any:
            self.append(Case(name, op, peer, arguments, targets, **rest))
            return peer

        return register

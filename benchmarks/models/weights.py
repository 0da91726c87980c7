"""Random weights that are the same in every process, and quick to make."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_POOL = 4_000_037
"""How many normal numbers are drawn. It is prime, so no two rows of a matrix repeat each other."""


class Model(NamedTuple):
    """One side of a benchmark: a function, and the arguments to time it on."""

    forward: Callable[..., Any]
    arguments: tuple[Any, ...]


class Weights:
    """Draws arrays on the host, and hands each to `place`, which puts it on a device."""

    def __init__(self, place: Callable[[np.ndarray], Any]) -> None:
        self.place, self._random = place, np.random.default_rng(0)
        self._pool = self._random.standard_normal(_POOL, np.float32)

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Any:
        size = math.prod(shape)
        drawn = np.roll(self._pool, self._random.integers(_POOL))[:size]
        return self.place(np.resize((drawn * scale + mean).astype(np.float16), shape))

    def matrix(self, rows: int, columns: int) -> Any:
        return self.normal(rows, columns, scale=columns**-0.5)

    def gain(self, width: int) -> Any:
        return self.normal(width, scale=0.1, mean=1.0)

    def tokens(self, vocabulary: int, *shape: int) -> Any:
        return self.place(self._random.integers(vocabulary, size=shape, dtype=np.int32))

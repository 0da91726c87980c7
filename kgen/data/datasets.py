"""Datasets: numbered samples of NumPy data."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.arrays.conversion import as_host
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import NUMBERS, integer

Indices = NDArray[np.intp]

_SHARE_SLACK = 1e-9
"""Keeps a count such as `100 * 0.29`, which is just below 29 in floats, from being rounded down."""


class Dataset(ABC):
    """The base of datasets: subclass it, and write `__len__` and `__getitem__`.

    A sample is an array or a number, or a tuple or a dict of them.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...


def batch_of(dataset: Any, indices: Indices) -> Any:
    """The samples at `indices`, with each of their parts stacked."""
    if type(dataset) is _Subset:
        return batch_of(dataset.dataset, dataset.indices[indices])
    if type(dataset) is ArrayDataset and dataset.transform is None:
        return tuple([array[indices] for array in dataset.arrays])
    return _stacked([dataset[index] for index in indices.tolist()])


def _stacked(samples: list[Any]) -> Any:
    """Samples of one form as a batch of that form."""
    forms = [_form(sample) for sample in samples]
    for form in forms:
        if form != forms[0]:
            raise ShapeError(f"the samples of a batch must be alike, but one has {forms[0]} and another {form}")
    if isinstance(samples[0], Mapping):
        return {key: _stacked([sample[key] for sample in samples]) for key in samples[0]}
    if isinstance(samples[0], tuple):
        return tuple([_stacked(list(parts)) for parts in zip(*samples, strict=True)])
    stack = np.stack([as_host(sample, "a sample") for sample in samples])
    is_python_floats = type(samples[0]) in (float, list) and stack.dtype == np.float64
    return stack.astype(np.float32) if is_python_floats else stack


def _form(sample: Any) -> str:
    """Describes what must be equal in the samples of a batch."""
    if isinstance(sample, Mapping):
        return f"the keys {sorted(map(str, sample))}"
    return f"{len(sample)} parts" if isinstance(sample, tuple) else f"the shape {np.shape(sample)}"


class ArrayDataset(Dataset):
    """The rows of arrays on the host: sample `n` is the tuple of row `n` of each.

    `transform` is applied to the row of the first.
    """

    def __init__(self, *arrays: Any, transform: Callable[[Any], Any] | None = None) -> None:
        self.arrays = tuple([as_host(array, f"array {number}") for number, array in enumerate(arrays)])
        self.transform = transform
        lengths = {array.shape[:1] for array in self.arrays}
        if len(lengths) != 1 or () in lengths:
            shapes = [array.shape for array in self.arrays]
            raise ShapeError(f"ArrayDataset takes arrays with one first extent, and was given the shapes {shapes}")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        first, *rest = [array[index] for array in self.arrays]
        if self.transform is not None:
            first = self.transform(first)
        return first, *rest


class _Subset(Dataset):
    """Some of the samples of another dataset."""

    def __init__(self, dataset: Dataset, indices: Indices) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


def split(dataset: Dataset, lengths: Sequence[float], seed: int = 0) -> list[Dataset]:
    """Deals the samples at random into parts. `lengths` are counts that add up to all, or shares that add up to 1."""
    total = len(dataset)
    if not isinstance(lengths, Sequence) or not all(isinstance(n, NUMBERS) and n >= 0 for n in lengths):
        raise CallArgumentError(f"lengths must be a list of counts or shares, such as [0.8, 0.2], not {lengths!r}")
    if sum(lengths) == total and all(isinstance(n, int | np.integer) for n in lengths):
        counts = [int(n) for n in lengths]
    elif math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share + _SHARE_SLACK) for share in lengths]
        sharing = [place for place, share in enumerate(lengths) if share]
        # What rounding left over is dealt out in turn.
        for turn in range(total - sum(counts)):
            counts[sharing[turn % len(sharing)]] += 1
    else:
        raise CallArgumentError(f"lengths add up to {sum(lengths)}, which is neither 1 nor the {total} samples")
    order = np.random.default_rng(integer(seed, "seed", 0)).permutation(total)
    return [_Subset(dataset, part) for part in np.split(order, np.cumsum(counts)[:-1])]

"""Batches on the device, in an order that depends only on a seed and the epoch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import kgen as kg
from kgen.data.datasets import Dataset, Indices, batch_of
from kgen.data.transforms import batch_generator
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import integer
from kgen.ops.creation import Place
from kgen.ops.random import next_stream
from kgen.runtime.scopes import call_with


class DataLoader:
    """Yields the batches of a dataset as arrays on a device. Each iteration is the next epoch.

    The order and the random transforms of a batch are functions of the seed, the epoch and the batch's number. With no
    `seed`, one is drawn from `kgen.ops.random`.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        device: Place = None,
    ) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise CallArgumentError(f"a dataset needs __len__ and __getitem__, which a {type(dataset).__name__} lacks")
        self.dataset, self.batch_size = dataset, integer(batch_size, "batch_size", 1)
        self.shuffle, self.drop_last, self.device = bool(shuffle), bool(drop_last), device
        drawn = seed if seed is not None else np.random.SeedSequence(next_stream()).generate_state(1, np.uint64)[0]
        self.seed = integer(drawn, "seed", 0)
        self.epoch = 0
        """The epoch of the next batch, from 0."""
        self._batch = 0
        """The number of the next batch within its epoch."""
        self._is_resuming = False
        """Whether a state was just loaded, so that the next iteration finishes that epoch."""

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + 1 if rest and not self.drop_last else whole

    def __iter__(self) -> Iterator[Any]:
        if self._batch and not self._is_resuming:  # The last epoch was left unfinished.
            self.epoch, self._batch = self.epoch + 1, 0
        self._is_resuming = False
        epoch, count, size = self.epoch, len(self), len(self.dataset)
        order = self._generator(epoch, 0).permutation(size) if self.shuffle else np.arange(size)
        for number in range(self._batch, count):
            batch = self._gathered(order[number * self.batch_size :][: self.batch_size], epoch, number)
            self.epoch, self._batch = (epoch, number + 1) if number + 1 < count else (epoch + 1, 0)
            yield batch

    def _generator(self, epoch: int, stream: int) -> np.random.Generator:
        """The random numbers of an epoch: stream 0 decides its order, and stream `n + 1` its batch `n`."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, stream)))

    def _gathered(self, indices: Indices, epoch: int, number: int) -> Any:
        """Batch `number` of an epoch, on the device."""
        generator = self._generator(epoch, number + 1)
        return self._uploaded(call_with(batch_generator, generator, batch_of, self.dataset, indices))

    def _uploaded(self, batch: Any) -> Any:
        """A batch with each of its arrays on the device. 64-bit integers become i32."""
        if isinstance(batch, dict):
            return {key: self._uploaded(part) for key, part in batch.items()}
        if isinstance(batch, tuple):
            return tuple(map(self._uploaded, batch))
        return kg.asarray(batch, kg.i32 if batch.dtype == np.int64 else None, self.device)

    def _batching(self) -> dict[str, int]:
        """The settings that decide which samples a batch number stands for."""
        options = {"batch_size": self.batch_size, "shuffle": self.shuffle, "drop_last": self.drop_last}
        return {"samples": len(self.dataset)} | options

    def state_dict(self) -> dict[str, int]:
        """The seed, and the place of the next batch."""
        return {"seed": self.seed, "epoch": self.epoch, "batch": self._batch} | self._batching()

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Resumes from what `state_dict` gave: the next iteration gives the rest of the epoch that was under way."""
        if lacking := [name for name in self.state_dict() if name not in state_dict]:
            raise ShapeError(f"the state is not that of a DataLoader: it lacks {', '.join(lacking)}")
        for name, own in self._batching().items():
            if state_dict[name] != own:
                raise ShapeError(f"the state is that of a loader with {name}={state_dict[name]}, and this has {own}")
        self.seed, self.epoch, self._batch = [integer(state_dict[name], name, 0) for name in ("seed", "epoch", "batch")]
        self._is_resuming = True

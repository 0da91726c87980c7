"""Storage and shared memory. Each bit is defined or not, and each access is checked."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kgen.ir.nodes import Node
from kgen.ir.pointwise import Array, storage_type
from kgen.ir.thread import Buffer
from kgen.ir.turns import UPDATES, take_turns
from kgen.runtime.simulator.batch import Batch
from kgen.runtime.simulator.lanes import Lanes, Mask, Value, bit_type, bits_of, choose, within
from kgen.runtime.simulator.races import AccessHistory, MemoryAccess, race_error

GARBAGE = 0xFD
"""The bytes of fresh memory: huge as a float, and NaN as an f16."""


class SimulatedBuffer:
    """A buffer of the simulator: its bytes, their undefined bits, and the cause of those in each 32-bit word."""

    def __init__(self, size: int) -> None:
        self.data, self.poison = np.full(size, GARBAGE, np.uint8), np.full(size, 0xFF, np.uint8)
        self.cause = np.zeros(size // 4, np.int32)
        self.freed = False


class BufferView:
    """Bytes `start..stop-1` of an allocation, seen as the items of a shader's buffer.

    `history` has a cell for each `cell_bytes` of the allocation, and is None where no race is possible. Shared memory
    holds the buffer once for each workgroup of a batch.
    """

    has_parts = False
    """Whether parts of items are stored. Nothing tells which parts a load is for, so only stores are seen to race."""

    def __init__(
        self,
        buffer: Buffer,
        allocation: SimulatedBuffer,
        start: int,
        stop: int,
        history: AccessHistory | None,
        cell_bytes: int,
    ) -> None:
        self.buffer, self.history = buffer, history
        size = item_bytes(buffer)
        stop -= (stop - start) % size
        self._data = allocation.data[start:stop].view(storage_type(buffer.element)).reshape(-1, buffer.width)
        self._poison = allocation.poison[start:stop].view(bit_type(self._data)).reshape(-1, buffer.width)
        self._cause = allocation.cause[start // 4 : stop // 4].reshape(-1, buffer.width, buffer.element.itemsize // 4)
        self._allocation, self._start, self._cell_bytes = allocation, start, cell_bytes
        self._length = len(self._data) if buffer.length is None else buffer.length
        self._first_cells = start // cell_bytes + np.arange(size // cell_bytes)
        self._all_defined = buffer.access == "read" and history is None and not self._poison.any()

    def _locate(self, node: Node, index: Lanes, mask: Mask, batch: Batch) -> Array:
        """Checks each thread's index, and gives the number of its item in the view."""
        items = batch.defined(node, index, mask, "the address")
        if (outside := bits_of(items) >= self._length).any():
            if (bad := within(mask, outside)).any():
                raise batch.error(node, f"address {{}} is out of range for {self._length} items", bad, items)
            items = np.where(outside, 0, items)
        if self.buffer.length is None:
            return items.astype(np.intp)
        copy = batch.groups - batch.groups[0]
        if self.buffer.access == "private":
            copy = copy * batch.shape[1] + batch.threads
        return np.asarray(items + copy * self._length)

    def _access(self, node: Node, items: Array, stamps: Array, mask: Mask) -> MemoryAccess:
        """Describes an access to these items, for the history."""
        count = len(self._first_cells)
        plain = count == 1 and not self._first_cells[0]
        return MemoryAccess(
            node, items[..., None] if plain else items[..., None] * count + self._first_cells, stamps, mask
        )

    def load(self, node: Node, index: Lanes, stamps: Array, mask: Mask, batch: Batch) -> list[Lanes]:
        """Gives the components of each thread's item."""
        items = self._locate(node, index, mask, batch)
        if self.history and self.buffer.access == "atomic":
            self.history.write("atomic", self._access(node, items, stamps, mask), batch)
        elif self.history and not self.has_parts:
            self.history.read(self._access(node, items, stamps, mask), batch)
        data = self._data.take(items, 0)
        parts = [Lanes(np.ascontiguousarray(data[..., n])) for n in range(self.buffer.width)]
        if self._all_defined or not (poison := self._poison.take(items, 0)).any():
            return parts
        fresh = batch.causes.number(f"uninitialised memory, read by {batch.describe(node)}")
        for n, part in enumerate(parts):
            if within(mask, poison[..., n] != 0).any():
                cause = self._cause[items, n, 0]
                part.poison, part.cause = np.ascontiguousarray(poison[..., n]), np.where(cause, cause, fresh)
        return parts

    def load_part(self, node: Node, index: Lanes, stamps: Array, mask: Mask, batch: Batch) -> list[Lanes]:
        """Gives the one or two bytes that each thread loads, as a u32."""
        size, places = node.attrs["size"], batch.defined(node, index, mask, "the address")
        if (outside := within(mask, bits_of(places) >= (length := self._data.nbytes // size))).any():
            raise batch.error(node, f"address {{}} is out of range for {length} parts", outside, places)
        items, start = np.divmod(places.astype(np.int64) * size, self.buffer.item_bytes)
        words = self.load(node, Lanes(items.astype(np.int32)), stamps, mask, batch)
        word = words[0]
        for number, other in enumerate(words[1:], 1):
            word = choose(start // 4 == number, other, word)
        shift, bits = (start % 4 * 8).astype(np.uint32), np.uint32((1 << 8 * size) - 1)
        part = Lanes(word.data >> shift & bits)
        if word.poison is not None:
            part.poison, part.cause = word.poison >> shift & bits, word.cause
        return [part]

    def store(
        self, node: Node, index: Lanes, value: Value, stamps: Array, mask: Mask, batch: Batch, any_wins: bool
    ) -> None:
        """Stores each running thread's item. With `any_wins`, unordered stores of different values are no race."""
        parts = value if isinstance(value, tuple) else (value,)
        if self.buffer.length is None and all(part.poison is not None for part in parts) and not _is_copy(node.args[1]):
            # An item that is defined in part may end in padding. Its other bits are followed until they are used.
            useless = np.all(np.broadcast_arrays(*(~part.bits == 0 for part in parts)), 0)
            if (useless := within(mask, useless)).any():
                raise batch.undefined_error(node, "the stored value", useless, parts[0].cause)
        places = self._locate(node, index, mask, batch)
        items = _running(places, mask, batch)
        data = np.stack([_running(bits_of(part.data), mask, batch) for part in parts], 1)
        memory, exact = bits_of(self._data), self.buffer.access != "atomic" and not any_wins
        if self.history:
            changes = np.repeat((memory[items] != data).any(1), len(self._first_cells)) if exact else None
            kind = "atomic" if self.buffer.access == "atomic" else "write"
            self.history.write(kind, self._access(node, places, stamps, mask), batch, changes)
        memory[items] = data
        if exact and (lost := (memory[items] != data).any(1)).any():
            loser, owners = np.argmax(lost), _running(stamps, mask, batch)
            raise race_error(node, owners[loser], "write", owners[(items == items[loser]) & ~lost][0], batch)
        self._poison[items] = 0
        for n, part in enumerate(parts):
            if part.poison is not None:
                self._poison[items, n] = _running(part.poison, mask, batch)
                self._cause[items, n] = _running(part.cause, mask, batch)[:, None]

    def store_part(
        self, node: Node, index: Lanes, value: Lanes, stamps: Array, mask: Mask, batch: Batch, any_wins: bool
    ) -> None:
        """Stores the low one or two bytes of each running thread's value."""
        size, allocation, places = node.attrs["size"], self._allocation, batch.defined(node, index, mask, "the address")
        length, narrow = self._data.nbytes // size, np.dtype(f"u{size}")
        if (outside := within(mask, bits_of(places) >= length)).any():
            raise batch.error(node, f"address {{}} is out of range for {length} parts", outside, places)
        if (undefined := within(mask, value.bits.astype(narrow) != 0)).any():
            raise batch.undefined_error(node, "the stored value", undefined, value.cause)
        places = places.astype(np.intp) + self._start // size
        parts, data = _running(places, mask, batch), _running(value.data, mask, batch).astype(narrow)
        memory, count = allocation.data.view(narrow), size // self._cell_bytes
        if self.history:
            access = MemoryAccess(node, places[..., None] * count + np.arange(count), stamps, mask)
            self.history.write("write", access, batch, None if any_wins else np.repeat(memory[parts] != data, count))
        memory[parts], allocation.poison.view(narrow)[parts] = data, 0
        if not any_wins and (lost := memory[parts] != data).any():
            loser, owners = np.argmax(lost), _running(stamps, mask, batch)
            raise race_error(node, owners[loser], "write", owners[(parts == parts[loser]) & ~lost][0], batch)

    def _atomic_items(self, node: Node, index: Lanes, stamps: Array, mask: Mask, batch: Batch) -> Array:
        places = self._locate(node, index, mask, batch)
        if self.history:
            self.history.write("atomic", self._access(node, places, stamps, mask), batch)
        return _running(places, mask, batch)

    def atomic(self, node: Node, index: Lanes, value: Lanes, stamps: Array, mask: Mask, batch: Batch) -> None:
        """Updates an item for each running thread. Threads that meet all count."""
        items, kind = self._atomic_items(node, index, stamps, mask, batch), node.attrs["kind"]
        operands = _running(batch.defined(node, value, mask, "the stored value"), mask, batch)
        UPDATES[kind].at(self._data[:, 0], items, operands)
        poison = self._poison[:, 0]
        if not (bad := poison[items] != 0).any():
            return
        if kind in ("and", "or"):
            np.bitwise_and.at(poison, items, bits_of(operands if kind == "and" else ~operands))
        else:
            poison[items[bad]] = 0xFFFFFFFF
            self._cause[items[bad]] = batch.causes.number(f"uninitialised memory, read by {batch.describe(node)}")

    def fetch(self, node: Node, index: Lanes, value: Lanes, stamps: Array, mask: Mask, batch: Batch) -> Lanes:
        """Updates an item for each running thread, and gives what each found.

        Of the threads that meet, the last goes first, so that a kernel which counts on the oracle's order shows.
        """
        items = self._atomic_items(node, index, stamps, mask, batch)[::-1]
        operands = _running(batch.defined(node, value, mask, "the stored value"), mask, batch)[::-1]
        threads = _running(np.arange(math.prod(batch.shape)).reshape(batch.shape), mask, batch)[::-1]
        found, poison = np.zeros(batch.shape, self._data.dtype), np.zeros(batch.shape, self._poison.dtype)
        poison.flat[threads] = self._poison[items, 0]
        found.flat[threads] = take_turns(self._data[:, 0], (items,), node.attrs["kind"], operands, operands)
        if node.attrs["kind"] == "exchange":
            self._poison[items] = 0
        if not poison.any():
            return Lanes(found)
        return Lanes(found, poison, batch.causes.number(f"uninitialised memory, read by {batch.describe(node)}"))

    def exchange(self, node: Node, args: list[Lanes], stamps: Array, mask: Mask, batch: Batch) -> Lanes:
        """Compares and swaps, and gives whether each thread stored. Of the threads that meet, the first wins.

        The expected value may have undefined bits: they are whatever the thread loaded, and wants to keep.
        """
        index, expected, new = args
        items = self._atomic_items(node, index, stamps, mask, batch)
        (matches,) = np.nonzero(self._data[items, 0] == _running(expected.data, mask, batch))
        items, first = np.unique(items[matches], return_index=True)
        winners = matches[first]
        poison = _running(new.bits, mask, batch)[winners]
        added = (poison & ~self._poison[items, 0]) != 0
        self._cause[items[added], 0, 0] = _running(new.cause, mask, batch)[winners[added]]
        self._data[items, 0], self._poison[items, 0] = _running(new.data, mask, batch)[winners], poison
        stored = np.zeros(batch.shape, bool)
        stored.flat[_running(np.arange(stored.size).reshape(batch.shape), mask, batch)[winners]] = True
        return Lanes(stored)


def item_bytes(buffer: Buffer) -> int:
    return buffer.width * buffer.element.itemsize


def shared_memory(buffer: Buffer, groups: int) -> BufferView:
    """Makes the memory of a shared buffer for a batch of `groups` workgroups."""
    items, size = groups * (buffer.length or 0), item_bytes(buffer)
    history = None if buffer.access == "atomic" else AccessHistory(items)
    return BufferView(buffer, SimulatedBuffer(items * size), 0, items * size, history, size)


def private_memory(buffer: Buffer, threads: int) -> BufferView:
    """Makes the memory of a private buffer for all the threads of a batch."""
    size = threads * (buffer.length or 0) * item_bytes(buffer)
    return BufferView(buffer, SimulatedBuffer(size), 0, size, None, item_bytes(buffer))


def _running(array: Any, mask: Mask, batch: Batch) -> Array:
    """Gives one element of `array` for each running thread."""
    full = np.broadcast_to(array, batch.shape)
    return full.ravel() if mask is None else full[np.broadcast_to(mask, batch.shape)]


def _is_copy(value: Node) -> bool:
    """Whether a value is just the bits that were loaded from storage, or a constant where a guard leaves none."""
    if value.op == "select":
        return all(map(_is_copy, value.args[1:]))
    if value.op in ("bitcast", "vector", "extract"):
        return all(map(_is_copy, value.args))
    return value.op == "const" or (value.op == "load" and value.attrs["buffer"].length is None)

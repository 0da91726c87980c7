"""Cooperative matrices. A fragment is held whole; a unit's maps say which of its elements each thread sees."""

from __future__ import annotations

import functools

import numpy as np

from kgen.ir.nodes import Node
from kgen.ir.pointwise import Array, from_storage, storage_type, to_storage
from kgen.ir.target import FragmentMap, Limits, MatrixUnit, Target
from kgen.ir.types import DType, Fragment, bf16, divide_up, f16, f32, i8, i32
from kgen.runtime.simulator.batch import Batch
from kgen.runtime.simulator.buffers import BufferView, item_bytes
from kgen.runtime.simulator.lanes import Lanes, Mask, depending_on, every_bit, gather, within

_LOAD_ALIGNMENT = 16
"""Bytes to which Vulkan wants a matrix's address and stride aligned, unless its rows are shorter than that."""


def tensor_core_target() -> Target:
    """Gives a target like one of NVIDIA's devices, with matrix units for f16, bf16 and i8."""
    lanes = ("column", 1), ("column", 2), ("row", 0), ("row", 1), ("row", 2)
    spread = FragmentMap(lanes, (("column", 0), ("row", 3), ("column", 3)))
    turned = FragmentMap(
        (("row", 1), ("row", 2), ("column", 0), ("column", 1), ("column", 2)), (("row", 0), ("row", 3), ("column", 3))
    )

    def unit(operand: DType, depth: int, total: DType, a_map: FragmentMap | None) -> MatrixUnit:
        a, b = Fragment(operand, 16, depth, "a", depth // 2), Fragment(operand, depth, 16, "b", depth // 2)
        b_map = turned if a_map else None
        return MatrixUnit(a, b, Fragment(total, 16, 16, "c", 8), spread, a_map, b_map)

    return Target(
        Limits(1024, 65535, 48 << 10, 32, 2 << 30, None, subgroup_width=32, compute_units=132),
        frozenset({"subgroups", "i64", "half_rounding", "f16", "float_atomics"}),
        (unit(f16, 16, f32, spread), unit(bf16, 16, f32, spread), unit(i8, 32, i32, None)),
    )


def map_of(fragment: Fragment, target: Target) -> FragmentMap | None:
    """Gives the map of a fragment's elements to threads, or None if the target does not tell it."""
    for unit in target.matrix_units:
        maps = {unit.a: unit.a_map, unit.b: unit.b_map, unit.c: unit.c_map}
        if fragment in maps:
            return maps[fragment]
    return None


@functools.cache
def _coordinates(spread: FragmentMap) -> tuple[Array, Array]:
    """Gives the row and the column of every element, by lane and then by position in the lane."""
    numbers = np.arange(1 << len(spread.lanes) + len(spread.elements)).reshape(1 << len(spread.lanes), -1)
    found = {"row": np.zeros_like(numbers), "column": np.zeros_like(numbers)}
    for position, (coordinate, bit) in enumerate((*spread.elements, *spread.lanes)):
        found[coordinate] |= (numbers >> position & 1) << bit
    return found["row"], found["column"]


def extract(whole: Lanes, fragment: Fragment, spread: FragmentMap, position: int, batch: Batch) -> Lanes:
    """Gives each thread's element at `position` of a fragment."""
    subgroups, lanes = np.divmod(batch.threads[0], batch.width)
    rows, columns = _coordinates(spread)
    shape = batch.shape[1] // batch.width, fragment.rows, fragment.columns
    return gather(whole, shape, (subgroups, rows[lanes, position], columns[lanes, position]))


def assemble(elements: list[Lanes], fragment: Fragment, spread: FragmentMap, batch: Batch) -> Lanes:
    """Builds a fragment from each thread's elements."""

    def arrange(parts: list[Array]) -> Array:
        stacked = np.stack(np.broadcast_arrays(*parts, batch.threads)[:-1], -1)
        shape = len(stacked), batch.shape[1] // batch.width
        whole = np.empty((*shape, fragment.rows, fragment.columns), stacked.dtype)
        whole[:, :, *_coordinates(spread)] = stacked.reshape(*shape, batch.width, -1)
        return whole

    data = from_storage(to_storage(arrange([x.data for x in elements]), fragment.element), fragment.element)
    if all(x.poison is None for x in elements):
        return Lanes(data)
    poison = every_bit(arrange([x.bits != 0 for x in elements]), data)
    return Lanes(data, poison, arrange([x.cause for x in elements]))


def load(node: Node, memory: BufferView, index: Lanes, stamps: Array, mask: Mask, batch: Batch) -> Lanes:
    """Loads a fragment from shared memory, and checks the rules for its address."""
    fragment, stride, size = node.type, node.attrs["stride"], item_bytes(memory.buffer)
    assert isinstance(fragment, Fragment)
    subgroups = batch.together(node, mask, batch.width)
    lines, length = fragment.rows, fragment.columns
    if node.attrs["transposed"]:
        lines, length = length, lines
    line_bytes = length * fragment.element.itemsize
    leaders = _checked_starts(node, index, size, line_bytes, mask, batch)[:, :: batch.width]
    offsets = (np.arange(lines)[:, None] * stride + np.arange(divide_up(line_bytes, size))).ravel().astype(np.int32)
    items = (leaders[..., None] + offsets).reshape(len(leaders), -1)
    if subgroups is not None and subgroups.shape[1] > 1:
        subgroups = subgroups.repeat(len(offsets), 1)
    parts = memory.load(node, Lanes(items), stamps, subgroups, batch)

    def arrange(words: list[Array], dtype: np.dtype[np.generic]) -> Array:
        stacked = np.stack([np.broadcast_to(x, parts[0].data.shape) for x in words], -1)
        whole = stacked.reshape(batch.shape[0], leaders.shape[1], lines, -1).view(dtype)[..., :length]
        return whole.swapaxes(2, 3) if node.attrs["transposed"] else whole

    data = from_storage(arrange([x.data for x in parts], storage_type(fragment.element)), fragment.element)
    if all(x.poison is None for x in parts):
        return Lanes(data)
    poison = arrange([x.bits for x in parts], np.dtype(f"u{fragment.element.itemsize}"))
    return Lanes(data, every_bit(poison != 0, data), _any_cause(parts))


def store(node: Node, memory: BufferView, index: Lanes, whole: Lanes, stamps: Array, mask: Mask, batch: Batch) -> None:
    """Stores a fragment of 32-bit elements to shared memory. The lanes take its items in turn."""
    fragment, width = node.args[1].type, memory.buffer.width
    assert isinstance(fragment, Fragment)
    batch.together(node, mask, batch.width)
    line_bytes = fragment.columns * fragment.element.itemsize
    starts = _checked_starts(node, index, item_bytes(memory.buffer), line_bytes, mask, batch)
    subgroups, lanes = np.divmod(batch.threads[0], batch.width)
    shape, pitch = (batch.shape[1] // batch.width, fragment.rows, fragment.columns), fragment.columns // width
    for first in range(0, fragment.rows * pitch, batch.width):
        rows, items = np.divmod((first + lanes) % (fragment.rows * pitch), pitch)
        parts = tuple(gather(whole, shape, (subgroups, rows, items * width + n)) for n in range(width))
        places = Lanes((starts + rows * node.attrs["stride"] + items).astype(np.int32))
        memory.store(node, places, parts, stamps, mask, batch, any_wins=False)


def _checked_starts(node: Node, index: Lanes, size: int, line_bytes: int, mask: Mask, batch: Batch) -> Array:
    """Gives each thread's address of a fragment, in items of `size` bytes. A subgroup must have one, and aligned."""
    starts = batch.defined(node, index, mask, "the address") + np.zeros_like(batch.threads)
    if (apart := within(mask, starts[:, :: batch.width].repeat(batch.width, 1) != starts)).any():
        raise batch.error(node, "the address differs within a subgroup", apart)
    alignment = min(_LOAD_ALIGNMENT, line_bytes)
    if (misaligned := within(mask, (starts | node.attrs["stride"]) * size % alignment != 0)).any():
        raise batch.error(node, f"address {{}} or the stride is not aligned to {alignment} bytes", misaligned, starts)
    return np.asarray(starts)


def multiply(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Gives `a @ b + c`. An undefined element spoils its row or column of the result."""
    total = a.data.astype(np.float64) @ b.data.astype(np.float64) + c.data
    data = (total if c.data.dtype.kind == "f" else total.astype(np.int64)).astype(c.data.dtype)
    lines = [
        Lanes(x.data, np.asarray(x.poison.any(along, keepdims=True)), _any_cause([x]))
        for x, along in ((a, 3), (b, 2))
        if x.poison is not None
    ]
    return depending_on(data, [c, *lines])


def _any_cause(values: list[Lanes]) -> int:
    return max(int(np.where(x.bits != 0, x.cause, 0).max()) for x in values)

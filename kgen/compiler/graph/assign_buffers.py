"""Places scratch buffers in a few blocks of memory, so that those which are never in use together share bytes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kgen.ir.types import round_up

_ALIGNMENT = 256
"""Every device can start a binding at a multiple of this many bytes."""

Key = TypeVar("Key", bound=Hashable)


class DispatchUse(NamedTuple, Generic[Key]):
    """The buffers that one dispatch binds, and those of them that it writes."""

    bound: Collection[Key]
    written: Collection[Key]


@dataclass(eq=False)
class ScratchBlock(Generic[Key]):
    """Memory that is allocated as one, and the byte at which each of its buffers starts."""

    size: int
    starts: dict[Key, int] = field(default_factory=dict)
    _by_use: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For each dispatch, the ranges of bytes that are live during it."""


def assign_buffers(
    uses: Sequence[DispatchUse[Key]], sizes: Mapping[Key, int], side_by_side: bool
) -> list[ScratchBlock[Key]]:
    """Blocks for the buffers in `sizes`, the largest first. Each buffer is live from its first use to its last.

    The largest buffers are placed first, each in a gap that is free for its whole life. WebGPU refuses a
    dispatch that binds one block twice and writes to it, so two such buffers never share one. Unless they may lie
    `side_by_side`, a block holds one buffer at a time, from its start.
    """
    lives: dict[Key, range] = {}
    rivals: dict[Key, set[Key]] = {key: set() for key in sizes}
    companions: dict[Key, set[Key]] = {key: set() for key in sizes}
    for number, use in enumerate(uses):
        for key in (key for key in use.bound if key in sizes):
            lives[key] = range(lives[key].start if key in lives else number, number + 1)
            rivals[key].update(use.bound if key in use.written else use.written)
            companions[key].update(use.bound)
    # Neither way is always the better.
    by_start = dict(sorted(lives.items(), key=lambda pair: -sizes[pair[0]]))
    by_length = dict(sorted(lives.items(), key=lambda pair: (-sizes[pair[0]], -len(pair[1]))))
    tries = _placed(by_start, sizes, rivals, side_by_side), _placed(by_length, sizes, rivals, side_by_side, companions)
    return min(tries, key=lambda blocks: sum(block.size for block in blocks))


def _placed(
    lives: Mapping[Key, range],
    sizes: Mapping[Key, int],
    rivals: Mapping[Key, set[Key]],
    side_by_side: bool,
    companions: Mapping[Key, set[Key]] | None = None,
) -> list[ScratchBlock[Key]]:
    """Puts each buffer of `lives` in turn into the largest block that has room for it.

    With `companions`, the buffers that each is bound with, it takes one of their blocks, or else the smallest. Operands
    that share a block bar only that one to their result.
    """
    blocks: list[ScratchBlock[Key]] = []
    homes: dict[Key, ScratchBlock[Key]] = {}
    for key in lives:
        size, start = round_up(max(sizes[key], 1), _ALIGNMENT), None
        barred = {homes[rival] for rival in rivals[key] if rival in homes}
        shared = {homes[other] for other in companions[key] if other in homes} if companions else set()
        for block in sorted(blocks, key=lambda block: (block not in shared, block.size)) if companions else blocks:
            start = None if block in barred else _first_gap(block, size, lives[key])
            if start == 0 or (start is not None and side_by_side):
                break
        else:
            block, start = ScratchBlock(size), 0
            blocks.append(block)
        assert start is not None
        homes[key], block.starts[key] = block, start
        for number in lives[key]:
            block._by_use.setdefault(number, []).append((start, start + size))
    return blocks


def _first_gap(block: ScratchBlock[Key], size: int, life: range) -> int | None:
    """The lowest byte from which `size` bytes are free throughout `life`."""
    taken: set[tuple[int, int]] = set()
    for number in life:
        for start, end in block._by_use.get(number, ()):
            if start < size and block.size - end < size:
                return None
            taken.add((start, end))
    free = 0
    for start, end in sorted(taken):
        if start - free >= size:
            break
        free = max(free, end)
    return free if free + size <= block.size else None

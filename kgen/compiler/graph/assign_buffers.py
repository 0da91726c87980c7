"""Places scratch buffers in a few blocks of memory, so that those which are never in use together share bytes.

It runs last, when the dispatches and their order are final. A buffer is live from its first use to its last.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kgen.ir.target import BINDING_ALIGNMENT
from kgen.ir.types import round_up

_GOOD_ENOUGH = 1.25
"""A placement is compact if it takes at most this many times the most bytes that are live at once."""
_MOST_RETRIES, _MOST_RETRIED_BUFFERS = 64, 20_000
"""How many more orders are tried for a compact placement, and how many buffers they may place in all."""

Key = TypeVar("Key", bound=Hashable)


class DispatchUse(NamedTuple, Generic[Key]):
    """The buffers that one dispatch binds, and those of them that it writes."""

    bound: Collection[Key]
    written: Collection[Key]


class _Span(NamedTuple, Generic[Key]):
    """The bytes of a block that one buffer takes."""

    start: int
    end: int
    key: Key


@dataclass(eq=False)
class ScratchBlock(Generic[Key]):
    """Memory that is allocated as one, and the byte at which each of its buffers starts.

    `size` and `kind` are those of its first buffer, which is its largest.
    """

    size: int
    kind: Hashable
    starts: dict[Key, int] = field(default_factory=dict)
    live: dict[int, list[_Span[Key]]] = field(default_factory=dict)
    """For each dispatch, the buffers that are live during it."""

    def neighbours_below(self) -> dict[Key, list[Key]]:
        """For each buffer, from the lowest up, those that lie next below it at some time in its life."""
        below: dict[Key, dict[Key, None]] = {key: {} for key in sorted(self.starts, key=self.starts.__getitem__)}
        for spans in self.live.values():
            for lower, upper in itertools.pairwise(sorted(spans, key=lambda span: span.start)):
                below[upper.key][lower.key] = None
        return {key: list(others) for key, others in below.items()}

    def first_gap(self, size: int, life: range) -> int | None:
        """The lowest byte from which `size` bytes are free throughout `life`."""
        taken: set[tuple[int, int]] = set()
        for number in life:
            for start, end, _ in self.live.get(number, ()):
                if start < size and self.size - end < size:
                    return None
                taken.add((start, end))
        free = 0
        for start, end in sorted(taken):
            if start - free >= size:
                break
            free = max(free, end)
        return free if free + size <= self.size else None


def assign_buffers(
    uses: Sequence[DispatchUse[Key]], sizes: Mapping[Key, int], kinds: Mapping[Key, Hashable] | None = None
) -> list[ScratchBlock[Key]]:
    """Gives blocks for the buffers in `sizes`, the largest first.

    The largest buffers are placed first, each in a gap that is free for its whole life. WebGPU refuses a dispatch that
    binds one block twice and writes to it, so two such buffers never share a block. With `kinds`, only buffers of a
    block's own kind lie side by side in it. Any other has the block to itself while it is live.
    """
    placer = _Placer(uses, sizes, kinds or {})
    # Neither of the first two ways is always the better.
    by_size = sorted(placer.lives, key=lambda key: -sizes[key])
    by_size_and_length = sorted(placer.lives, key=lambda key: (-sizes[key], -len(placer.lives[key])))
    best = min(placer.place(by_size, False), placer.place(by_size_and_length, True), key=total_bytes)
    goal = compact_bytes(uses, sizes)
    for order in _shuffled_among_equals(by_size, sizes):
        if total_bytes(best) <= goal:
            break
        best = min(best, placer.place(order, True), key=total_bytes)
    return best


def total_bytes(blocks: Iterable[ScratchBlock[Key]]) -> int:
    """The memory that some blocks take."""
    return sum(block.size for block in blocks)


def compact_bytes(uses: Sequence[DispatchUse[Key]], sizes: Mapping[Key, int]) -> float:
    """The most memory that a compact placement of the buffers in `sizes` takes."""
    changes = [0] * (len(uses) + 1)
    for key, life in _lives(uses, sizes).items():
        changes[life.start] += _aligned(sizes[key])
        changes[life.stop] -= _aligned(sizes[key])
    return _GOOD_ENOUGH * max(itertools.accumulate(changes))


def _aligned(size: int) -> int:
    return round_up(max(size, 1), BINDING_ALIGNMENT)


def _lives(uses: Sequence[DispatchUse[Key]], keys: Collection[Key]) -> dict[Key, range]:
    """The numbers of the dispatches during which each buffer is live."""
    lives: dict[Key, range] = {}
    for number, use in enumerate(uses):
        for key in use.bound:
            if key in keys:
                lives[key] = range(lives[key].start if key in lives else number, number + 1)
    return lives


def _shuffled_among_equals(keys: list[Key], sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
    """Yields other orders in which the sizes fall. They are the same in every run."""
    generator = random.Random(0)
    for _ in range(min(_MOST_RETRIES, _MOST_RETRIED_BUFFERS // max(len(keys), 1))):
        yield sorted(keys, key=lambda key: (-sizes[key], generator.random()))


class _Placer(Generic[Key]):
    """Places the same buffers in any order that it is given."""

    def __init__(self, uses: Sequence[DispatchUse[Key]], sizes: Mapping[Key, int], kinds: Mapping[Key, Hashable]):
        self.lives, self._sizes, self._kinds = _lives(uses, sizes), sizes, kinds
        self._rivals: dict[Key, set[Key]] = {key: set() for key in sizes}
        """The buffers that may not share a block with each."""
        self._companions: dict[Key, set[Key]] = {key: set() for key in sizes}
        """The buffers that each is bound with."""
        for use in uses:
            for key in use.bound:
                if key in sizes:
                    self._rivals[key].update(use.bound if key in use.written else use.written)
                    self._companions[key].update(use.bound)

    def place(self, order: Sequence[Key], joins_companions: bool) -> list[ScratchBlock[Key]]:
        """Puts each buffer in turn into the largest block that has room for it.

        If it `joins_companions`, it takes one of their blocks instead, or else the smallest. Operands that share a
        block bar only that one to their result.
        """
        blocks: list[ScratchBlock[Key]] = []
        homes: dict[Key, ScratchBlock[Key]] = {}
        for key in order:
            barred = {homes[rival] for rival in self._rivals[key] if rival in homes}
            choices = [block for block in blocks if block not in barred]
            if joins_companions:
                shared = {homes[other] for other in self._companions[key] if other in homes}
                choices.sort(key=lambda block: (block not in shared, block.size))
            home = next((block for block in choices if self._add(block, key)), None)
            if home is None:
                home = ScratchBlock(_aligned(self._sizes[key]), self._kinds.get(key))
                self._add(home, key)
                blocks.append(home)
            homes[key] = home
        return blocks

    def _add(self, block: ScratchBlock[Key], key: Key) -> bool:
        """Adds a buffer to a block if there is room, and says whether there was."""
        size = _aligned(self._sizes[key]) if self._kinds.get(key) == block.kind else block.size
        start = block.first_gap(size, self.lives[key])
        if start is None:
            return False
        block.starts[key] = start
        for number in self.lives[key]:
            block.live.setdefault(number, []).append(_Span(start, start + size, key))
        return True

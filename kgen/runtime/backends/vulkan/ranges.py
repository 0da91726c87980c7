"""The free ranges of a set of blocks: best fit, and neighbours merge."""

from bisect import bisect_left, insort


class FreeRanges:
    """The free ranges of numbered blocks, found by size or by either end."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int, int]] = []
        self._stops: dict[tuple[int, int], int] = {}
        self._starts: dict[tuple[int, int], int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """Takes `size` bytes from the shortest range that has them, and gives their block and start, or None."""
        position = bisect_left(self._by_size, (size,))
        if position == len(self._by_size):
            return None
        length, block, start = self._by_size[position]
        self.remove(block, start, start + length)
        if length > size:
            self._add(block, start + size, start + length)
        return block, start

    def give(self, block: int, start: int, stop: int) -> int:
        """Frees a range, and gives the length of the free range that it is now part of."""
        if (before := self._starts.get((block, start))) is not None:
            self.remove(block, before, start)
            start = before
        if (after := self._stops.get((block, stop))) is not None:
            self.remove(block, stop, after)
            stop = after
        self._add(block, start, stop)
        return stop - start

    def is_free(self, block: int, start: int, stop: int) -> bool:
        """Whether this is one whole free range."""
        return self._stops.get((block, start)) == stop

    def remove(self, block: int, start: int, stop: int) -> None:
        """Forgets one whole free range."""
        self._starts.pop((block, stop), None)
        self._stops.pop((block, start), None)
        del self._by_size[bisect_left(self._by_size, (stop - start, block, start))]

    def _add(self, block: int, start: int, stop: int) -> None:
        insort(self._by_size, (stop - start, block, start))
        self._stops[block, start], self._starts[block, stop] = stop, start

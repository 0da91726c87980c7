"""Three stable sorts of the rows of a matrix, and the choice among them.

All order elements by an integer *key*, and move each straight to its *place*. Its *origin* is the index that it had.

- Counting: an element's place is the number of those that go before it. One dispatch, for short rows.
- Merging: short runs are sorted by counting, and then merged a few at a time. An element's place is its own in its run,
  plus what a binary search of each other run finds before it. It is for rows of moderate length.
  Where there are many and each fits shared memory, the compiler makes one dispatch of it.
- Radix: from the lowest digit up, each pass counts the digits of every block, scans those counts, and moves the
  elements. Its time is linear, for long rows.
"""

import math
from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.ir.types import DType
from kgen.ops.shaping import reshaped
from kgen.runtime.symbolic import typical

Key = Callable[[Any], Any]
"""Gives an element's key: a signed integer that fits the width of its type."""

_FIRST_RUNS = 12, 16
"""How many elements may be sorted by counting before the first merge.

Each padded length compiles once. With two choices, that is twice for each doubling, and padding adds at most a half.
"""
_WAYS = 4
"""How many runs a merge takes. More ways save passes, and cost each element more searches."""
_DIGIT_BITS = 4
"""The 16 counters of such a digit fit four words."""
_BLOCK = 256
"""What comes before an element of a block can be counted in a byte, so that one u32 holds the counts of four digits."""

# What each step costs an element, in the comparisons of a sort by counting. They were fitted on an H200.
_RADIX_PASS_COST = 64
_MERGE_PASS_COST = 16
_SEARCH_STEP_COST = 2
_DISPATCH_COST = 2**18
"""The fixed cost of a dispatch: what one compute unit could compare in that time."""
_RADIX_PASS_DISPATCHES = 8
"""The fixed cost of a radix pass, in dispatches. It is three calls, each of which takes longer than one dispatch."""
_DISPATCHES_BESIDES_MERGES = 3
"""A sort by merging also makes the keys, sorts the first runs, and gathers the values."""
_USUAL_COMPUTE_UNITS, _ORACLE_COMPUTE_UNITS = 32, 2
"""For a GPU that does not say how many it has, and for the CPU device."""


def _width(dtype: DType) -> int:
    """The number of bits of a type."""
    return 8 * dtype.itemsize


def last_key(dtype: DType) -> int:
    """The greatest key of a type."""
    return (1 << (_width(dtype) - 1)) - 1


def ascending(value: Any) -> Any:
    """The key that orders as NumPy's sort does: the zeros are equal, and all NaNs are equal and last."""
    greatest = last_key(value.dtype)
    if value.dtype.kind == "f":
        bits = kg.bitcast(value, kg.i32 if value.dtype == kg.f32 else kg.i16).astype(kg.i32)
        return kg.where(kg.isnan(value), greatest, kg.where(bits < 0, -(bits & greatest), bits))
    if value.dtype.kind == "i":
        return value if value.dtype == kg.i64 else value.astype(kg.i32)
    # Unsigned numbers are moved down, to start at the least key.
    return (kg.bitcast(value, kg.i32) if value.dtype == kg.u32 else value.astype(kg.i32)) + ~greatest


def descending(value: Any) -> Any:
    """The key of the opposite order."""
    return ~ascending(value)


def padded_key(x: kg.Tensor, row: Any, at: Any, key: Key) -> Any:
    """In a kernel: the key of an element, or past the end of the row, the last key of all."""
    return kg.where(at < x.shape[1], key(x.get(row, at)), last_key(x.dtype))


def _moved(value: Any, rows: tuple[Any, ...], place: Any, shape: tuple[int, ...], where: Any = True) -> kg.Tensor:
    """In a kernel: a new tensor in which each `value` stands at its place in its row."""
    out = kg.empty(shape, value.dtype)
    # The place is always in range. Clipping it proves that, which spares a check and a wait at the next read.
    kg.scatter(out, (*rows, kg.minimum(kg.maximum(place, 0), shape[-1] - 1)), value, where=where)
    return out


def _counted_place(mine: Any, other: Any, i: kg.Value, j: kg.Value) -> kg.Value:
    """In a kernel: how many of the keys `other`, along `j`, go before the key `mine` at `i`."""
    return kg.sum((other < mine) | ((other == mine) & (j < i)), over=j)


@kg.kernel
def _sort_by_counting(x: kg.Tensor, *, key: Key) -> tuple[kg.Tensor, kg.Tensor]:
    row, i, j = kg.axes(3)
    place = _counted_place(key(x[row, i]), key(x[row, j]), i, j)
    return _moved(x[row, i], (row,), place, x.shape), _moved(i, (row,), place, x.shape)


def _count_below(keys: kg.Tensor, run: tuple[Any, ...], mine: Any, with_equal: Any) -> Any:
    """In a kernel: how many keys of the sorted `keys[*run]` are less than `mine`, or `with_equal`, no greater.

    This binary search takes the same steps for every element, so it unrolls and has no branches.
    """
    least = ~last_key(mine.dtype)
    bound = kg.where(with_equal, mine, mine - 1)
    count: Any = 0
    length = keys.shape[-1]
    while length:
        step = (length + 1) // 2
        count += kg.where(keys[*run, count + (step - 1)] <= bound, step, 0)
        length //= 2
    # Below the least key, the bound has wrapped.
    return kg.where(~with_equal & (mine == least), 0, count)


@kg.kernel
def _sort_by_merging(x: kg.Tensor, *, key: Key, run: int, merges: tuple[int, ...], tracks: bool) -> Any:
    """Sorts runs of `run` elements, then merges as many at a time as each of `merges` says. Rows are padded to fit.

    Keys and origins are `[row, run, element]` between the passes.
    """
    row, runs = kg.arange(x.shape[0]), math.prod(merges)
    number, i = kg.arange(runs), kg.arange(run)
    keys = padded_key(x, row, number * run + i, key).order(row, number, i)
    number, i, j = kg.arange(runs), kg.arange(run), kg.arange(run)
    mine, origin = keys[row, number, i], number * run + i
    place = _counted_place(mine, keys[row, number, j], i, j)
    for ways in merges:
        keys, origins = [_moved(value, (row, number), place, (x.shape[0], runs, run)) for value in (mine, origin)]
        runs //= ways
        number, own, i = kg.arange(runs), kg.arange(ways), kg.arange(run)
        mine, origin, place = keys[row, number * ways + own, i], origins[row, number * ways + own, i], i
        for n in list(range(ways - 1)):
            place += _count_below(keys, (row, number * ways + kg.where(n < own, n, n + 1)), mine, n < own)
        run *= ways
    # The padding has the last keys and the last origins, so it ends up behind the row.
    i = kg.arange(x.shape[1])
    origin = _moved(origin, (row, number), place, (x.shape[0], 1, run)).get(row, 0, i)
    values = x.get(row, origin).order(row, i)
    return (values, origin.order(row, i)) if tracks else (values,)


def _digit(value: Any, shift: int, key: Key) -> Any:
    """In a kernel: the digit of an element's key that starts at the bit `shift`.

    The key's sign bit is flipped first, so that the digits order as those of an unsigned number.
    """
    unsigned = key(value) ^ ~last_key(value.dtype)
    return (unsigned >> shift).astype(kg.i32) & (2**_DIGIT_BITS - 1)


def _tallies(digit: Any, counts: Any) -> list[Any]:
    """Words of four byte-wide counters, all 0 but that of `digit`, which is 1 where `counts` holds."""
    one = kg.cast(counts, kg.u32) << (8 * (digit & 3))
    return [kg.where((digit >> 2) == word, one, 0) for word in range(2**_DIGIT_BITS // 4)]


def _counter(words: list[Any], digit: Any) -> Any:
    """In a kernel: the counter of one digit, among sums of `_tallies`."""
    chosen = words[0]
    for number, word in enumerate(words[1:], 1):
        chosen = kg.where((digit >> 2) == number, word, chosen)
    return ((chosen >> (8 * (digit & 3))) & 255).astype(kg.i32)


def _blocks(x: kg.Tensor) -> tuple[Any, Any, Any]:
    """In a kernel: the axes of the rows, of the blocks of a row, and of the elements of a block."""
    return kg.arange(x.shape[0]), kg.arange((x.shape[1] + _BLOCK - 1) // _BLOCK), kg.arange(_BLOCK)


@kg.kernel
def _count_digits(x: kg.Tensor, shift: int, *, key: Key) -> Any:
    """For each row, digit and block, how many elements of the block have that digit."""
    row, block, j = _blocks(x)
    d, at = kg.arange(2**_DIGIT_BITS), block * _BLOCK + j
    # A byte cannot count a whole block, so the first element is counted apart.
    tallies = _tallies(_digit(x.get(row, at), shift, key), (j > 0) & (at < x.shape[1]))
    first = _digit(x.get(row, block * _BLOCK), shift, key)
    return (_counter([kg.sum(word, over=j) for word in tallies], d) + (first == d)).order(row, d, block)


@kg.kernel
def _starts(counts: kg.Tensor) -> kg.Tensor:
    """For each count of a row, the sum of those before it."""
    row, i = kg.axes(2)
    return (kg.cumsum(counts[row, i], over=i) - counts[row, i]).order(row, i)


@kg.kernel
def _distribute(x: kg.Tensor, starts: kg.Tensor, shift: int, *origins: kg.Tensor, key: Key, tracks: bool) -> Any:
    """Moves each element behind the earlier ones of its digit. With `tracks`, its origin goes along."""
    row, block, j = _blocks(x)
    at = block * _BLOCK + j
    value = x.get(row, at)
    digit = _digit(value, shift, key)
    earlier = [kg.cumsum(word, over=j) - word for word in _tallies(digit, True)]
    place = starts.get(row, digit, block) + _counter(earlier, digit)
    moved = [value, origins[0].get(row, at) if origins else at] if tracks else [value]
    return tuple([_moved(item, (row,), place, x.shape, where=at < x.shape[1]) for item in moved])


def _sort_by_radix(x: Array, key: Key, tracks: bool, shifts: range) -> tuple[Array, ...]:
    """Sorts by one pass for each digit. `shifts` has the first bit of each."""
    origins: list[Array] = []
    for shift in shifts:
        counts = _count_digits(x, shift, key=key)
        starts = reshaped(_starts(reshaped(counts, (x.shape[0], math.prod(counts.shape[1:])))), counts.shape)
        x, *origins = _distribute(x, starts, shift, *origins, key=key, tracks=tracks)
    return x, *origins


def _merges_for(length: int) -> tuple[int, tuple[int, ...]]:
    """The first run and the ways of each merge that reach `length` with the least padding."""
    padded, run = min((run << (math.ceil(length / run) - 1).bit_length(), run) for run in _FIRST_RUNS)
    runs, merges = padded // run, []
    while runs > 1:
        merges.append(min(runs, _WAYS))
        runs //= merges[-1]
    return run, tuple(merges)


def _merging_cost(run: int, merges: tuple[int, ...]) -> int:
    """What a sort by merging costs each row."""
    cost = run
    for ways in merges:
        cost += _MERGE_PASS_COST + (ways - 1) * run.bit_length() * _SEARCH_STEP_COST
        run *= ways
    return cost * run


def sort_rows(x: Array, key: Key = ascending, tracks: bool = True, bits: int | None = None) -> tuple[Array, ...]:
    """Sorts the rows of a matrix by whichever method is estimated to be fastest.

    It gives the sorted rows, and with `tracks` their origins too. `bits`, if given, says that the keys differ only in
    that many low bits.
    """
    rows, length = typical(x.shape)
    shifts = range(0, bits or (1 if x.dtype == kg.bool else _width(x.dtype)), _DIGIT_BITS)
    limits = x.device.limits
    units = _ORACLE_COMPUTE_UNITS if limits is None else limits.compute_units or _USUAL_COMPUTE_UNITS
    # Each method costs its work or the fixed cost of its dispatches, whichever is more.
    dispatch = units * _DISPATCH_COST
    counting = max(rows * length**2, dispatch)
    radix = len(shifts) * max(rows * length * _RADIX_PASS_COST, _RADIX_PASS_DISPATCHES * dispatch)
    # The passes of a merge depend on the length, which a named extent leaves open.
    if type(x.shape[1]) is int and length > max(_FIRST_RUNS):
        run, merges = _merges_for(length)
        dispatches = len(merges) + _DISPATCHES_BESIDES_MERGES
        if max(rows * _merging_cost(run, merges), dispatches * dispatch) < min(counting, radix):
            return tuple(_sort_by_merging(x, key=key, run=run, merges=merges, tracks=tracks))
    return tuple(_sort_by_counting(x, key=key)) if counting <= radix else _sort_by_radix(x, key, tracks, shifts)

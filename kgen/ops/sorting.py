"""Stable sorts, and top-k.

Short rows are sorted by counting, for each element, those that go before it. Long ones take a radix sort, from the
lowest digit up. Each pass counts the digits of every block, scans those counts, and moves each element to its place.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import DType
from kgen.ops.arguments import Data, axis_of, integer, one_of, op
from kgen.ops.shaping import permuted, reshaped
from kgen.runtime.symbolic import typical

_DIGIT_BITS = 4
_BLOCK = 256
"""What comes before an element of a block can be counted in a byte, so that one u32 holds the counts of four digits."""
_COMPARISONS_A_PASS = 64
"""A pass costs each element about as much as this many comparisons."""
_COMPARISONS_A_WAIT = 2**18
"""What one compute unit can compare while the dispatches of a pass start."""
_SHORT_ROW = 512

Key = Callable[[Any], Any]
"""Gives a signed integer that fits the width of the element's type."""


def _width(dtype: DType) -> int:
    return 8 * dtype.itemsize


def _ascending(value: Any) -> Any:
    """Orders as NumPy's sort does: the zeros are equal, and all NaNs are equal and last."""
    greatest = 2 ** (_width(value.dtype) - 1) - 1
    if value.dtype.kind == "f":
        bits = kg.bitcast(value, kg.i32 if value.dtype == kg.f32 else kg.i16).astype(kg.i32)
        return kg.where(kg.isnan(value), greatest, kg.where(bits < 0, -(bits & greatest), bits))
    if value.dtype.kind == "i":
        return value if value.dtype == kg.i64 else value.astype(kg.i32)
    return (kg.bitcast(value, kg.i32) if value.dtype == kg.u32 else value.astype(kg.i32)) + ~greatest


def _descending(value: Any) -> Any:
    return ~_ascending(value)


@kg.kernel
def _sort_by_counting(x: kg.Tensor, *, key: Key) -> tuple[kg.Tensor, kg.Tensor]:
    row, i, j = kg.axes(3)
    mine, other = key(x[row, i]), key(x[row, j])
    place = kg.sum(kg.where(j < i, other <= mine, other < mine), over=j)
    values, origins = kg.empty(x.shape, x.dtype), kg.empty(x.shape, kg.i32)
    _move(values, row, place, x[row, i])
    _move(origins, row, place, i)
    return values, origins


def _move(out: kg.Tensor, row: Any, place: Any, value: Any, where: Any = True) -> None:
    # The place is always in range. Clipping it proves that, which spares a check and a wait at the next read.
    kg.scatter(out, (row, kg.minimum(kg.maximum(place, 0), out.shape[1] - 1)), value, where=where)


def _digit(value: Any, shift: int, key: Key) -> Any:
    unsigned = key(value) ^ -(2 ** (_width(value.dtype) - 1))
    return (unsigned >> shift).astype(kg.i32) & 2**_DIGIT_BITS - 1


def _tallies(digit: Any, counts: Any) -> list[Any]:
    """Words of four byte-wide counters, all 0 but that of `digit`, which is 1 where `counts` holds."""
    one = kg.cast(counts, kg.u32) << 8 * (digit & 3)
    return [kg.where(digit >> 2 == word, one, 0) for word in range(2**_DIGIT_BITS // 4)]


def _counter(words: list[Any], digit: Any) -> Any:
    chosen = words[0]
    for number, word in enumerate(words[1:], 1):
        chosen = kg.where(digit >> 2 == number, word, chosen)
    return (chosen >> 8 * (digit & 3) & 255).astype(kg.i32)


def _blocks(x: kg.Tensor) -> tuple[Any, Any, Any]:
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
    results = [kg.empty(x.shape, item.dtype) for item in moved]
    for out, item in zip(results, moved, strict=True):
        _move(out, row, place, item, where=at < x.shape[1])
    return tuple(results)


def _sort_rows(x: Array, key: Key = _ascending, tracks: bool = True, bits: int | None = None) -> tuple[Array, ...]:
    """The rows of a matrix in order, and with `tracks`, where each element was. Only the low `bits` of keys differ."""
    rows, length = x.shape
    shifts = range(0, bits or (1 if x.dtype == kg.bool else _width(x.dtype)), _DIGIT_BITS)
    units = (x.device.limits.compute_units or 32) if x.device.limits else 2
    elements, pairs = typical((rows * length, rows * length**2))
    if pairs <= len(shifts) * max(elements * _COMPARISONS_A_PASS, units * _COMPARISONS_A_WAIT):
        return tuple(_sort_by_counting(x, key=key))
    origins: list[Array] = []
    for shift in shifts:
        counts = _count_digits(x, shift, key=key)
        starts = reshaped(_starts(reshaped(counts, (rows, counts.size // rows))), counts.shape)
        x, *origins = _distribute(x, starts, shift, *origins, key=key, tracks=tracks)
    return x, *origins


def _by_rows(function: Callable[[Array], tuple[Array, ...]], x: Array, axis: int) -> list[Array]:
    """Runs a function of matrices along one axis of an array."""
    last = x.ndim - 1
    moved = permuted(x, [*range(axis), *range(axis + 1, x.ndim), axis])
    results = function(reshaped(moved, (math.prod(moved.shape[:-1]), moved.shape[-1])))
    back = [*range(axis), last, *range(axis, last)]
    return [permuted(reshaped(result, (*moved.shape[:-1], result.shape[1])), back) for result in results]


def sorted_along(
    x: Array, axis: int | None, tracks: bool = True, bits: int | None = None, descending: bool = False
) -> list[Array]:
    """`x` in order along `axis`, and with `tracks`, where each element was. Only the low `bits` of the keys differ."""
    if axis is None:
        x, axis = x.ravel(), 0
    key = _descending if descending else _ascending
    return _by_rows(lambda rows: _sort_rows(rows, key, tracks, bits), x, axis_of(axis, x.ndim))


def _check_kind(kind: str | None) -> None:
    """A stable sort serves for each of NumPy's kinds."""
    if kind not in (None, "stable", "mergesort", "quicksort", "heapsort"):
        raise CallArgumentError(f"there is no kind of sort {kind!r}", remedy="Leave it out: every sort is stable.")


@op("x")
def sort(
    x: Data,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    return_indices: bool = False,
    descending: bool = False,
) -> Any:
    """The elements in order, with NaN as the greatest. With `return_indices`, also what `argsort` gives."""
    _check_kind(kind)
    results = sorted_along(x, axis, bool(return_indices), descending=descending)
    return tuple(results) if return_indices else results[0]


@op("x")
def argsort(
    x: Data, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Any:
    """The indices that sort `x`. Equal elements keep their order, in a descending sort too."""
    _check_kind(kind)
    return sorted_along(x.detach(), axis, descending=descending)[1]


def _precedes(a: Any, b: Any) -> Any:
    """In a kernel: whether `a` comes before `b` in a sorted row."""
    return (a < b) | (kg.isnan(b) & ~kg.isnan(a))


@kg.kernel
def _search(table: kg.Tensor, values: kg.Tensor, *, right: bool) -> kg.Tensor:
    """A binary search for each value in its own row of the table."""
    row, i = kg.axes(2)
    value = values[row, i]
    low: Any = 0
    high: Any = table.shape[1]
    while low < high:
        middle = low + (high - low) // 2
        entry = table.get(row, middle)
        is_past = ~_precedes(value, entry) if right else _precedes(entry, value)
        low, high = kg.where(is_past, middle + 1, low), kg.where(is_past, high, middle)
    places: kg.Tensor = kg.cast(low, kg.i32).order(row, i)
    return places


@op("a", "v")
def searchsorted(a: Data, v: Data, side: str = "left") -> Any:
    """For each of `v`, the first place in the sorted `a` where it could be inserted, or on the "right" side the last.

    As in PyTorch, `a` may have several rows. Then `v` has the same ones, and each is searched for in its own.
    """
    if not a.ndim or (a.ndim > 1 and a.shape[:-1] != v.shape[:-1]):
        raise ShapeError(f"a must be a vector, or have the rows of v; their shapes are {a.shape} and {v.shape}")
    rows, count = math.prod(a.shape[:-1]), v.shape[-1] if a.ndim > 1 else v.size
    table, values = reshaped(a.detach(), (rows, a.shape[-1])), reshaped(v.detach(), (rows, count))
    return reshaped(_search(table, values, right=one_of(side, "side", ("left", "right")) == "right"), v.shape)


@kg.kernel
def _chunk_keys(x: kg.Tensor, *, key: Key, chunk: int) -> kg.Tensor:
    """The least key of each chunk."""
    row, c, j = kg.arange(x.shape[0]), kg.arange((x.shape[1] + chunk - 1) // chunk), kg.arange(chunk)
    return kg.min(_key_at(x, row, c * chunk + j, key), over=j).order(row, c)


def _key_at(x: kg.Tensor, row: Any, at: Any, key: Key) -> Any:
    """Past the end of the row, the last key of all."""
    return kg.where(at < x.shape[1], key(x.get(row, at)), 2 ** (_width(x.dtype) - 1) - 1)


@kg.kernel
def _keys_of_chunks(x: kg.Tensor, chosen: kg.Tensor, *, key: Key, chunk: int) -> Any:
    row, c = kg.axes(2)
    j = kg.arange(chunk)
    return _key_at(x, row, chosen[row, c] * chunk + j, key).order(row, (c, j))


@kg.kernel
def _winners(x: kg.Tensor, chosen: kg.Tensor, places: kg.Tensor, *, chunk: int) -> tuple[kg.Tensor, kg.Tensor]:
    """The elements that stand at `places` among the chosen chunks, and their indices."""
    row, i = kg.axes(2)
    at = chosen.get(row, places[row, i] // chunk) * chunk + places[row, i] % chunk
    return x.get(row, at).order(row, i), at.order(row, i)


def _first(x: Array, k: int, key: Key) -> tuple[Array, ...]:
    """The first `k` of each sorted row. They lie in the `k` chunks whose least keys are least, so few are sorted."""
    length = x.shape[1]
    if not k or length <= _SHORT_ROW or length < 16 * k:
        return tuple(result[:, :k] for result in _sort_rows(x, key))
    chunk = 2 ** ((length // k).bit_length() // 2)
    best = _first(_chunk_keys(x, key=key, chunk=chunk), k, _ascending)[1]
    # In the order of the row, so that ties still go to the lowest index.
    chosen = _sort_rows(best, tracks=False, bits=length.bit_length())[0]
    places = _first(_keys_of_chunks(x, chosen, key=key, chunk=chunk), k, _ascending)[1]
    return tuple(_winners(x, chosen, places, chunk=chunk))


class TopK(NamedTuple):
    values: Any
    indices: Any


@op("x")
def topk(x: Data, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The `k` greatest or least elements and their indices, always in order. NaN is greatest; ties go to the first."""
    axis, k = axis_of(axis, x.ndim), integer(k, "k", 0)
    if k > x.shape[axis]:
        raise CallArgumentError(f"k is {k}, and axis {axis} has only {x.shape[axis]} elements")
    return TopK(*_by_rows(lambda rows: _first(rows, k, _descending if largest else _ascending), x, axis))

"""Sorts, top-k, and searches in sorted rows. `row_sorts.py` has the algorithms."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.arrays.array import Array
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops import row_sorts
from kgen.ops.arguments import Data, axis_of, integer, one_of, op
from kgen.ops.row_sorts import Key, padded_key, sort_rows
from kgen.ops.shaping import permuted, reshaped
from kgen.runtime.symbolic import is_concrete, peek

_SHORT_ROW = 512
"""`topk` sorts a row of up to this length whole."""
_LEAST_SELECTIVITY = 16
"""`topk` chooses among chunks only if the row is at least this many times as long as `k`."""


def _by_rows(function: Callable[[Array], tuple[Array, ...]], x: Array, axis: int) -> list[Array]:
    """Runs a function that selects from the rows of a matrix along one axis of an array."""
    last = x.ndim - 1
    moved = permuted(x, [*range(axis), *range(axis + 1, x.ndim), axis])
    results = _with_gradient(function, reshaped(moved, (math.prod(moved.shape[:-1]), moved.shape[-1])))
    back = [*range(axis), last, *range(axis, last)]
    return [permuted(reshaped(result, (*moved.shape[:-1], result.shape[1])), back) for result in results]


@kg.kernel
def _selected(x: kg.Tensor, indices: kg.Tensor) -> kg.Tensor:
    """The elements of each row at `indices`, among which none comes twice."""
    row, i = kg.axes(2)
    return x.get(row, indices[row, i]).order(row, i)


@_selected.backward
@kg.kernel
def _unselected(grad: kg.Tensor, _out: kg.Tensor, x: kg.Tensor, indices: kg.Tensor) -> kg.Tensor:
    """The gradient of `_selected`: each element of `grad` goes back to where its value came from.

    The indices of a row are distinct, so plain stores will do. The derived gradient cannot know that, and would add
    atomically.
    """
    row, i = kg.axes(2)
    out = kg.zeros(x.shape, x.dtype)
    out[row, kg.clip(indices[row, i], 0, x.shape[1] - 1)] = grad[row, i]
    return out


def _with_gradient(select: Callable[[Array], tuple[Array, ...]], x: Array) -> tuple[Array, ...]:
    """Calls `select`, which gives values and their indices, so that gradients can flow through the values.

    They flow through one gather by the final indices, and not through each pass of the sort.
    """
    if not is_recorded([x]):
        return select(x)
    indices = select(x.detach())[1]
    return _selected(x, indices), indices


def sorted_along(
    x: Array, axis: int | None, tracks: bool = True, bits: int | None = None, descending: bool = False
) -> list[Array]:
    """`x` in order along `axis`, and with `tracks`, where each element was. Only the low `bits` of the keys differ."""
    if axis is None:
        x, axis = x.ravel(), 0
    key = row_sorts.descending if descending else row_sorts.ascending
    in_order = functools.partial(sort_rows, key=key, tracks=tracks or is_recorded([x]), bits=bits)
    return _by_rows(in_order, x, axis_of(axis, x.ndim))


def _check_kind(kind: str | None) -> None:
    """Refuses a kind of sort that NumPy lacks. A stable sort serves for each that it has."""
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
    """The elements in order along `axis`, with NaN as the greatest.

    With `return_indices`, it gives `(values, indices)`. Every sort is stable, whatever `kind` and `stable` are.
    """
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
def _chunk_keys(x: kg.Tensor, *, key: Key, chunk: int, least: int) -> kg.Tensor:
    """The least key of each chunk. A row too short for `least` chunks is padded."""
    row, c, j = kg.arange(x.shape[0]), kg.arange(max((x.shape[1] + chunk - 1) // chunk, least)), kg.arange(chunk)
    return kg.min(padded_key(x, row, c * chunk + j, key), over=j).order(row, c)


@kg.kernel
def _keys_of_chunks(x: kg.Tensor, chosen: kg.Tensor, *, key: Key, chunk: int) -> Any:
    """The keys of the chosen chunks of each row, one chunk after another."""
    row, c = kg.axes(2)
    j = kg.arange(chunk)
    return padded_key(x, row, chosen[row, c] * chunk + j, key).order(row, (c, j))


@kg.kernel
def _winners(x: kg.Tensor, chosen: kg.Tensor, places: kg.Tensor, *, chunk: int) -> tuple[kg.Tensor, kg.Tensor]:
    """The elements that stand at `places` among the chosen chunks, and their indices."""
    row, i = kg.axes(2)
    at = chosen.get(row, places[row, i] // chunk) * chunk + places[row, i] % chunk
    return x.get(row, at).order(row, i), at.order(row, i)


def _first(x: Array, k: int, key: Key) -> tuple[Array, ...]:
    """The first `k` of each sorted row. They lie in the `k` chunks whose least keys are least, so few are sorted."""
    length = peek(x.shape[1])
    if not k or length <= _SHORT_ROW or length < _LEAST_SELECTIVITY * k:
        return tuple(result[:, :k] for result in sort_rows(x, key))
    # About the root of `length / k`, so that the chunks and the chosen elements are equally few.
    chunk = 2 ** ((length // k).bit_length() // 2)
    best = _first(_chunk_keys(x, key=key, chunk=chunk, least=k), k, row_sorts.ascending)[1]
    # In the order of the row, so that ties still go to the lowest index.
    chosen = sort_rows(best, tracks=False, bits=length.bit_length() if is_concrete(x.shape[1:]) else None)[0]
    places = _first(_keys_of_chunks(x, chosen, key=key, chunk=chunk), k, row_sorts.ascending)[1]
    return tuple(_winners(x, chosen, places, chunk=chunk))


class TopK(NamedTuple):
    """The result of `topk`."""

    values: Any
    indices: Any


@op("x")
def topk(x: Data, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The `k` greatest or least elements and their indices, always in order. NaN is greatest; ties go to the first."""
    axis, k = axis_of(axis, x.ndim), integer(k, "k", 0)
    if k > x.shape[axis]:
        raise CallArgumentError(f"k is {k}, and axis {axis} has only {x.shape[axis]} elements")
    first = functools.partial(_first, k=k, key=row_sorts.descending if largest else row_sorts.ascending)
    return TopK(*_by_rows(first, x, axis))

"""`x[index]` and `x[index] = value`, by NumPy's rules for arrays and masks among the indices."""

from typing import Any, NamedTuple

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray, view
from kgen.errors import BoundsError, ShapeError
from kgen.ops.arguments import NUMBERS, Data, op, resident
from kgen.ops.copies import filled
from kgen.ops.creation import fitted, full
from kgen.ops.elementwise import assign, update
from kgen.ops.gathers import check_indices, gather, nonzero, picked_shape
from kgen.ops.scatters import put
from kgen.ops.shaping import permuted, reshaped
from kgen.runtime.layout import Shape, broadcasts, is_basic

_WHOLE = slice(None)


class _Selection(NamedTuple):
    """A view, whose dimensions from `place` on are picked by `indices`."""

    array: Array
    indices: list[Array]
    place: int


def _items(index: object) -> list[Any]:
    """The items of an index.

    Slices, None and `...` stay as they are, and all else becomes an Array or a NumPy array.
    """
    items = []
    for item in index if isinstance(index, tuple) else [index]:
        if not (item is None or item is ... or isinstance(item, slice | Array)):
            host = conversion.as_host(item, "an index")
            item = host.astype(np.int32) if isinstance(item, list | tuple) and not host.size else host
        items.append(item)
    return items


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype.kind == "b"


def _dimensions_used(item: Any) -> int:
    """How many dimensions of the array an item of an index stands for. `...` counts as none here."""
    if item is None or item is ...:
        return 0
    return item.ndim if _is_mask(item) else 1


def _select(x: Array, items: list[Any]) -> _Selection:
    """Applies the slices of an index as a view, and turns its arrays and masks into indices of that view."""
    unused = x.ndim - sum(map(_dimensions_used, items))
    if unused < 0:
        raise BoundsError(f"{x.ndim - unused} indices are too many for an array of shape {x.shape}")
    basic: list[Any] = []
    picks: dict[int, Array] = {}
    dimension = kept = 0
    for item in items:
        count = unused if item is ... else _dimensions_used(item)
        if isinstance(item, Array | np.ndarray):
            picks |= enumerate(_indices(item, x, dimension), kept)
            # A mask with no dimensions adds one, from which it picks once or never.
            basic += [_WHOLE] * count if count else [None]
        else:
            basic.append(item)
        dimension += count
        kept += count if item is ... else max(count, 1)
    x = view(x, "index", tuple(basic))
    places = [n for n, item in enumerate(items) if isinstance(item, Array | np.ndarray)]
    are_neighbours = places[-1] - places[0] < len(places)
    if are_neighbours:
        return _Selection(x, list(picks.values()), min(picks))
    # Where something stands between the arrays, NumPy puts their dimensions first.
    return _Selection(permuted(x, [*picks, *(d for d in range(x.ndim) if d not in picks)]), list(picks.values()), 0)


def _indices(item: Any, x: Array, dimension: int) -> list[Array]:
    """The indices that one array or mask stands for, from `dimension` of `x` on. One on the host is checked at once."""
    if _is_mask(item):
        _check_mask(item, x, dimension)
        mask = item.reshape(item.shape or (1,))
        found = nonzero(mask) if isinstance(mask, Array) else np.nonzero(mask)
        return [resident(each, "an index", x.device, "indices") for each in found]
    check_indices(item, "an index")
    extent = x.shape[dimension]
    if isinstance(item, np.ndarray) and item.size:
        for end in int(item.min()), int(item.max()):
            if not -extent <= end < extent:
                raise BoundsError(f"index {end} is outside dimension {dimension}, whose extent is {extent}")
    return [resident(item, "an index", x.device, "indices")]


def _check_mask(mask: Any, x: Array, dimension: int) -> None:
    if mask.shape != x.shape[dimension : dimension + mask.ndim]:
        raise BoundsError(f"a mask of shape {mask.shape} does not fit dimension {dimension} on of the shape {x.shape}")


@op()
def indexing(x: Array, index: object) -> Array:
    """`x[index]`, for an index that gives no view."""
    return gather(*_select(x, _items(index)))


@op()
def assignment(x: Array, index: object, value: Data) -> None:
    """`x[index] = value`, for any index."""
    if not isinstance(value, (Array, *NUMBERS)):
        value = asarray(value, x.dtype, x.device)
    value = fitted(value, x.dtype, "the value")
    if is_basic(index):
        target = view(x, "index", index)
        # `x[i] += 1` ends by assigning to the view what it already holds.
        if not (type(value) is Array and _is_same_view(value, target)):
            assign(target, _fitted_to(value, target.shape) if type(value) is Array else value)
        return
    items = _items(index)
    if len(items) == 1 and _is_mask(items[0]) and (type(value) is not Array or not value.ndim):
        # One value under a mask needs no count of the positions, and so no wait.
        _check_mask(items[0], x, 0)
        mask = resident(items[0], "the mask", x.device)
        update(filled, x, reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), value)
        return
    selection = _select(x, items)
    values = value if type(value) is Array else full((), value, x.dtype, device=x.device)
    put(*selection, _fitted_to(values, picked_shape(*selection)))


def _is_same_view(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements, with the same history."""
    return a._stored() is b._stored() and a._layout is b._layout and a._is_detached == b._is_detached


def _fitted_to(value: Array, shape: Shape) -> Array:
    """`value` less the leading dimensions of extent 1 that it has too many, if it then broadcasts to `shape`."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], shape[::-1] + (1,) * extra, strict=False)
    if not all(broadcasts(mine, wanted) for mine, wanted in pairs):
        raise ShapeError(f"a value of shape {value.shape} does not fit a target of shape {shape}")
    return reshaped(value, value.shape[extra:])

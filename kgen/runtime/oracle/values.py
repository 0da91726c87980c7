"""Arrays with named dimensions. Small ones are held in memory; large ones are formulas, computed a window at a time.

Values never change, so a formula means the same whenever it is computed. A value may lack dimensions along which it
is constant.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.pointwise import Array


@dataclass(slots=True)
class Budget:
    """Sizes, in elements, that trade time against memory. They never change a result but by rounding."""

    eager: int = 1 << 14
    """Pointwise results up to this are computed at once."""
    window: int = 1 << 17
    """A window of pointwise work, which should stay in the processor's cache."""
    block: int = 1 << 22
    """An operand or result of one matrix product."""
    held: int = 1 << 24
    """The most that is kept only to avoid computing it twice."""


BUDGET = Budget()


@dataclass(eq=False, slots=True)
class RunTimeAxis:
    """An axis with its size in this run, called a dimension here. Those of an array come in the order of `number`."""

    number: int
    size: int


Dims = tuple[RunTimeAxis, ...]
Window = Mapping[RunTimeAxis, range]
"""A box of positions. It spans the whole of any dimension that it does not name."""


class Value:
    """An array with named dimensions, which may not be computed yet.

    `depth` is the length of the longest chain of formulas behind it, and `reduces` says that one of them is a
    reduction.
    """

    __slots__ = ("depth", "dims", "dtype", "reduces")

    def __init__(self, dims: Dims, dtype: np.dtype[Any], depth: int = 0, reduces: bool = False) -> None:
        self.dims, self.dtype, self.depth, self.reduces = dims, dtype, depth, reduces

    @property
    def size(self) -> int:
        return size_of(self.dims)

    def compute(self, window: Window) -> Array:
        """Gives the elements in a window. The caller must not change them."""
        raise NotImplementedError

    def along(self, dims: Dims, window: Window) -> Array:
        """Gives the elements in a window, shaped to broadcast against `dims`."""
        return align(self.compute(window), self.dims, dims)


class Held(Value):
    """A value whose elements are in memory."""

    __slots__ = ("array",)

    def __init__(self, dims: Dims, array: Array) -> None:
        super().__init__(dims, array.dtype)
        self.array = array

    def compute(self, window: Window) -> Array:
        return self.array[slices(self.dims, window)] if window else self.array


class LinearIndex(Value):
    """An i32 that is a constant plus multiples of positions. As an index, it makes a view."""

    __slots__ = ("constant", "steps")

    def __init__(self, constant: int, steps: Mapping[RunTimeAxis, int]) -> None:
        self.constant, self.steps = constant, {dim: step for dim, step in steps.items() if step}
        super().__init__(union([self.steps]), np.dtype(np.int32))

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest element."""
        reaches = [step * max(dim.size - 1, 0) for dim, step in self.steps.items()]
        return self.constant + sum(r for r in reaches if r < 0), self.constant + sum(r for r in reaches if r > 0)

    def compute(self, window: Window) -> Array:
        total = np.array(self.constant, np.int32)
        for dim, step in self.steps.items():
            part = part_of(dim, window)
            total = total + align(np.arange(part.start, part.stop, dtype=np.int32) * step, (dim,), self.dims)
        return total


class Formula(Value):
    """A NumPy function of operands that broadcast."""

    __slots__ = ("function", "operands")

    def __init__(
        self, dims: Dims, dtype: np.dtype[Any], function: Callable[..., Any], operands: Sequence[Value]
    ) -> None:
        super().__init__(dims, dtype, 1 + max(x.depth for x in operands), any(x.reduces for x in operands))
        self.function, self.operands = function, operands

    def compute(self, window: Window) -> Array:
        order = _operands_first(self)
        uses = Counter(x for value in order if isinstance(value, Formula) for x in value.operands)
        arrays: dict[Value, Array] = {}
        for value in order:
            if not isinstance(value, Formula):
                arrays[value] = value.compute(window)
                continue
            arrays[value] = np.asarray(value.function(*(align(arrays[x], x.dims, value.dims) for x in value.operands)))
            for operand in value.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del arrays[operand]
        return arrays[self]


def _operands_first(root: Value) -> list[Value]:
    """Lists `root` and the values behind it, each after its operands."""
    done: dict[Value, None] = {}
    pending = [root]
    while pending:
        top = pending[-1]
        if isinstance(top, Formula) and (missing := [x for x in top.operands if x not in done]):
            pending += sorted(missing, key=lambda x: x.depth)
        else:
            done[pending.pop()] = None
    return list(done)


def size_of(dims: Iterable[RunTimeAxis]) -> int:
    return math.prod([dim.size for dim in dims])


def union(groups: Iterable[Iterable[RunTimeAxis]]) -> Dims:
    """Gives the dimensions that are in any of the groups, in order."""
    return tuple(sorted(set[RunTimeAxis]().union(*groups), key=lambda dim: dim.number))


def part_of(dim: RunTimeAxis, window: Window) -> range:
    """Gives the positions of `dim` that a window spans."""
    return window.get(dim, range(dim.size))


def shape_of(dims: Iterable[RunTimeAxis], window: Window) -> tuple[int, ...]:
    return tuple(len(part_of(dim, window)) for dim in dims)


def slices(dims: Dims, window: Window, outer: Window | None = None) -> tuple[Any, ...]:
    """Gives the NumPy index of `window` in an array that holds the window `outer`, or that holds everything."""
    parts = [(part_of(dim, window), part_of(dim, outer or {}).start) for dim in dims]
    return (*(slice(part.start - origin, part.stop - origin) for part, origin in parts), ...)


def align(array: Array, own: Dims, dims: Dims) -> Array:
    """Gives an array over the dimensions `own` an axis of length 1 for each further one of `dims`."""
    if not own or len(own) == len(dims):
        return array
    return array[tuple([slice(None) if dim in own else None for dim in dims])]


def scalar(value: Any, dtype: Any) -> Held:
    return Held((), np.array(value, dtype))


def apply(function: Callable[..., Any], dtype: Any, *operands: Value) -> Value:
    """Applies a pointwise function whose result has the NumPy type `dtype`. A large result stays a formula."""
    dims = operands[0].dims
    if any(x.dims and x.dims != dims for x in operands):
        dims = union(x.dims for x in operands)
    size = size_of(dims)
    if not size:
        return Held(dims, np.empty(shape_of(dims, {}), dtype))
    if size <= BUDGET.eager:
        return Held(dims, np.asarray(function(*[x.along(dims, {}) for x in operands])))
    # A broadcast operand would be computed again for each window. Products stay whole for the sum that may follow.
    operands = tuple(
        hold_if_fits(x) if x.size < size and not (function is np.multiply and is_product(x)) else x for x in operands
    )
    return Formula(dims, np.dtype(dtype), function, operands)


def is_product(value: Value) -> bool:
    return isinstance(value, Formula) and value.function is np.multiply


def select(condition: Value | None, yes: Value, no: Value) -> Value:
    """Gives `yes` where `condition` holds, and else `no`. Here and elsewhere, a mask of None holds everywhere."""
    return yes if condition is None else apply(np.where, yes.dtype, condition, yes, no)


def both(*masks: Value | None) -> Value | None:
    """Gives the mask that holds where all of these do."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(lambda a, b: apply(np.logical_and, bool, a, b), given) if given else None


def as_linear(value: Value) -> LinearIndex | None:
    """Gives an i32 in linear form, or None if it has none."""
    if isinstance(value, Held) and not value.dims and value.dtype == np.int32:
        return LinearIndex(int(value.array), {})
    return value if isinstance(value, LinearIndex) else None


def combine_linear(op: str, operands: Sequence[Value]) -> LinearIndex | None:
    """Applies a pointwise op to linear operands. Gives None if the result is not linear, or overflows."""
    if op not in ("add", "sub", "mul", "neg") or not any(isinstance(x, LinearIndex) for x in operands):
        return None
    a = LinearIndex(0, {}) if op == "neg" else as_linear(operands[0])
    b = as_linear(operands[-1])
    if a is None or b is None or (op == "mul" and a.steps and b.steps):
        return None
    if op == "mul":
        a_factor, b_factor, constant = b.constant, a.constant, a.constant * b.constant
    elif op == "add":
        a_factor, b_factor, constant = 1, 1, a.constant + b.constant
    else:
        a_factor, b_factor, constant = 1, -1, a.constant - b.constant
    steps = {d: a_factor * a.steps.get(d, 0) + b_factor * b.steps.get(d, 0) for d in (*a.steps, *b.steps)}
    result = LinearIndex(constant, steps)
    numbers = (*result.range, *result.steps.values())
    return result if min(numbers) >= INT_MIN and max(numbers) <= INT_MAX else None


def memory_order(dims: Dims, values: Iterable[Value]) -> list[RunTimeAxis]:
    """Sorts `dims` by their strides in the largest array that the values read, the outermost first."""
    arrays = [x for value in values for x in _operands_first(value) if isinstance(x, Held)]
    if not arrays:
        return list(dims)
    largest = max(arrays, key=lambda x: x.size)
    strides = {dim: abs(stride) for dim, stride in zip(largest.dims, largest.array.strides, strict=True)}
    ranked = iter(sorted((dim for dim in dims if dim in strides), key=lambda dim: -strides[dim]))
    return [next(ranked) if dim in strides else dim for dim in dims]


def cut(lengths: Mapping[RunTimeAxis, int], outer: Window) -> Iterator[Window]:
    """Cuts `outer` into windows with at most these lengths."""
    whole = [(part_of(dim, outer), length) for dim, length in lengths.items()]
    parts = [[part[start : start + length] for start in range(0, len(part), length)] for part, length in whole]
    for box in itertools.product(*parts):
        yield dict(zip(lengths, box, strict=True))


def windows(dims: Dims, values: Sequence[Value], outer: Window, whole: RunTimeAxis | None = None) -> Iterable[Window]:
    """Cuts `outer` into windows over `dims`, sized and ordered for computing `values`. `whole` is never cut."""
    room = BUDGET.block if any(x.reduces for x in values) else BUDGET.window
    if (size := math.prod(shape_of(dims, outer))) <= room:
        return [outer] if size else []
    innermost_first = sorted(memory_order(dims, values), key=lambda dim: dim is whole)
    innermost_first.reverse()
    lengths = {}
    for dim in innermost_first:
        lengths[dim] = dim.size if dim is whole else max(1, min(room, len(part_of(dim, outer))))
        room //= lengths[dim]
    return cut(dict(reversed(lengths.items())), outer)


def hold(value: Value) -> Held:
    """Computes a value, and keeps it in memory."""
    if isinstance(value, Held):
        return value
    if not isinstance(value, Formula) or value.size <= BUDGET.window:
        return Held(value.dims, value.compute({}))
    order = memory_order(value.dims, [value])
    array = np.empty(shape_of(order, {}), value.dtype).transpose([order.index(dim) for dim in value.dims])
    for window in windows(value.dims, [value], {}):
        array[slices(value.dims, window)] = value.compute(window)
    return Held(value.dims, array)


def hold_if_fits(value: Value) -> Value:
    """Holds a formula, unless it is larger than the budget allows."""
    return hold(value) if value.depth and value.size <= BUDGET.held else value

"""Runs a scalar function at every element of broadcast operands. All pointwise ops go through `apply`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kgen as kg
from kgen.errors import ShapeError
from kgen.ops.arguments import broadcast_shapes
from kgen.ops.shaping import merge_runs, reshaped
from kgen.runtime.array import Array
from kgen.runtime.layout import Layout, Shape

Function = Callable[..., Any]
"""Takes one value for each operand. Kernels are kept by its identity, so it should be made once."""
Pattern = tuple[tuple[int, ...] | None, ...]
"""For each operand, the axes of the result that it has; None for a number."""


def apply(function: Function, *operands: Any) -> Any:
    """A new array of `function(*operands)`. Each operand is an Array or a number."""
    plan = _plan(function, False, *[x._layout if type(x) is Array else None for x in operands])
    if plan.shapes is None:
        return plan.kernel(*operands)
    return reshaped(plan.kernel(*_merged(operands, plan.shapes)), plan.result)


def update(function: Function, target: Array, *operands: Any) -> None:
    """Overwrites `target` with `function(target, *operands)`."""
    operands = (target, *operands)
    plan = _plan(function, True, *[x._layout if type(x) is Array else None for x in operands])
    plan.kernel(*(operands if plan.shapes is None else _merged(operands, plan.shapes)))


def assign(target: Array, source: Any) -> None:
    """`target[...] = source`, for an Array or a number."""
    update(replacement, target, source)


def replacement(_: Any, value: Any) -> Any:
    return value


def _at(operands: Sequence[Any], pattern: Pattern, axes: Sequence[kg.Value]) -> list[Any]:
    return [x if own is None else x[*[axes[d] for d in own]] for x, own in zip(operands, pattern, strict=True)]


@functools.lru_cache(1024)
def _kernel(function: Function, in_place: bool, rank: int, pattern: Pattern) -> kg.Kernel:
    """Closure variables are constants too, and cost a warm call less than keywords do."""

    def pointwise(*operands: Any) -> Any:
        axes = kg.axes(rank)
        value = function(*_at(operands, pattern, axes))
        return value.order(*axes)

    def pointwise_in_place(*operands: Any) -> None:
        axes = kg.axes(rank)
        operands[0][*axes] = function(*_at(operands, pattern, axes))

    return kg.kernel(pointwise_in_place if in_place else pointwise)


class _Plan(NamedTuple):
    kernel: kg.Kernel
    shapes: list[Shape | None] | None
    """What the kernel takes each operand as; None if it takes them all as they are."""
    result: Shape


@functools.lru_cache(4096)
def _plan(function: Function, in_place: bool, *layouts: Layout | None) -> _Plan:
    arrays = [layout for layout in layouts if layout]
    result = broadcast_shapes(*(layout.shape for layout in arrays))
    if in_place and result != arrays[0].shape:
        raise ShapeError(f"a result of shape {result} does not fit a target of shape {arrays[0].shape}")

    def has(layout: Layout, dimension: int) -> bool:
        return dimension >= -len(layout.shape) and layout.shape[dimension] != 1

    dimensions = range(-len(result), 0)
    roles = [[has(layout, d) for layout in arrays] for d in dimensions]
    strides = [tuple(layout.strides[d] if has(layout, d) else 0 for d in dimensions) for layout in arrays]
    runs = merge_runs(result, [tuple(role) for role in roles], strides)
    pattern = tuple(
        None if layout is None else tuple(n for n, (d, _) in enumerate(runs) if has(layout, dimensions[d]))
        for layout in layouts
    )
    shapes = [None if own is None else tuple(runs[n][1] for n in own) for own in pattern]
    is_merged = shapes == [layout and layout.shape for layout in layouts] and len(runs) == len(result)
    return _Plan(_kernel(function, in_place, len(runs), pattern), None if is_merged else shapes, result)


def _merged(operands: Sequence[Any], shapes: Sequence[Shape | None]) -> list[Any]:
    return [x if shape is None else reshaped(x, shape) for x, shape in zip(operands, shapes, strict=True)]

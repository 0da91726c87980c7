"""The kernels that run a scalar function at every element of broadcast operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import ShapeError
from kgen.ops.arguments import broadcast_shapes
from kgen.ops.shaping import merge_runs, reshaped
from kgen.runtime.layout import Layout, Shape
from kgen.runtime.symbolic import is_unit, same_shape

Function = Callable[..., Any]
"""Takes one value for each operand. Kernels are kept by its identity, so it should be made once."""
Pattern = tuple[tuple[int, ...] | None, ...]
"""For each operand, the axes of the result that it has; None for a number."""


class PointwiseCall(NamedTuple):
    """A kernel, and the reshapes around it that give operands of many ranks and shapes one kernel."""

    kernel: kg.Kernel
    shapes: list[Shape | None] | None
    """What the kernel takes each operand as; None if it takes them all as they are."""
    result: Shape

    def run(self, operands: Sequence[Any], *scalars: float) -> Any:
        """Calls the kernel on `operands`, which have the layouts that this was made for, and then any `scalars`."""
        if self.shapes is not None:
            operands = [x if to is None else reshaped(x, to) for x, to in zip(operands, self.shapes, strict=True)]
        result = self.kernel(*operands, *scalars)
        return reshaped(result, self.result) if type(result) is Array else result


def fusing_kernel(function: Function) -> kg.Kernel:
    """Makes the kernel of ops that may be fused. Its gradient does not depend on where a chain of them is cut."""
    kernel = kg.kernel(function)
    kernel._fuses_ops = True
    return kernel


def layouts_of(operands: Sequence[Any]) -> list[Layout | None]:
    """The layout of each operand, or None for a number."""
    return [x._layout if type(x) is Array else None for x in operands]


def _loaded(operands: Sequence[Any], pattern: Pattern, axes: Sequence[kg.Value]) -> list[Any]:
    """In a kernel: each operand, loaded along its own axes if it is a tensor."""
    return [x if own is None else x[*[axes[d] for d in own]] for x, own in zip(operands, pattern, strict=True)]


@functools.lru_cache(1024)
def pointwise_kernel(function: Function, in_place: bool, rank: int, pattern: Pattern) -> kg.Kernel:
    """The kernel that returns `function` of its operands, or `in_place` stores that into the first.

    Its settings are closure variables, which cost a warm call less than keywords do.
    """

    def pointwise(*operands: Any) -> Any:
        axes = kg.axes(rank)
        value = function(*_loaded(operands, pattern, axes))
        return value.order(*axes)

    def pointwise_in_place(*operands: Any) -> None:
        axes = kg.axes(rank)
        operands[0][*axes] = function(*_loaded(operands, pattern, axes))

    return fusing_kernel(pointwise_in_place if in_place else pointwise)


@functools.lru_cache(4096)
def pointwise_call(function: Function, in_place: bool, *layouts: Layout | None) -> PointwiseCall:
    """The call that runs `function` over operands of these layouts. In place, the first operand is the target."""
    shapes = [layout.shape for layout in layouts if layout]
    result = broadcast_shapes(*shapes)
    if in_place:
        if result != shapes[0]:
            raise ShapeError(f"a result of shape {result} does not fit a target of shape {shapes[0]}")
        # Symbolic extents may be equal and yet be written differently. Only in its own is the target surely a view.
        result = shapes[0]
    runs, pattern, merged = _merged_dimensions(result, (), layouts)
    return PointwiseCall(pointwise_kernel(function, in_place, len(runs), pattern), merged, result)


@functools.lru_cache(1024)
def _reducing_kernel(function: Function, reduce: Function, is_reduced: tuple[bool, ...], pattern: Pattern) -> kg.Kernel:
    """The kernel that reduces `function` of its operands. The scalars of `reduce` follow the operands."""

    def pointwise_reduction(*operands: Any) -> Any:
        axes = kg.axes(len(is_reduced))
        over = tuple([axis for axis, reduced in zip(axes, is_reduced, strict=True) if reduced]) or (kg.arange(1),)
        kept = [axis for axis, reduced in zip(axes, is_reduced, strict=True) if not reduced]
        value = function(*_loaded(operands[: len(pattern)], pattern, axes))
        return reduce(value, over, *operands[len(pattern) :]).order(*kept)

    return fusing_kernel(pointwise_reduction)


@functools.lru_cache(4096)
def reducing_call(
    function: Function, reduce: Function, over: Shape, result: Shape, *layouts: Layout | None
) -> PointwiseCall:
    """The call that reduces the function's values along the dimensions `over`, to the shape `result`."""
    runs, pattern, merged = _merged_dimensions(broadcast_shapes(*(x.shape for x in layouts if x)), over, layouts)
    return PointwiseCall(_reducing_kernel(function, reduce, tuple(d in over for d in runs), pattern), merged, result)


def _merged_dimensions(
    whole: Shape, over: Shape, layouts: Sequence[Layout | None]
) -> tuple[list[int], Pattern, list[Shape | None] | None]:
    """Merges neighbouring dimensions that all operands treat alike, so that the kernel has fewer axes.

    A group of merged dimensions is a run. The result has three parts: the last dimension of each run, the numbers of
    the runs that each operand has, and each operand's merged shape (or None if no shape changes).
    """
    arrays = [layout for layout in layouts if layout]

    def has(layout: Layout, dimension: int) -> bool:
        return dimension >= -len(layout.shape) and not is_unit(layout.shape[dimension])

    dimensions = range(-len(whole), 0)
    roles = [(d + len(whole) in over, *(has(layout, d) for layout in arrays)) for d in dimensions]
    strides = [tuple(layout.strides[d] if has(layout, d) else 0 for d in dimensions) for layout in arrays]
    runs = merge_runs(whole, roles, strides)
    pattern = tuple(
        None if layout is None else tuple(n for n, (d, _) in enumerate(runs) if has(layout, dimensions[d]))
        for layout in layouts
    )
    shapes = [None if own is None else tuple(runs[n][1] for n in own) for own in pattern]
    is_unchanged = all(x is None or same_shape(x.shape, shape or ()) for x, shape in zip(layouts, shapes, strict=True))
    return [d for d, _ in runs], pattern, None if is_unchanged else shapes

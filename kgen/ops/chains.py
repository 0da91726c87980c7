"""Chains of pointwise ops, which run as one kernel.

A deferred array holds a chain and its inputs. An op on it makes a longer chain from those, and does not refer to the
array itself. All that follows from types and layouts is worked out once for each chain.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from kgen.arrays.arguments import scalar_argument
from kgen.arrays.array import Array
from kgen.ir.types import DType
from kgen.ops.arguments import broadcast_shapes
from kgen.ops.pointwise_kernels import Function, PointwiseCall, pointwise_call, pointwise_kernel
from kgen.runtime.device import Device
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, check_fits, layout_of

MOST_OPS = 32
"""Bounds the time that a chain takes to compile, and the work that is repeated where two chains share a part."""
MOST_ARRAYS = 6
"""With the result and the error flag, these fill the eight bindings that every device has."""
MOST_NUMBERS = 12
"""Bounds the scalars of a dispatch, which must fit its push constants."""

ChainOp = tuple[Function, tuple[int, ...], DType]
"""One op of a chain: its function, its operands and its type.

An operand of 0 or more is the result of that earlier op. A negative one is an input: -1 the first, -2 the second, and
so on, which `~n` gives for input n. So `exp(x) * y` is `(exp, (-1,), f32), (mul, (0, -2), f32)`.
"""
InputKind = Layout | type
"""The layout of an input that is an array, or the type of one that is a number."""


class Chain:
    """Pointwise ops that run as one kernel. Calling it with its inputs launches that.

    The inputs are Arrays and numbers. Each number is boxed in a tuple of its own, whose identity tells it from an equal
    number: one chain then serves for any values.
    """

    def __init__(self, steps: tuple[ChainOp, ...], kinds: tuple[InputKind, ...], last: Traced) -> None:
        self.steps, self.kinds = steps, kinds
        self.layouts = tuple(kind if isinstance(kind, Layout) else None for kind in kinds)
        arrays = [layout for layout in self.layouts if layout]
        device, dtype, shape = arrays[0].device, steps[-1][2], broadcast_shapes(*(x.shape for x in arrays))
        check_fits(device, dtype, shape, "the result")
        self.result = layout_of(device, dtype, shape)
        self.function = _composed(steps)
        self.check_numbers = last.scalar_values if last.integer_limits else None
        """Takes the operands of the last op, and refuses an integer that does not fit."""
        self.is_within_limits = (
            len(steps) <= MOST_OPS and len(arrays) <= _most_arrays(device) and len(kinds) - len(arrays) <= MOST_NUMBERS
        )

    @functools.cached_property
    def _call(self) -> PointwiseCall:
        (first, operands, _), *others = self.steps
        # A lone op is its own function, whose kernel has less to check at each call.
        is_lone = not others and operands == tuple(~n for n in range(len(self.kinds)))
        return pointwise_call(first if is_lone else self.function, False, *self.layouts)

    def __call__(self, inputs: list[Any]) -> Array:
        result: Array = self._call.run(unboxed(inputs))
        return result


def unboxed(inputs: list[Any]) -> list[Any]:
    """A chain's inputs, with the numbers out of their boxes."""
    return [x[0] if type(x) is tuple else x for x in inputs]


def chain_of(x: Array) -> tuple[Chain, list[Any]] | None:
    """What a deferred array stands for, if a kernel that is called now may compute that in its place."""
    pending = x._pending
    if not (pending and (work := pending.work) and isinstance(work[0], Chain)):
        return None
    pending.note_use()
    return work[0], unboxed(work[1])


def _most_arrays(device: Device) -> int:
    """How many arrays a chain may read on this device."""
    if device.limits is None or "addresses" in device.features:
        return MOST_ARRAYS
    # The result takes a binding too, and the error flag may.
    return min(device.limits.max_bindings - 2, MOST_ARRAYS)


def chained(function: Function, operands: Sequence[Any], is_tracked: bool) -> tuple[Chain | None, list[Any]]:
    """The chain that ends in `function(*operands)`, and its inputs. None if that op must run by itself, and now."""
    inputs: list[Any] = []
    parts: list[Hashable] = []
    for operand in operands:
        if type(operand) is not Array:
            inputs.append((operand,))
            parts.append(operand.__class__)
        elif (pending := operand._pending) and (work := pending.work) and (is_tracked or not pending.is_tracked):
            inputs += work[1]
            parts.append(work[0])
            if pending._tracer:
                pending.note_use()
        else:
            storage = operand._stored()
            if storage.is_foreign:
                return None, []
            inputs.append(operand.detach() if storage.origin and not is_tracked else operand)
            parts.append(operand._layout)
    places: dict[int, int] = {}
    numbers = tuple([places.setdefault(id(x), len(places)) for x in inputs])
    chain = _extended(function, numbers, *parts)
    if chain and not chain.is_within_limits and (waiting := {n: p for n, p in enumerate(parts) if type(p) is Chain}):
        # Cut the chain: its longest part is computed now, and becomes an input.
        operands[max(waiting, key=lambda n: len(waiting[n].steps))]._stored()
        return chained(function, operands, is_tracked)
    if chain and chain.check_numbers:
        chain.check_numbers(operands)
    if len(places) < len(inputs):
        inputs = list({id(x): x for x in inputs}.values())
    return chain, inputs


@functools.lru_cache(4096)
def _extended(function: Function, places: tuple[int, ...], *parts: Chain | InputKind) -> Chain | None:
    """The chain that applies `function` to `parts`, or None if that cannot be deferred.

    Each part is a chain or an input. `places` has, for each input of each part in turn, its number among the distinct
    inputs.
    """
    layouts = [part.result if isinstance(part, Chain) else part for part in parts]
    arrays = [layout for layout in layouts if isinstance(layout, Layout)]
    if not arrays or any(layout.device._context is not arrays[0].device._context for layout in arrays):
        return None
    broadcast_shapes(*(layout.shape for layout in arrays))
    last = _traced_op(function, *(x.dtype if isinstance(x, Layout) else x for x in layouts))
    if last.checks or (last.needs_i64 and "i64" not in arrays[0].device.features):
        return None
    steps: dict[ChainOp, int] = {}
    kinds: dict[int, InputKind] = {}
    operands, remaining = [], iter(places)
    for part in parts:
        own = part.kinds if isinstance(part, Chain) else (part,)
        # From the numbers of the part's own inputs and ops to those in the new chain, where equal ops are one.
        slots = {~n: ~next(remaining) for n in range(len(own))}
        kinds.update(zip((~slot for slot in slots.values()), own, strict=True))
        for n, (step, inner, dtype) in enumerate(part.steps if isinstance(part, Chain) else ()):
            slots[n] = steps.setdefault((step, tuple(slots[slot] for slot in inner), dtype), len(steps))
        operands.append(slots[len(part.steps) - 1 if isinstance(part, Chain) else ~0])
    return Chain((*steps, (function, tuple(operands), last.function.returns[0].dtype)), tuple(kinds.values()), last)


@functools.lru_cache(1024)
def _traced_op(function: Function, *types: DType | type) -> Traced:
    """The trace of one op on single elements, which gives its type or the error that it would raise."""
    from kgen.compiler.frontend import TensorArgument, trace

    kernel = pointwise_kernel(function, False, 0, tuple(() if isinstance(t, DType) else None for t in types))
    named = zip(kernel._parameters.names(len(types)), types, strict=True)
    arguments = [TensorArgument(name, t, 0) if isinstance(t, DType) else scalar_argument(name, t) for name, t in named]
    return Traced(trace(kernel, arguments, {}, {}))


@functools.lru_cache(1024)
def _composed(steps: tuple[ChainOp, ...]) -> Function:
    """The scalar function of a whole chain."""

    def chain(*inputs: Any) -> Any:
        values: list[Any] = []
        for function, operands, dtype in steps:
            # Each op rounds to its own type, as it would on its way through memory.
            values.append(function(*[inputs[~n] if n < 0 else values[n] for n in operands]).astype(dtype))
        return values[-1]

    return chain

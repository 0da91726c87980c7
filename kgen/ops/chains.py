"""Chains of pointwise ops, which run as one kernel.

A deferred array holds a chain and its inputs. An op on it makes a longer chain from those, and does not refer to the
array itself. All that follows from types and layouts is worked out once for each chain.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from kgen.arrays.array import Array
from kgen.arrays.kernels import scalar_argument
from kgen.ir.types import DType
from kgen.ops.arguments import broadcast_shapes
from kgen.ops.broadcasting import Function, Plan, pointwise_kernel, pointwise_plan
from kgen.runtime.device import Device
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, check_fits, layout_of

MOST_OPS, MOST_ARRAYS, MOST_NUMBERS = 32, 6, 12

Link = tuple[Function, tuple[int, ...], DType]
"""A function, its operands and its type. An operand is an earlier link by number, or the input `~operand`."""
Kind = Layout | type


class Chain:
    """Its inputs are Arrays, and numbers. Each number is in a tuple of its own, which tells it from an equal one."""

    def __init__(self, links: tuple[Link, ...], kinds: tuple[Kind, ...], last: Traced) -> None:
        self.links, self.kinds = links, kinds
        self.layouts = tuple(kind if isinstance(kind, Layout) else None for kind in kinds)
        arrays = [layout for layout in self.layouts if layout]
        device, dtype, shape = arrays[0].device, links[-1][2], broadcast_shapes(*(x.shape for x in arrays))
        check_fits(device, dtype, shape, "the result")
        self.result = layout_of(device, dtype, shape)
        self.function = _composed(links)
        self.check_numbers = last.scalar_values if last.integer_limits else None
        """Takes the operands of the last op, and refuses an integer that does not fit."""
        self.is_short = (
            len(links) <= MOST_OPS and len(arrays) <= _most_arrays(device) and len(kinds) - len(arrays) <= MOST_NUMBERS
        )

    @functools.cached_property
    def _plan(self) -> Plan:
        (first, operands, _), *others = self.links
        # A lone op is its own function, whose kernel has less to check at each call.
        is_lone = not others and operands == tuple(~n for n in range(len(self.kinds)))
        return pointwise_plan(first if is_lone else self.function, False, *self.layouts)

    def __call__(self, inputs: list[Any]) -> Array:
        result: Array = self._plan.run(unboxed(inputs))
        return result


def unboxed(inputs: list[Any]) -> list[Any]:
    return [x[0] if type(x) is tuple else x for x in inputs]


def chain_of(x: Array) -> tuple[Chain, list[Any]] | None:
    """What a deferred array stands for, if a kernel that is called now may compute that in its place."""
    work = x._pending.work if x._pending else None
    return (work[0], unboxed(work[1])) if work and isinstance(work[0], Chain) else None


def _most_arrays(device: Device) -> int:
    """The result takes a binding too, and the error flag may."""
    if device.limits is None or "addresses" in device.features:
        return MOST_ARRAYS
    return min(device.limits.max_bindings - 2, MOST_ARRAYS)


def chained(function: Function, operands: Sequence[Any], is_tracked: bool) -> tuple[Chain | None, list[Any]]:
    """The chain that ends in `function(*operands)`, and its inputs. None if that op must run by itself, and now."""
    inputs: list[Any] = []
    parts: list[Hashable] = []
    for operand in operands:
        if type(operand) is not Array:
            inputs.append((operand,))
            parts.append(operand.__class__)
        elif (pending := operand._pending) and (work := pending.work) and pending.is_tracked <= is_tracked:
            inputs += work[1]
            parts.append(work[0])
        else:
            storage = operand._stored()
            if storage.is_foreign:
                return None, []
            storage.has_readers = True
            inputs.append(operand.detach() if storage.origin and not is_tracked else operand)
            parts.append(operand._layout)
    places: dict[int, int] = {}
    numbers = tuple([places.setdefault(id(x), len(places)) for x in inputs])
    chain = _joined(function, numbers, *parts)
    if chain and not chain.is_short and (waiting := [n for n, part in enumerate(parts) if type(part) is Chain]):
        operands[max(waiting, key=lambda n: len(parts[n].links))]._stored()  # type: ignore[attr-defined]
        return chained(function, operands, is_tracked)
    if chain and chain.check_numbers:
        chain.check_numbers(operands)
    return chain, inputs if len(places) == len(inputs) else list({id(x): x for x in inputs}.values())


@functools.lru_cache(4096)
def _joined(function: Function, places: tuple[int, ...], *parts: Chain | Kind) -> Chain | None:
    """`places` numbers the inputs of the parts, in their order, among the distinct inputs."""
    layouts = [part.result if isinstance(part, Chain) else part for part in parts]
    arrays = [layout for layout in layouts if isinstance(layout, Layout)]
    if not arrays or any(layout.device._link is not arrays[0].device._link for layout in arrays):
        return None
    broadcast_shapes(*(layout.shape for layout in arrays))
    last = _traced(function, *(x.dtype if isinstance(x, Layout) else x for x in layouts))
    if last.checks or (last.needs_i64 and "i64" not in arrays[0].device.features):
        return None
    links: dict[Link, int] = {}
    kinds: dict[int, Kind] = {}
    operands, remaining = [], iter(places)
    for part in parts:
        own = part.kinds if isinstance(part, Chain) else (part,)
        slots = {~n: ~next(remaining) for n in range(len(own))}
        kinds.update(zip((~slot for slot in slots.values()), own, strict=True))
        for n, (step, inner, dtype) in enumerate(part.links if isinstance(part, Chain) else ()):
            slots[n] = links.setdefault((step, tuple(slots[slot] for slot in inner), dtype), len(links))
        operands.append(slots[len(part.links) - 1 if isinstance(part, Chain) else ~0])
    return Chain((*links, (function, tuple(operands), last.function.returns[0].dtype)), tuple(kinds.values()), last)


@functools.lru_cache(1024)
def _traced(function: Function, *types: DType | type) -> Traced:
    """One op on single elements. That gives its type, or the error that it would raise."""
    from kgen.compiler.frontend import TensorArgument, trace

    kernel = pointwise_kernel(function, False, 0, tuple(() if isinstance(t, DType) else None for t in types))
    named = zip(kernel._parameters.names(len(types)), types, strict=True)
    arguments = [TensorArgument(name, t, 0) if isinstance(t, DType) else scalar_argument(name, t) for name, t in named]
    return Traced(trace(kernel, arguments, {}, {}))


@functools.lru_cache(1024)
def _composed(links: tuple[Link, ...]) -> Function:
    def chain(*inputs: Any) -> Any:
        values: list[Any] = []
        for function, operands, dtype in links:
            # Each op rounds to its own type, as it would on its way through memory.
            values.append(function(*[inputs[~n] if n < 0 else values[n] for n in operands]).astype(dtype))
        return values[-1]

    return chain

"""Runs a scalar function at every element of broadcast operands. All pointwise ops go through `apply` or `update`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kgen.arrays.array import Array, deferred_array
from kgen.arrays.autograd.backward import check_writable, overwritten
from kgen.arrays.autograd.history import edge_of, is_recorded, tracking
from kgen.arrays.deferred import DeferredWork, launch_readers
from kgen.ops.chains import chained, unboxed
from kgen.ops.pointwise_kernels import Function, layouts_of, pointwise_call
from kgen.ops.shaping import broadcast
from kgen.runtime.scopes import call_with

__all__ = ["Function", "apply", "assign", "in_kernels", "replacement", "update"]

_Op = TypeVar("_Op", bound=Function)


def in_kernels(function: Function) -> Callable[[_Op], _Op]:
    """Lets kernels call the decorated op on values. They inline `function`, which has the op's own parameters."""

    def decorate(op: _Op) -> _Op:
        vars(op)["__kgen_pointwise__"] = function
        return op

    return decorate


def apply(function: Function, *operands: Any) -> Any:
    """A new array of `function(*operands)`, computed when it is needed. Each operand is an Array or a number."""
    is_tracked = is_recorded(operands)
    chain, inputs = chained(function, operands, is_tracked)
    if chain is None:
        return pointwise_call(function, False, *layouts_of(operands)).run(operands)
    if is_tracked and chain.result.dtype.kind != "f":
        is_tracked, inputs = False, [x.detach() if type(x) is Array else x for x in inputs]
    return deferred_array(DeferredWork((chain, inputs), is_tracked), chain.result)


def update(function: Function, target: Array, *operands: Any) -> None:
    """Overwrites `target` with `function(target, *operands)`."""
    operands = (target, *operands)
    call = pointwise_call(function, True, *layouts_of(operands))
    if target.dtype.kind == "f" and is_recorded(operands):
        _update_with_history(function, target, operands)
        return
    launch_readers(target._stored())
    if any(type(x) is Array and x._pending for x in operands):
        chain, inputs = chained(function, operands, False)
        if chain:
            call, operands = pointwise_call(chain.function, True, *chain.layouts), tuple(unboxed(inputs))
    call.run(operands)


def _update_with_history(function: Function, target: Array, operands: Sequence[Any]) -> None:
    """Does what `update` does, and records the write for gradients."""
    check_writable(target)
    value = operands[-1]
    if function is not replacement:
        # The gradient may need the elements that are about to go.
        storage = target._stored()
        value = apply(function, *[x.copy() if type(x) is Array and x._stored() is storage else x for x in operands])
    source = edge_of(broadcast(value, target.shape)) if type(value) is Array else None
    before = target._stored().origin
    call_with(tracking, False, assign, target, value)
    overwritten(target, before, source)


def assign(target: Array, source: Any) -> None:
    """`target[...] = source`, for an Array or a number."""
    update(replacement, target, source)


def replacement(_: Any, value: Any) -> Any:
    """The function with which `update` assigns."""
    return value

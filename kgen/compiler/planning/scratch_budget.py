"""Keeps the search for a faster plan from spending much memory on it."""

from kgen.compiler.planning.state import UNKNOWN_LENGTH, PlanningState
from kgen.ir.nodes import walk
from kgen.ir.tensor import Tensor

_GROWTH = 16
"""A plan for uniform shapes serves larger calls too, so it is also judged with each extent this many times larger."""
_LITTLE_BYTES = 2**21
"""The extra scratch that any trial may take, since a formula of small tensors can still have much work."""


def is_scratch_modest(trial: PlanningState, other: PlanningState) -> bool:
    """Whether a trial's scratch exceeds that of another plan by no more than the size of its arguments and results."""
    for growth in 1, _GROWTH:
        own = [tensor for tensor in other.placement if tensor in other.returned or not other.placement[tensor].made]
        allowance = max(_bytes(other, own, growth), _LITTLE_BYTES)
        if _scratch_bytes(trial, growth) > _scratch_bytes(other, growth) + allowance:
            return False
    return True


def _scratch_bytes(state: PlanningState, growth: int) -> int:
    """The bytes of the scratch tensors that a plan uses, with each symbol at `growth` times its typical value."""
    used = {node.attrs.get("tensor") for node in walk(state.body)}
    return _bytes(state, [tensor for tensor in state.made if tensor in used and tensor not in state.returned], growth)


def _bytes(state: PlanningState, tensors: list[Tensor], growth: int) -> int:
    """The bytes of some tensors, with each symbol at `growth` times its typical value, as far as its range allows."""
    total = 0
    for tensor in tensors:
        typical = state.typical_values
        values = {a.text: min(typical.get(a.text, UNKNOWN_LENGTH) * growth, a.high) for a in tensor.size.variables()}
        total += max(tensor.size.evaluate(values), 0) * tensor.dtype.itemsize
    return total

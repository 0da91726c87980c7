"""From a function of the tensor IR to a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from kgen.ir.plan import Facts, Plan
from kgen.ir.target import Target
from kgen.ir.tensor import Function

Chooser = Callable[[Sequence[Any]], int]
"""Given a stage's schedules, best first, says which to try first."""


def compile_plan(function: Function, facts: Facts, target: Target, choose: Chooser | None = None) -> Plan:
    """Plans `function` for every call that `facts` admit. `function` is left as it is."""
    raise NotImplementedError

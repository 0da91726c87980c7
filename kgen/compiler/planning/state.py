"""The state that the planning passes work on: a copy of the function, and what is known of the call and the device.

The passes extend the tensor IR with the ops and attributes below. `ir/verify/planned.py` checks them.

Ops:

- `repeat` is a loop that the host runs. It has the attrs `counter`, `start`, `stop` and `step`, and a block with no
  parameters.
- `sample` is a load whose value is computed instead of read. Its arguments are that value, an index for each of the
  value's axes `over`, and perhaps a fill.
- The store mode "report" is what a `report` becomes. Its tensor stands for the flag, and the values that it shows
  follow its `where`.

Attributes of a span:

- `length` makes it a window: one of the equal parts into which some axes are cut. The span's one axis numbers them.
- `parts` makes it a share: one of that many equal parts of another span, whose length only the device knows.

A scan with the attribute `total` is used only at the last position of its axis, or of each window.

Attributes of a loop that has stores and stays inside one dispatch (`ownership.py` explains the first two):

- `owners` are the axes of its grid.
- `held` are the axes that one workgroup keeps whole through all rounds.
- `homes` maps the position of each result to the tensor that receives it. An atomic has it too, if the value that it
  finds goes through memory.
- `once` marks a `range` of one round, which only holds its statements together (`enclosures.py`).
- `alone` says that each owner must have a thread of its own.

Attributes of an access:

- `fault` says that the device must check its indices. It is a number among the plan's faults.
- `named` goes with `fault`. It has the axes whose position the fault's record shows.
- `apart` marks a store in a loop whose elements nothing else in that loop touches.
- `traded` goes with `apart`, where neighbouring threads should trade their items before they store them.
- `covered` marks a load whose tensor was made to hold every index that it can have, so that it needs no guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from kgen.compiler.planning.decisions import Decisions
from kgen.ir.index import Expr
from kgen.ir.machine import Machine, Sizes
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.plan import Fault
from kgen.ir.target import Target
from kgen.ir.tensor import NO_HINTS, Function, Hints, Scalar, Tensor, bound_axes, dense_strides
from kgen.ir.types import DType, divide_up

_LAST_TURN = 0.25
"""What a last, partly filled wave of workgroups is taken to add. The mean is 0.5, but workgroups overlap."""
UNKNOWN_LENGTH = 64
"""A guess at the length of a loop whose bounds are data."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a tensor's elements are: `offset` plus `strides` times the indices, in the buffer named `home`."""

    home: str
    strides: tuple[Expr, ...]
    offset: Expr
    typical_bytes: int
    made: bool
    """Whether the buffer is the plan's own. If it is, the padding after the last element may be written."""
    pooled: bool = False
    """Whether the buffer is a pool, which other tensors share. Each element then takes a whole u32."""
    private: bool = False
    """Whether it is an array in each thread's private memory, and has no buffer. Its elements are as in a pool."""


@dataclass(eq=False)
class PlanningState:
    """The function that the passes rewrite, and all that they know of the call and the device."""

    name: str
    target: Target
    fast_math: bool
    typical_values: dict[str, int]
    """The value of each symbol in the call that the plan should be fastest for."""
    scalars: tuple[Scalar, ...] = ()
    hints: Hints = NO_HINTS
    body: Block = field(default_factory=Block)
    returned: set[Tensor] = field(default_factory=set)
    made: list[Tensor] = field(default_factory=list)
    """The tensors that need a buffer of the plan's own: results and scratch."""
    placement: dict[Tensor, Placement] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    """What each value of the device's flag means."""
    ranges: list[Expr] = field(default_factory=list)
    """Values that the shaders compute as i32, and that the host must therefore check for size."""
    lengths: dict[Axis, int] = field(default_factory=dict)
    """The typical length of each axis that has no extent, as that of a `tiles` loop has none."""
    ragged: dict[Axis, frozenset[Axis]] = field(default_factory=dict)
    """For an axis that runs along one row of a ragged array, the axes that number the rows."""
    capacities: dict[Axis, Expr] = field(default_factory=dict)
    """For an axis that has no extent, a bound that all of its positions lie below."""
    flattened: dict[Axis, Node] = field(default_factory=dict)
    """For each axis whose `tiles` loop `flatten_tiles` has removed, the span that now limits it."""
    rounds: dict[Node, float] = field(default_factory=dict)
    """The mean number of rounds of each loop."""
    decisions: Decisions = field(default_factory=Decisions)
    thin_products: bool = False
    """Whether a sum with only a few rows or columns counts as a matrix product too."""
    is_large: bool = False
    """Whether the call has enough work to be worth the time that it takes to compare plans and schedules."""
    last_axis: int = 0
    """The highest number that an axis has so far."""
    sectioned: bool = False
    """Whether a stage may run in sections: dispatches that each bind only the part of a tensor that they reach."""

    def as_function(self) -> Function:
        """The state as a function of the tensor IR, to print or to verify."""
        arguments = [tensor for tensor in self.placement if tensor not in self.made]
        returns = tuple(tensor for tensor in self.made if tensor in self.returned)
        return Function(self.name, (*arguments, *self.scalars), self.made, self.body, returns, self.fast_math)

    def typical(self, value: Expr) -> int:
        """The value of an expression in the call that the plan should be fastest for."""
        return value.evaluate({a.text: self.typical_values.get(a.text, UNKNOWN_LENGTH) for a in value.variables()})

    def points(self, axes: Iterable[Axis]) -> int:
        """The typical number of points that some axes span; an empty axis counts as one."""
        return math.prod(
            max(1, self.lengths.get(a, UNKNOWN_LENGTH) if a.extent is None else self.typical(a.extent)) for a in axes
        )

    @property
    def machine(self) -> Machine:
        return self.target.machine

    @property
    def sizes(self) -> Sizes:
        return self.machine.sizes

    @property
    def units(self) -> int:
        """The number of compute units to fill."""
        return self.target.limits.compute_units or self.machine.compute_units

    def turns(self, groups: int) -> float:
        """How many workgroups the busiest compute unit runs, or is likely to if the number of units is a guess."""
        whole = divide_up(groups, self.units)
        if self.target.limits.compute_units or whole <= 1:
            return whole
        return min(groups / self.units + _LAST_TURN, whole)

    def axis(self, name: str, extent: Expr | None) -> Axis:
        """Makes a new axis."""
        self.last_axis += 1
        return Axis(self.last_axis, name, extent)

    def axes_along(self, shape: Iterable[Expr]) -> list[Axis]:
        """Makes a new axis for each extent of a shape."""
        return [self.axis(f"d{d}", extent) for d, extent in enumerate(shape)]

    def adopt(self, tensor: Tensor) -> Tensor:
        """Gives a tensor a dense buffer of the plan's own, and returns the tensor."""
        size = self.typical(tensor.size) * tensor.dtype.itemsize
        self.placement[tensor] = Placement(tensor.name, dense_strides(tensor.shape), Expr(0), size, made=True)
        self.made.append(tensor)
        return tensor

    def scratch(self, hint: str, dtype: DType, shape: Iterable[Expr]) -> Tensor:
        """Makes a scratch tensor, with a name that begins with `hint`."""
        # No Python name has a "#", so this cannot clash with one of the function's.
        return self.adopt(Tensor(f"{hint or 'scratch'}#{len(self.placement)}", dtype, tuple(shape)))

    @staticmethod
    def is_scratch(tensor: Tensor) -> bool:
        """Whether a tensor was made by a pass, as opposed to the kernel itself."""
        return "#" in tensor.name

    def scratch_over(self, hint: str, dtype: DType, axes: Iterable[Axis]) -> Tensor:
        """Makes a scratch tensor that has one dimension for each axis."""
        return self.scratch(hint, dtype, map(extent_of, axes))

    def fault(self, fault: Fault) -> int:
        """The number under which shaders report a fault. A new fault is added to `faults`."""
        if fault not in self.faults:
            self.faults.append(fault)
        return self.faults.index(fault)


def space_of(state: PlanningState, node: Node) -> frozenset[Axis]:
    """The axes over whose points a node does work.

    These are its own axes, those that it reduces or scans along, and for a ragged axis those that number the rows.
    """
    axes = node.axes.union(bound_axes(node))
    return axes.union(*(state.ragged.get(axis, ()) for axis in axes))


def extent_of(axis: Axis) -> Expr:
    """The extent of an axis that is known to have one."""
    assert axis.extent is not None, f"{axis} has no extent"
    return axis.extent


def is_storable(axes: Iterable[Axis]) -> bool:
    """Whether a value with these axes could be kept in a tensor.

    The axis of a `tiles` loop has no extent to allocate.
    """
    return all(axis.extent is not None for axis in axes)

"""The planner's own copy of a function, specialised to what is known of the arguments.

Passes add to the tensor IR:
- `repeat`, a host loop with the attrs `counter`, `start`, `stop` and `step`, and a block with no parameters;
- `length` on a span, which makes it a window: one of equal parts of some axes, numbered by the span's one axis;
- `parts` on a span, which makes it one of so many shares of another span;
- `owners`, `held` and `homes` on a loop that has stores: the axes of its grid, those that one workgroup keeps whole
  through all rounds, and the tensors for its results;
- `sample`, a load that is computed: its arguments are a value, its indices along the value's axes `over`, and
  perhaps a fill;
- `fault` on a load or store that the device must check: its number among the plan's faults;
- `named` beside `fault`: the axes whose position the fault's record shows;
- the store mode "report", which a report becomes. Its tensor stands for the flag, and what it shows follows `where`;
- `homes` on an atomic too, if what it finds goes through memory;
- `once` on a `range` of one round that only holds statements together, and `alone` on a loop each of whose owners
  must have a thread of its own;
- `apart` on a store in a loop, if nothing else there touches the elements that it sets;
- `covered` on a load whose tensor was made to hold each index, at every position of that index's axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kgen.compiler.planning.decisions import Decisions
from kgen.ir.index import Expr, product
from kgen.ir.machine import Machine, Sizes
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.plan import Fault
from kgen.ir.target import Target
from kgen.ir.tensor import NO_HINTS, Function, Hints, Scalar, Tensor, bound_axes
from kgen.ir.types import DType

_LAST_TURN = 0.25
"""What a last turn that is not full adds. It is half the mean, since workgroups overlap."""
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
    """The buffer is the plan's own, so the padding after the last element may be written."""
    pooled: bool = False
    """The buffer is shared with other tensors, and each element takes a whole u32."""
    private: bool = False
    """There is no buffer, but an array in each thread. Its elements are as in a pool."""


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The strides of a row-major tensor."""
    return tuple(product(shape[d + 1 :]) for d in range(len(shape)))


@dataclass(eq=False)
class PlanningState:
    """The function that the passes rewrite, and all that they know of the call and the device."""

    name: str
    target: Target
    fast_math: bool
    typical_values: dict[str, int]
    scalars: tuple[Scalar, ...] = ()
    hints: Hints = NO_HINTS
    body: Block = field(default_factory=Block)
    returned: set[Tensor] = field(default_factory=set)
    made: list[Tensor] = field(default_factory=list)
    placement: dict[Tensor, Placement] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    ranges: list[Expr] = field(default_factory=list)
    lengths: dict[Axis, int] = field(default_factory=dict)
    """Typical lengths of the axes that have no extent."""
    ragged: dict[Axis, frozenset[Axis]] = field(default_factory=dict)
    """For an axis whose bounds cut a tensor into rows, their axes: each of those points has positions of its own."""
    capacities: dict[Axis, Expr] = field(default_factory=dict)
    """For an axis that has no extent, one that holds all of its positions."""
    flattened: dict[Axis, Node] = field(default_factory=dict)
    """The span of each such axis whose `tiles` loop is gone."""
    rounds: dict[Node, float] = field(default_factory=dict)
    """The mean length of each loop."""
    decisions: Decisions = field(default_factory=Decisions)
    thin_products: bool = False
    """A sum with only a few rows or columns counts as a product too."""
    is_large: bool = False
    """The call is worth the time that it takes to compare plans and schedules."""
    last_axis: int = 0
    sectioned: bool = False
    """A stage may be several dispatches, each of which binds only the part of a large tensor that it reaches."""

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
        """The compute units to fill."""
        return self.target.limits.compute_units or self.machine.compute_units

    def turns(self, groups: int) -> float:
        """How many workgroups the busiest compute unit runs, or is likely to if the number of units is a guess."""
        whole = -(-groups // self.units)
        if self.target.limits.compute_units or whole <= 1:
            return whole
        return min(groups / self.units + _LAST_TURN, whole)

    def axis(self, name: str, extent: Expr | None) -> Axis:
        """A new axis."""
        self.last_axis += 1
        return Axis(self.last_axis, name, extent)

    def adopt(self, tensor: Tensor) -> Tensor:
        """Gives a tensor of the plan's own a dense buffer."""
        size = self.typical(tensor.size) * tensor.dtype.itemsize
        self.placement[tensor] = Placement(tensor.name, dense_strides(tensor.shape), Expr(0), size, made=True)
        self.made.append(tensor)
        return tensor

    def scratch(self, hint: str, dtype: DType, shape: Iterable[Expr]) -> Tensor:
        """A new tensor of the plan's own."""
        # No Python name has a "#", so this cannot clash with one of the function's.
        return self.adopt(Tensor(f"{hint or 'scratch'}#{len(self.placement)}", dtype, tuple(shape)))

    @staticmethod
    def is_scratch(tensor: Tensor) -> bool:
        """Whether a pass made a tensor, and not the kernel."""
        return "#" in tensor.name

    def scratch_over(self, hint: str, dtype: DType, axes: Iterable[Axis]) -> Tensor:
        return self.scratch(hint, dtype, map(extent_of, axes))

    def fault(self, fault: Fault) -> int:
        """The number under which shaders report a fault."""
        if fault not in self.faults:
            self.faults.append(fault)
        return self.faults.index(fault)


def space_of(state: PlanningState, node: Node) -> frozenset[Axis]:
    """The axes whose points a node works on: its own, those that it runs along, and the rows of ragged ones."""
    axes = node.axes.union(bound_axes(node))
    return axes.union(*(state.ragged.get(axis, ()) for axis in axes))


def extent_of(axis: Axis) -> Expr:
    assert axis.extent is not None, f"{axis} has no extent"
    return axis.extent


def is_storable(axes: Iterable[Axis]) -> bool:
    """Whether a value over these axes could be a tensor. That of a `tiles` loop has no extent to allocate."""
    return all(axis.extent is not None for axis in axes)

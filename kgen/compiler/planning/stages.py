"""Stages, each of which becomes one dispatch, and the bindings that they take."""

from __future__ import annotations

from dataclasses import dataclass, field

from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Tensor


@dataclass(eq=False)
class Stage:
    """Stores, or one loop with stores in it. Workgroups share out `grid`, and each covers all other axes itself."""

    statements: list[Node]
    grid: frozenset[Axis]
    nodes: list[Node]
    window: Node | None = None
    """Limits every store that has its axes."""
    redirected: dict[Tensor, Tensor] = field(default_factory=dict)
    """Tensors that this stage reads from a copy."""
    reads: set[Tensor] = field(init=False)
    writes: set[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = {node.attrs["tensor"] for node in self.nodes if node.op == "load"}
        self.writes = {node.attrs["tensor"] for node in self.nodes if node.op == "store"}
        self.writes.update(home for node in self.statements for home in node.attrs.get("homes", {}).values())

    def is_part(self, axis: Axis) -> bool:
        """Whether `axis` numbers the windows of a split reduction or scan."""
        return self.window is not None and axis in self.window.axes

    def window_length(self, axes: tuple[Axis, ...]) -> int | None:
        """How much of `axes` a workgroup covers, if they are the ones that the window cuts."""
        return self.window.attrs["length"] if self.window and axes == self.window.attrs["over"] else None


@dataclass(eq=False)
class Repeated:
    loop: Node
    steps: list[Stage | Repeated]
    reads: set[Tensor]
    writes: set[Tensor]


def pages(state: PlanningState, tensor: Tensor) -> int:
    """How many bindings a tensor's buffer takes."""
    if "addresses" in state.target.features:
        return 1
    return max(1, -(-state.placement[tensor].typical_bytes // page_bytes(state)))


def planned_pages(state: PlanningState, tensor: Tensor) -> int:
    """How many bindings to allow for a tensor. Lowering finds out whether sections can do with one."""
    return 1 if state.sectioned else pages(state, tensor)


def page_bytes(state: PlanningState) -> int:
    return state.target.limits.max_binding_bytes // 256 * 256


def spare_bindings(state: PlanningState, stage: Stage) -> int:
    if "addresses" in state.target.features:
        return 1
    homes = {state.placement[tensor].home: planned_pages(state, tensor) for tensor in stage.reads | stage.writes}
    has_flag = state.target.cuts_loops or any("fault" in node.attrs for node in stage.nodes)
    return state.target.limits.max_bindings - sum(homes.values()) - has_flag

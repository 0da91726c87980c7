"""Stages, each of which becomes one dispatch, and the bindings that they take."""

from __future__ import annotations

from dataclasses import dataclass, field

from kgen.compiler.planning.dataflow import is_part_of_axis
from kgen.compiler.planning.ownership import held_axes
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node
from kgen.ir.plan import FLAG
from kgen.ir.tensor import Tensor


@dataclass(eq=False)
class Stage:
    """Stores, or one loop with stores in it. Workgroups share out `grid`, and each covers all other axes itself."""

    statements: list[Node]
    grid: frozenset[Axis]
    nodes: list[Node]
    window: Node | None = None
    """Limits every store that has its axes."""
    ragged: Node | None = None
    """The span of every store, if its axis is in the grid. A fixed number of workgroups takes its tiles in turn."""
    redirected: dict[Tensor, Tensor] = field(default_factory=dict)
    """Tensors that this stage reads from a copy."""
    phases: list[list[Node]] = field(default_factory=list)
    """The statements in groups, if there is a barrier between one group and the next."""
    shared: dict[Tensor, range] = field(default_factory=dict)
    """The tensors that live in shared memory, with their words there. They count neither as read nor as written."""
    around: tuple[list[Node], ...] = ([], [])
    """The stores that copy those in before its loop, and those that copy them out after it."""
    reads: set[Tensor] = field(init=False)
    writes: set[Tensor] = field(init=False)
    singles: frozenset[Axis] = field(init=False)
    """The axes of the grid along which a workgroup takes one position, since each has a range of its own to cover."""
    sampled: frozenset[Axis] = field(init=False)
    """The axes that samples give indices for."""
    held: frozenset[Axis] = field(init=False)
    """The axes that loops keep whole."""

    def __post_init__(self) -> None:
        self.reads = {node.attrs["tensor"] for node in self.nodes if node.op == "load"}
        self.writes = {node.attrs["tensor"] for node in self.nodes if node.op == "store"}
        self.writes.update(home for node in self.nodes for home in node.attrs.get("homes", {}).values())
        self.reads -= self.shared.keys()
        self.writes -= self.shared.keys()
        parts = [node for node in self.nodes if is_part_of_axis(node) or node is self.ragged]
        self.singles = frozenset[Axis]().union(*(span.axes for span in parts)) & self.grid
        self.sampled = frozenset(axis for node in self.nodes if node.op == "sample" for axis in node.attrs["over"])
        self.held = frozenset[Axis]().union(*(held_axes(node) for node in self.nodes if node.op in ("range", "while")))

    def parts_of(self, axes: tuple[Axis, ...]) -> int:
        """How many shares the span of `axes` is cut into."""
        shares = (node for node in self.nodes if node.op == "span" and node.attrs["over"] == axes)
        return max((share.attrs.get("parts", 1) for share in shares), default=1)

    def window_length(self, axes: tuple[Axis, ...]) -> int | None:
        """How much of `axes` a workgroup covers, if they are the ones that the window cuts."""
        return self.window.attrs["length"] if self.window and axes == self.window.attrs["over"] else None


@dataclass(eq=False)
class Repeated:
    """The stages of a loop that the host runs."""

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
    """The bytes of one binding. Each starts at a multiple of 256."""
    return state.target.limits.max_binding_bytes // 256 * 256


def spare_bindings(state: PlanningState, stage: Stage) -> int:
    """The bindings that a stage leaves unused. It is negative if the stage needs too many."""
    if "addresses" in state.target.features:
        return 1
    bound = (tensor for tensor in stage.reads | stage.writes if has_binding(state, tensor))
    homes = {state.placement[tensor].home: planned_pages(state, tensor) for tensor in bound}
    has_flag = state.target.cuts_loops or any("fault" in node.attrs for node in stage.nodes)
    return state.target.limits.max_bindings - sum(homes.values()) - int(has_flag)


def has_binding(state: PlanningState, tensor: Tensor) -> bool:
    """Whether a tensor takes bindings of its own, as a local array or the stand-in for the flag does not."""
    return not state.placement[tensor].private and state.placement[tensor].home != FLAG

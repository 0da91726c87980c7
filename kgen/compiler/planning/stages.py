"""What planning gives: stages, each of which becomes one dispatch. It also counts the bindings that a stage takes."""

from __future__ import annotations

from dataclasses import dataclass, field

from kgen.compiler.planning.dataflow import is_part_of_axis, stores_in
from kgen.compiler.planning.ownership import held_axes
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node, all_axes
from kgen.ir.plan import FLAG
from kgen.ir.target import BINDING_ALIGNMENT
from kgen.ir.tensor import Tensor, written_tensors
from kgen.ir.types import divide_up


@dataclass(eq=False)
class Stage:
    """The work of one dispatch: some stores, or one loop that has stores in it."""

    statements: list[Node]
    grid: frozenset[Axis]
    """The axes that are shared out among workgroups. Each workgroup covers all other axes by itself."""
    nodes: list[Node]
    """The statements and all that they are computed from. A value may be in several stages."""
    window: Node | None = None
    """The window that `split_long` made for it, if any. It limits every store that has the axes which it cuts."""
    ragged: Node | None = None
    """The span of every store, if its axis is in the grid. A fixed number of workgroups takes its tiles in turn."""
    redirected: dict[Tensor, Tensor] = field(default_factory=dict)
    """For each tensor that `fit_bindings` has pooled, the copy that this stage reads instead."""
    phases: list[list[Node]] = field(default_factory=list)
    """The statements in groups with a barrier between them, if `join_phases` made this stage."""
    shared: dict[Tensor, range] = field(default_factory=dict)
    """The tensors that live in shared memory, with their words there. They count neither as read nor as written."""
    around: tuple[list[Node], ...] = ([], [])
    """The stores that copy the shared tensors in before the loop, and those that copy them out after it."""
    reads: set[Tensor] = field(init=False)
    writes: set[Tensor] = field(init=False)
    singles: frozenset[Axis] = field(init=False)
    """The axes of the grid along which a workgroup takes a single position, since each has its own range to cover."""
    sampled: frozenset[Axis] = field(init=False)
    """The axes that samples give indices for."""
    held: frozenset[Axis] = field(init=False)
    """The axes that loops keep whole."""

    def __post_init__(self) -> None:
        self.reads = {node.attrs["tensor"] for node in self.nodes if node.op == "load"}
        self.writes = written_tensors(self.nodes)
        self.reads -= self.shared.keys()
        self.writes -= self.shared.keys()
        parts = [node for node in self.nodes if is_part_of_axis(node) or node is self.ragged]
        self.singles = all_axes(parts) & self.grid
        self.sampled = frozenset(axis for node in self.nodes if node.op == "sample" for axis in node.attrs["over"])
        self.held = frozenset[Axis]().union(*(held_axes(node) for node in self.nodes if node.op in ("range", "while")))

    def parts_of(self, axes: tuple[Axis, ...]) -> int:
        """The number of shares that the span of `axes` is cut into, which is 1 if it is not cut."""
        shares = (node for node in self.nodes if node.op == "span" and node.attrs["over"] == axes)
        return max((share.attrs.get("parts", 1) for share in shares), default=1)

    def window_length(self, axes: tuple[Axis, ...]) -> int | None:
        """The length of the stage's window if it cuts these axes, and otherwise None."""
        return self.window.attrs["length"] if self.window and axes == self.window.attrs["over"] else None


@dataclass(eq=False)
class Repeated:
    """The stages of a loop that the host runs."""

    loop: Node
    steps: list[Stage | Repeated]
    reads: set[Tensor]
    writes: set[Tensor]


def pages(state: PlanningState, tensor: Tensor) -> int:
    """How many bindings a tensor's buffer takes, since one that is too large for a binding is bound in pages."""
    if "addresses" in state.target.features:
        return 1
    return max(1, divide_up(state.placement[tensor].typical_bytes, page_bytes(state)))


def planned_pages(state: PlanningState, tensor: Tensor) -> int:
    """How many bindings planning allows for a tensor.

    In sections that is one, and lowering finds out if it suffices.
    """
    return 1 if state.sectioned else pages(state, tensor)


def page_bytes(state: PlanningState) -> int:
    """The size of one page: the largest binding after which the next can start."""
    return state.target.limits.max_binding_bytes // BINDING_ALIGNMENT * BINDING_ALIGNMENT


def spare_bindings(state: PlanningState, stage: Stage) -> int:
    """The bindings that a stage leaves unused. It is negative if the stage needs too many."""
    if "addresses" in state.target.features:
        return 1
    bound = (tensor for tensor in stage.reads | stage.writes if has_binding(state, tensor))
    homes = {state.placement[tensor].home: planned_pages(state, tensor) for tensor in bound}
    has_flag = state.target.cuts_loops or any("fault" in node.attrs for node in stage.nodes)
    return state.target.limits.max_bindings - sum(homes.values()) - int(has_flag)


def has_binding(state: PlanningState, tensor: Tensor) -> bool:
    """Whether a tensor takes bindings of its own. A local array does not, and nor does the stand-in for the flag."""
    return not state.placement[tensor].private and state.placement[tensor].home != FLAG


def fits_bindings(state: PlanningState, loop: Node, results: int) -> bool:
    """Whether the device surely has the bindings for a loop with that many `results` to be one dispatch.

    Each written tensor and each result takes one. All inputs can be pooled into one more, and the flag, which all
    reports share, may need another.
    """
    written = {store.attrs["tensor"] for store in stores_in(loop)}
    if not written or "addresses" in state.target.features:
        return True
    own = sum(has_binding(state, tensor) for tensor in written)
    pool, flag = 1, 1
    return own + results + pool + flag <= state.target.limits.max_bindings

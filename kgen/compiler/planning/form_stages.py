"""Groups statements into stages, each of which is one dispatch.

A value is computed in the stage that stores it, so its loads run later than the place where the user wrote them:

    old = x[i]
    x[i] = 0
    y[i + 1] = old

The store to `y` loads `x`, so it must run no later than the store to `x`. Each statement therefore has a first and a
last possible place among the stages. Where there is no such place, the load's tensor is copied aside before it is
overwritten, and the grouping starts again.
"""

from __future__ import annotations

from collections import Counter

from kgen.compiler.planning.accumulation import accumulates
from kgen.compiler.planning.dataflow import HEAVY, cone, host_blocks, is_window, position, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.disjoint import are_disjoint, is_injective
from kgen.compiler.planning.materialize import to_memory
from kgen.compiler.planning.ownership import owner_axes
from kgen.compiler.planning.products import find_contraction, find_product
from kgen.compiler.planning.stages import Repeated, Stage, spare_bindings
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Block, Node, all_axes, contents, walk
from kgen.ir.tensor import Tensor, bound_axes, spans

_MOST_STATEMENTS = 16
"""The most stores in one stage, which bounds the size of its shader."""
_SEARCHED_STAGES = 8
"""How far back a statement looks for a stage to join. The limit keeps planning linear."""
_SHARES = Topic("{} shares a pass over its data with another result", "{} gets a dispatch of its own")


def form_stages(state: PlanningState) -> list[Stage | Repeated]:
    """Gives the stages, in an order that keeps the meaning of the statements.

    It needs loops to be placed and `materialize` to have run. It is the last pass that adds to the body.
    """
    while True:
        grouper = _Grouper(state)
        steps = grouper.block(state.body)
        if not grouper.overwritten:
            return steps
        _copy_aside(state, grouper.overwritten)


def _copy_aside(state: PlanningState, loads: set[Node]) -> None:
    """Points each of `loads` at a copy of its tensor, which is made before anything overwrites the tensor."""
    sparse = _sparsely_read(state, loads)
    for block in list(host_blocks(state.body)):
        write = Writer()
        copies: dict[Tensor, Tensor] = {}
        for node in block.nodes:
            if node in loads and node.attrs["tensor"] in sparse and is_storable(node.axes):
                to_memory(state, node, write)
                continue
            # The body of a repeat is one of the host's blocks, and has its own turn.
            for load in [inner for inner in contents(node) if inner in loads and node.op != "repeat"]:
                source = load.attrs["tensor"]
                if source not in copies:
                    copies[source] = state.scratch(f"old_{source.name}", source.dtype, source.shape)
                    write.copy(state, source, copies[source])
                load.attrs["tensor"] = copies[source]
            if node.op == "load" and node.attrs["tensor"] in copies:
                # The copy is still current, and reading both would move the same bytes twice.
                node.attrs["tensor"] = copies[node.attrs["tensor"]]
            for store in stores_in(node):
                copies.pop(store.attrs["tensor"], None)
            write.nodes.append(node)
        block.nodes = write.nodes


def _sparsely_read(state: PlanningState, loads: set[Node]) -> set[Tensor]:
    """The tensors of which `loads` read at most half, so that saving the loaded values costs less than a whole copy."""
    wanted = Counter[Tensor]()
    for load in loads:
        wanted[load.attrs["tensor"]] += state.points(load.axes)
    return {tensor for tensor, points in wanted.items() if 2 * points <= state.typical(tensor.size)}


class _Grouper:
    """Places each statement in a stage, in program order. Where no place is right, it notes the loads at fault."""

    def __init__(self, state: PlanningState) -> None:
        self.state = state
        self.order = {node: n for n, node in enumerate(walk(state.body))}
        self.overwritten: set[Node] = set()
        """The loads that would see a later store, and must therefore be copied aside."""
        self.touched: set[Tensor] = set()
        self.writers: dict[Tensor, list[tuple[Node, Stage | Repeated]]] = {}
        """For each tensor, the statements so far that write it, each with its step."""

    def block(self, block: Block) -> list[Stage | Repeated]:
        """Gives the steps of one block that the host runs."""
        steps: list[Stage | Repeated] = []
        for node in block.nodes:
            if node.op == "repeat":
                steps.append(self._repeat(node))
            elif stores_in(node):
                self._place(node, steps)
        return steps

    def _repeat(self, loop: Node) -> Repeated:
        """Gives the step for a host loop. A load from before the loop is overwritten if the loop writes its tensor."""
        outer, self.writers = self.writers, {}
        inner = self.block(loop.body)
        step = Repeated(loop, inner, set().union(*(s.reads for s in inner)), set().union(*(s.writes for s in inner)))
        self.writers = outer
        for load in cone(stores_in(loop)):
            is_earlier = load.op == "load" and self.order.get(load, 0) < self.order[loop]
            if is_earlier and (load.attrs["tensor"] in step.writes or self._later_writers(load)):
                self.overwritten.add(load)
        for tensor in step.writes:
            self.writers.setdefault(tensor, []).append((loop, step))
        return step

    def _later_writers(self, load: Node) -> list[Stage | Repeated]:
        """The steps so far that write a load's tensor, and that come after the load in program order."""
        writers = self.writers.get(load.attrs["tensor"], [])
        return [step for node, step in writers if self.order[node] > self.order[load]]

    def _place(self, statement: Node, steps: list[Stage | Repeated]) -> None:
        """Adds a statement to one of `steps` if that is allowed and pays, and otherwise inserts a stage for it."""
        alone = _merge(self.state, [statement])
        assert alone is not None
        loads = [node for node in alone.nodes if node.op == "load"]
        if statement.block:
            earlier = [load for load in loads if self.order[load] < self.order[statement]]
            self.overwritten.update(load for load in earlier if load.attrs["tensor"] in alone.writes)
        else:
            self.overwritten.update(_races(self.state, alone))
        first, last = self._allowed_places(alone, loads, steps)
        home = self._join(statement, steps, range(max(first - 1, last - _SEARCHED_STAGES, 0), last + 1), first)
        if home is None:
            if first > last:
                self.overwritten.update(load for load in loads if self._later_writers(load))
            steps.insert(max(first, last), home := alone)
        self.touched |= alone.reads | alone.writes
        for tensor in alone.writes:
            self.writers.setdefault(tensor, []).append((statement, home))

    def _allowed_places(self, alone: Stage, loads: list[Node], steps: list[Stage | Repeated]) -> tuple[int, int]:
        """The first and the last position in `steps` at which the stage `alone` could be inserted.

        It must follow the steps that touch what it writes, and those that wrote what it loads. It must precede those
        that overwrite what it loads.
        """
        first, last = 0, len(steps)
        if alone.writes & self.touched:
            for number in reversed(range(len(steps))):
                if alone.writes & (steps[number].reads | steps[number].writes):
                    first = number + 1
                    break
        for load in loads:
            for node, step in reversed(self.writers.get(load.attrs["tensor"], [])):
                if self.order[node] < self.order[load]:
                    first = max(first, steps.index(step) + 1)
                    break
                last = min(last, steps.index(step))
        return first, last

    def _join(self, statement: Node, steps: list[Stage | Repeated], places: range, first: int) -> Stage | None:
        """Adds a statement to the first of the stages at `places` that can take it, and gives that stage or None.

        `first` is the first place for a stage of its own. The stage just before that will do too, if nothing in it must
        finish first.
        """
        for number in places:
            stage = steps[number] if number < len(steps) else None
            if not isinstance(stage, Stage) or statement.block or stage.statements[0].block:
                continue
            if _collides(statement, stage) or (number < first and self._follows(statement, stage)):
                continue
            merged = _merge(self.state, [*stage.statements, statement])
            if merged and spare_bindings(self.state, merged) >= 0 and _races(self.state, merged) <= self.overwritten:
                vars(stage).update(vars(merged))  # It changes in place, since `writers` refers to it.
                return stage
        return None

    def _follows(self, statement: Node, stage: Stage) -> bool:
        """Whether a statement reads what a stage writes."""
        written = {
            tensor: self.order[store]
            for store in stage.statements
            for tensor in (store.attrs["tensor"], *store.attrs.get("homes", {}).values())
        }
        loads = (node for node in cone([statement]) if node.op == "load" and node.attrs["tensor"] in written)
        return any(self.order[load] > written[load.attrs["tensor"]] for load in loads)


def _collides(store: Node, stage: Stage) -> bool:
    """Whether the stage stores into the same tensor, in a way that needs a dispatch between the two."""
    tensor = store.attrs["tensor"]
    for other in stage.statements:
        if other.attrs["tensor"] is tensor:
            if other.axes != store.axes or other.attrs["mode"] != store.attrs["mode"]:
                return True
            # Accumulating stores are atomic, and give the same in any order.
            if not (accumulates(store) and accumulates(other)) and not are_disjoint(other, store):
                return True
    return False


def _merge(state: PlanningState, statements: list[Node]) -> Stage | None:
    """Makes the stage of these statements. None if they cannot share a dispatch, or would be slower in one.

    The grid has the axes that every store has, less those that some reduction, scan or span runs along.
    """
    cones = [cone([statement]) for statement in statements]
    nodes = list(dict.fromkeys(node for nodes in cones for node in nodes))
    if statements[0].block:
        return Stage(statements, owner_axes(statements[0]), nodes)

    # A stage has at most one window, and all that runs along the axes which it cuts must keep to it.
    windows = [node for node in nodes if is_window(node)]
    window = windows[0] if windows else None
    if len(windows) > 1 or len(statements) > _MOST_STATEMENTS:
        return None
    cut = frozenset(window.attrs["over"] if window else ())
    if any(cut.intersection(bound_axes(node)) and window not in node.args for node in nodes):
        return None
    spaces = [store.axes | window.axes if window and cut <= store.axes else store.axes for store in statements]
    if any(cut & space and not cut <= space for space in spaces):
        return None

    inners = [cut.union(*(_inner_axes(node) for node in nodes)) for nodes in cones]
    own_grids = [space - inner for space, inner in zip(spaces, inners, strict=True)]
    grid = frozenset.intersection(*spaces) - frozenset[Axis]().union(*inners)
    if len(statements) > 1:
        if window and not window.axes <= grid:
            return None  # Each workgroup takes one window.
        # The stores that go beyond the grid run in one inner loop, so they must agree on its axes and its spans.
        beyond_grid = {
            (space - grid, tuple(span for span in spans(store) if span is not window))
            for store, space in zip(statements, spaces, strict=True)
        }
        if len(beyond_grid - {(frozenset(), ())}) > 1:
            return None
        if not _sharing_pays(state, statements, cones, own_grids, grid):
            return None
    if not window and (ragged := _ragged_span(state, statements, nodes, grid)):
        return Stage(statements, grid.union(ragged.attrs["over"]), nodes, ragged=ragged)
    return Stage(statements, grid, nodes, window)


def _sharing_pays(
    state: PlanningState,
    statements: list[Node],
    cones: list[list[Node]],
    own_grids: list[frozenset[Axis]],
    grid: frozenset[Axis],
) -> bool:
    """Whether stores are better off in one stage over `grid` than in a stage each, over `own_grids`.

    An axis that one store loses from its grid becomes a loop in each workgroup. That is worth it only if it is short
    and the stores share a reduction, or if they then make one pass over the same data.
    """
    heavy = [{node for node in nodes if node.op in HEAVY} for nodes in cones]
    products = [{node for node in nodes if find_product(state, node)} for nodes in heavy]
    if any(found != products[0] for found in products):
        return False
    lost = frozenset[Axis]().union(*own_grids) - grid
    if not lost or (set.intersection(*heavy) and state.points(lost) <= state.sizes.shared_row):
        return True
    if grid not in own_grids or not _read_alike(cones, lost):
        return False
    return state.decisions.decide(_SHARES, statements[-1], guess=True, subject="this result")


def _read_alike(cones: list[list[Node]], axes: frozenset[Axis]) -> bool:
    """Whether every cone has the same load, and it runs along all of `axes`."""
    loads = ({(n.attrs["tensor"], position(n)) for n in nodes if n.op == "load" and axes <= n.axes} for nodes in cones)
    return bool(set.intersection(*loads))


def _ragged_span(state: PlanningState, stores: list[Node], nodes: list[Node], grid: frozenset[Axis]) -> Node | None:
    """The span that limits all of a stage's stores, if its ranges are few and long, and so belong in the grid."""
    limits = spans(stores[0])
    if len(limits) != 1 or any(spans(store) != limits for store in stores):
        return None
    (span,), over = limits, limits[0].attrs["over"]
    if not span.axes <= grid or any(over[0] in bound_axes(node) for node in nodes):
        return None
    return span if state.points(over) >= max(state.sizes.spread_length, state.points(span.axes)) else None


def _inner_axes(node: Node) -> tuple[Axis, ...]:
    """The axes that a node runs along, and so keeps out of the grid."""
    return node.attrs["over"] if node.op == "span" else bound_axes(node)


def _races(state: PlanningState, stage: Stage) -> set[Node]:
    """The loads of a stage that might see what the same stage stores.

    A load is safe only if it reads just the element that its own point overwrites, and does so before any store runs.
    Loads in samples, in tiled products and in loops along a stored axis are made by other threads or at other times.
    """
    stores = {store.attrs["tensor"]: store for store in stage.statements}
    stored_twice = {store.attrs["tensor"] for store in stage.statements if stores[store.attrs["tensor"]] is not store}
    loads = {node for node in stage.nodes if node.op == "load" and node.attrs["tensor"] in stores}
    if not loads:
        return loads
    looped = all_axes(stage.statements) - stage.grid
    reordering = [
        node
        for node in stage.nodes
        if node.op == "sample"
        or find_contraction(state, node)
        or (node.op in HEAVY and node.axes & looped and not _is_elementwise(node, stage))
    ]
    out_of_turn = set(cone(reordering))

    def is_safe(load: Node) -> bool:
        store = stores[load.attrs["tensor"]]
        same = position(load) == position(store) and store.attrs["mode"] == "set" and is_injective(store)
        return same and load not in out_of_turn and load.attrs["tensor"] not in stored_twice

    return {load for load in loads if not is_safe(load)}


def _is_elementwise(node: Node, stage: Stage) -> bool:
    """Whether a heavy node runs along none of the stored axes, and so reads only at its own point of them."""
    stored_axes = all_axes(stage.statements)
    return not any(stored_axes.intersection(bound_axes(n)) for n in (node, *walk(node.block or Block())))

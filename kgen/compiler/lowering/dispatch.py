"""Lowers one stage under one schedule to a dispatch. This is the way into lowering.

A stage takes several dispatches if its schedule treats the border apart, or if it reaches more memory than one shader's
bindings hold.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from kgen.compiler.estimates.counts import count
from kgen.compiler.estimates.timing import estimate
from kgen.compiler.lowering import accesses, loops, products, reductions, samples, scans
from kgen.compiler.lowering.context import Context, Handler
from kgen.compiler.lowering.folding import fold_conditions
from kgen.compiler.lowering.grid import Grid, Region
from kgen.compiler.lowering.infinities import hide_infinities
from kgen.compiler.lowering.ordering import delay_arithmetic, keep_passes_rolled, unroll_outer_loops
from kgen.compiler.lowering.statements import emit_statements
from kgen.compiler.lowering.tallies import tallied
from kgen.compiler.lowering.workarounds import work_around
from kgen.compiler.planning.fit_bindings import out_of_bindings
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.ir.index import Expr, product
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.pacing import is_self_paced
from kgen.ir.plan import FAULT_BASE, Dispatch, Fault
from kgen.ir.thread import Shader, Uniform, prune
from kgen.ir.types import i32, u32
from kgen.ir.uniformity import needed_shared_bytes

_HANDLERS: dict[str, Handler] = {
    "load": accesses.load,
    "reduce": reductions.reduce,
    "scan": scans.scan,
    "result": loops.result,
    "sample": samples.sample,
}
_MOST_HALVINGS = 6
"""A stage is cut into at most 64 sections."""
_SAFE_STEPS = 16384
"""The most rounds that a thread's loops can take with no check, on a driver that cuts loops short.

It is well below that driver's limit, since some pointwise ops have short loops of their own.
"""
_CUT_LOOP = Fault(
    "this driver ends a thread's loops after about 65,535 rounds in all, and the kernel needs more",
    None,
    'Run it on a GPU, or on kg.device("cpu").',
    bounds=False,
)


@dataclass(eq=False)
class Lowered:
    """The dispatches of one stage under one schedule."""

    schedule: Schedule
    dispatches: list[Dispatch] = field(default_factory=list)
    ranges: list[Expr] = field(default_factory=list)
    """The sizes that the host must check for them."""
    work: Counter[Node] = field(default_factory=Counter)
    """How many results of each reduction and scan they typically compute."""
    cost_of_hints: float = 0
    """How many seconds longer they take than those of the schedule that the author's hints overruled."""

    @property
    def seconds(self) -> float:
        return sum(dispatch.estimate.seconds for dispatch in self.dispatches)


def lower(planning: PlanningState, stage: Stage, schedule: Schedule, name: str) -> Lowered:
    """Writes the shaders of a stage, and estimates their time. Raises Unfit if the schedule cannot run it."""
    lowered = Lowered(schedule)

    def add_region(region: Region, suffix: str) -> None:
        """Adds a dispatch for some workgroups, or one for each half of them if they need too many bindings.

        Workgroups never wait for each other, so any run of them can be a dispatch.
        """
        context, grid = _emit(planning, stage, schedule, region, f"{name}_{suffix}" if suffix else name)
        shader = _shader(context)
        if needed_shared_bytes(shader) > planning.target.limits.shared_bytes:
            raise Unfit("the tiles need too much shared memory")
        is_bindable = not planning.sectioned or len(shader.buffers) <= planning.target.limits.max_bindings
        if is_bindable and not context.buffers.is_incomplete:
            _add_dispatch(lowered, context, shader, grid, continues=bool(lowered.dispatches))
            return
        section = region.section or range(product(grid.counts).literal or 0)
        if len(section) < 2 or len(suffix) == _MOST_HALVINGS:
            raise out_of_bindings(planning, stage)
        half = _middle(section, grid.counts) - section.start
        add_region(Region(section[:half]), suffix + "a")
        add_region(Region(section[half:]), suffix + "b")

    add_region(Region(), "")
    if schedule.bordered:
        add_region(Region(is_border=True), "border")
    return lowered


def _add_dispatch(lowered: Lowered, context: Context, shader: Shader, grid: Grid, continues: bool) -> None:
    """Estimates a shader's time, and adds it to `lowered` as a dispatch."""
    planning, stage = context.planning, context.stage
    homes = [planning.placement[tensor] for tensor in (*stage.reads, *stage.writes, *stage.redirected.values())]
    share = grid.busy_share()
    sizes = {placement.home: math.ceil(placement.typical_bytes * share) for placement in homes}
    groups = max(round(planning.typical(grid.groups) * share), 0)
    values = {u.name: context.index.from_host[u.name] for u in shader.uniforms if u.name in context.index.from_host}
    uniforms = planning.typical_values | {name: planning.typical(value) for name, value in values.items()}
    counts = count(shader, planning.machine, uniforms, context.workgroup.guesses, sizes)
    time = estimate(shader, counts, groups, planning.units, planning.machine, sizes)
    bindings = tuple(context.buffers.bindings[buffer] for buffer in shader.buffers)
    lowered.dispatches.append(Dispatch(shader, bindings, grid.sides, str(context.schedule), continues, time, values))
    lowered.ranges += [grid.groups, *(dim.extent for dim in context.dims.all if dim.extent is not None)]
    lowered.work.update({node: results * groups for node, results in context.work.items()})


def _middle(section: range, counts: list[Expr]) -> int:
    """The workgroup at which to cut a section in two. `counts` has the workgroups along each dimension.

    It prefers a cut between whole rows of tiles, since a section across two rows may reach all the memory of both.
    """
    rows = (product(counts[d + 1 :]).constant for d in range(len(counts)))
    cuts = ((section.start + section.stop + row) // (2 * row) * row for row in rows)
    return next(cut for cut in cuts if cut in section[1:])


def _emit(planning: PlanningState, stage: Stage, schedule: Schedule, region: Region, name: str) -> tuple[Context, Grid]:
    """Emits the code of the workgroups in a region.

    It starts again if a buffer was used with items of several widths, or turns out to need only some of its pages.
    """
    widths: dict[str, int] = {}
    parts: dict[str, range] = {}
    while True:
        context = Context(name, planning, stage, schedule, widths, parts, _HANDLERS)
        products.claim_products(context)
        grid = Grid(context, region)
        with grid.bound() as frame, tallied(context):
            emit_statements(context, frame)
        if clashes := context.buffers.clashes():
            widths, parts = widths | clashes, {}
        elif context.buffers.reached and not parts:
            parts = context.buffers.reached
        else:
            break
    if planning.target.cuts_loops and context.workgroup.steps > _SAFE_STEPS:
        _watch_loops(context)
    return context, grid


def _watch_loops(context: Context) -> None:
    """Emits a check that raises a fault if the driver has cut this thread's loops short.

    The check is one more loop, of two rounds that the driver cannot foresee. A thread that has used up its allowance
    does not finish that either.
    """
    emitter = context.emitter
    two = emitter.convert(
        emitter.op("min", emitter.op("add", emitter.pure("uniform", u32, name=FAULT_BASE), 1), 2), i32
    )
    rounds = emitter.var(emitter.const(0, i32), "rounds")
    with emitter.count(emitter.const(0, i32), two):
        emitter.set(rounds, emitter.op("add", emitter.get(rounds), 1))
    context.buffers.report(_CUT_LOOP, emitter.op("ne", emitter.get(rounds), 2))


def _rearrange(context: Context, body: Block) -> None:
    """Gives the code the form that drivers compile best. It needs the body to be pruned, and leaves it so."""
    if any(map(is_self_paced, context.stage.nodes)):
        fold_conditions(body)
        prune(body)
        # A software driver can take a third of a second to compile each copy of a loop.
        if not context.planning.target.cuts_loops:
            unroll_outer_loops(body, context.workgroup.guesses)
    if exits := [place for place, node in enumerate(body.nodes) if node.op == "matrix_store"]:
        delay_arithmetic(body, exits[0])
    # Narrow elements take twice their words once they are unpacked, and the passes need as many again.
    keep_passes_rolled(body, context.planning.machine.most_pressure // 4)


def _shader(context: Context) -> Shader:
    """Tidies the emitted code, and declares what it uses."""
    body = context.emitter.root
    prune(body)
    _rearrange(context, body)
    hide_infinities(body)
    work_around(body, context.planning.target, context.schedule.threads)
    nodes = list(walk(body))
    used = {node.attrs["buffer"] for node in nodes if "buffer" in node.attrs}
    used |= context.buffers.last_pages(used)
    buffers = sorted(
        (b for b in context.buffers.bindings if b in used), key=lambda b: ("read", "write", "atomic").index(b.access)
    )
    uniforms = {Uniform(node.attrs["name"], node.dtype): None for node in nodes if node.op == "uniform"}
    unit = context.schedule.unit if any(node.op == "matrix_multiply" for node in nodes) else None
    return Shader(
        context.name,
        context.schedule.threads,
        buffers,
        [arena for arena in (*context.workgroup.arenas.values(), *context.workgroup.others) if arena in used],
        list(uniforms),
        body,
        addressed="addresses" in context.planning.target.features,
        subgroup_width=1 << len(unit.c_map.lanes) if unit else None,
        notes=tuple(str(context.schedule).split("; ")),
        has_fast_math=context.planning.target.reassociates,
        private=[buffer for buffer in context.buffers.private.values() if buffer in used],
    )

"""Lowers one stage under one schedule to a dispatch, or to several if it reaches more than the bindings hold."""

from kgen.compiler.lowering import accesses, loops, products, reductions, scans
from kgen.compiler.lowering.cleanup import hide_infinities, prune
from kgen.compiler.lowering.context import Context, Handler
from kgen.compiler.lowering.statements import emit_statements
from kgen.compiler.lowering.sweeps import chunk_tile, stretch_of
from kgen.compiler.lowering.tallies import tallied
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.planning.fit_bindings import out_of_bindings
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.schedule import Schedule, Unfit
from kgen.ir.index import Expr, ceil_div, product
from kgen.ir.nodes import walk
from kgen.ir.plan import FAULT_BASE, MAX_ELEMENTS, Dispatch, Fault
from kgen.ir.thread import Shader, Uniform
from kgen.ir.types import i32, u32

_HANDLERS: dict[str, Handler] = {
    "load": accesses.load,
    "reduce": reductions.reduce,
    "scan": scans.scan,
    "result": loops.result,
}
_MOST_HALVINGS = 6
_SAFE_STEPS = 16384
"""Well below what a driver that cuts loops allows, since pointwise ops have short loops of their own."""
_CUT_LOOP = Fault(
    "this driver ends a thread's loops after about 65,535 rounds in all, and the kernel needs more",
    None,
    'Run it on a GPU, or on kg.device("cpu").',
    bounds=False,
)


def lower(planning: PlanningState, stage: Stage, schedule: Schedule, name: str) -> list[Dispatch]:
    """Raises Unfit if the schedule cannot run the stage."""

    def sections(section: range | None, suffix: str) -> list[Dispatch]:
        """Workgroups never wait for each other, so any run of them can be a dispatch."""
        dispatch, counts = _lower(planning, stage, schedule, f"{name}_{suffix}" if suffix else name, section)
        if not planning.sectioned or len(dispatch.bindings) <= planning.target.limits.max_bindings:
            return [dispatch]
        section = section or range(product(counts).literal or 0)
        if len(section) < 2 or len(suffix) == _MOST_HALVINGS:
            raise out_of_bindings(planning, stage)
        half = _middle(section, counts) - section.start
        return sections(section[:half], suffix + "a") + sections(section[half:], suffix + "b")

    return sections(None, "")


def _middle(section: range, counts: list[Expr]) -> int:
    """A cut between whole rows of tiles if there is one, since a section across two rows may reach all of both."""
    rows = (product(counts[d + 1 :]).constant for d in range(len(counts)))
    cuts = ((section.start + section.stop + row) // (2 * row) * row for row in rows)
    return next(cut for cut in cuts if cut in section[1:])


def _lower(
    planning: PlanningState, stage: Stage, schedule: Schedule, name: str, section: range | None
) -> tuple[Dispatch, list[Expr]]:
    """The dispatch of a section of the workgroups, or of them all, and the tiles along each dimension of the grid."""
    widths: dict[str, int] = {}
    parts: dict[str, range] = {}
    while True:
        context = Context(planning, stage, schedule, widths, parts, _HANDLERS)
        products.claim_products(context)
        frame, counts, grid = _bind_grid(context, section)
        with tallied(context):
            emit_statements(context, frame)
        if clashes := context.buffers.clashes():
            widths, parts = widths | clashes, {}
        elif context.buffers.reached and not parts:
            parts = context.buffers.reached
        else:
            break
    if planning.target.cuts_loops and context.workgroup.steps > _SAFE_STEPS:
        _watch_loops(context)
    shader = _shader(context, name)
    if shader.shared_bytes > planning.target.limits.shared_bytes:
        raise Unfit("the tiles need too much shared memory")
    bindings = tuple(context.buffers.bindings[buffer] for buffer in shader.buffers)
    return Dispatch(shader, bindings, grid, str(schedule), continues=bool(section and section.start)), counts


def _bind_grid(context: Context, section: range | None) -> tuple[Frame, list[Expr], tuple[Expr, Expr]]:
    """Numbers the workgroups row-major over the tiles of the grid, folded in two where one axis is too short."""
    emitter, index, most = context.emitter, context.index, context.planning.target.limits.max_groups
    tiles = {dim: context.schedule.tiles.get(dim, ()) for dim in context.dims.grid}
    stretches = {dim: stretch_of(context, dim, None, {}, together=True) for dim in tiles}
    counts = {dim: ceil_div(stretches[dim].length, 1 << len(bits)) for dim, bits in tiles.items()}
    groups = Expr(len(section)) if section else product(counts.values())
    context.planning.ranges += [groups, *(dim.extent for dim in context.dims.all if dim.extent is not None)]
    number, grid = emitter.builtin("group_x"), (groups, Expr(1))
    if groups.high > most:
        rows = ceil_div(
            groups, 1 << most.bit_length() - 1 if groups.literal and groups.constant.bit_count() == 1 else most
        )
        grid = ceil_div(groups, rows), rows
        number = emitter.op("add", emitter.op("mul", emitter.builtin("group_y"), index.node(grid[0])), number)
        if grid[0] * grid[1] != groups:
            emitter.add("exit_if", None, emitter.op("le", index.node(groups), number))
    rest, frame = index.name(number, 0, min(groups.high, MAX_ELEMENTS) - 1), {}
    if section:
        rest += section.start
    outermost = next((dim for dim in tiles if counts[dim] != 1), None)
    for dim in reversed(tiles):
        size = 1 << len(tiles[dim])
        block, rest = (rest, Expr(0)) if dim is outermost else divmod(rest, counts[dim])[::-1]
        node = index.node(block)
        node.name = node.name or f"{dim}_tile"
        first, last = 0, min(counts[dim].high - 1, MAX_ELEMENTS // size)
        if section:
            first, last = max(first, block.low), min(last, block.high)
        frame[dim] = chunk_tile(context, dim, tiles[dim], stretches[dim], index.name(node, first, max(last, 0)))
    return frame, list(counts.values()), grid


def _watch_loops(context: Context) -> None:
    """Once a thread's loops have been cut, so is this one. The driver cannot tell that it has just two rounds."""
    emitter = context.emitter
    two = emitter.convert(
        emitter.op("min", emitter.op("add", emitter.pure("uniform", u32, name=FAULT_BASE), 1), 2), i32
    )
    rounds = emitter.var(emitter.const(0, i32), "rounds")
    with emitter.count(emitter.const(0, i32), two):
        emitter.set(rounds, emitter.op("add", emitter.get(rounds), 1))
    context.buffers.report(_CUT_LOOP, emitter.op("ne", emitter.get(rounds), 2))


def _shader(context: Context, name: str) -> Shader:
    body = context.emitter.root
    prune(body)
    hide_infinities(body)
    nodes = list(walk(body))
    used = {node.attrs["buffer"] for node in nodes if "buffer" in node.attrs}
    used |= context.buffers.last_pages(used)
    buffers = sorted(
        (b for b in context.buffers.bindings if b in used), key=lambda b: ("read", "write", "atomic").index(b.access)
    )
    uniforms = {Uniform(node.attrs["name"], node.dtype): None for node in nodes if node.op == "uniform"}
    unit = context.schedule.unit if any(node.op == "matrix_multiply" for node in nodes) else None
    return Shader(
        name,
        context.schedule.threads,
        buffers,
        [arena for arena in (*context.workgroup.arenas.values(), *context.workgroup.others) if arena in used],
        list(uniforms),
        body,
        addressed="addresses" in context.planning.target.features,
        subgroup_width=1 << len(unit.c_map.lanes) if unit else None,
        notes=tuple(str(context.schedule).split("; ")),
    )

"""Packs some of a stage's tensors into one scratch buffer, a pool, when the device has too few bindings."""

import dataclasses

from kgen.compiler.planning.stages import Repeated, Stage, has_binding, planned_pages, spare_bindings
from kgen.compiler.planning.state import Placement, PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.errors import DeviceError
from kgen.ir.index import Expr, ceil_div
from kgen.ir.nodes import Node
from kgen.ir.tensor import Tensor, dense_strides
from kgen.ir.types import i64, u32

_VECTOR_WORDS = 4
"""Each tensor in a pool starts at a multiple of this many words, so that it can be read in vectors."""


class OutOfBindings(DeviceError):
    """A stage needs more storage bindings than the device has."""


def out_of_bindings(state: PlanningState, stage: Stage) -> OutOfBindings:
    """The error for a stage that cannot be made to fit the device's bindings."""
    limits = state.target.limits
    return OutOfBindings(
        f"{state.name} needs more than the device's {limits.max_bindings} storage bindings "
        f"of {limits.max_binding_bytes >> 20} MiB each",
        stage.statements[0].at,
        "Pass smaller or fewer tensors, or use the Vulkan device, which has neither limit.",
    )


def fit_bindings(state: PlanningState, steps: list[Stage | Repeated], blank: set[Tensor]) -> list[Stage | Repeated]:
    """Gives steps in which no stage has too many bindings, or raises OutOfBindings. It is the last step of planning.

    `blank` has the tensors that nothing has written yet, which need not be copied into a pool.
    """
    fitted: list[Stage | Repeated] = []
    for step in steps:
        if isinstance(step, Repeated):
            step.steps = fit_bindings(state, step.steps, blank - step.writes)
            fitted.append(step)
        else:
            spare = spare_bindings(state, step)
            fitted += _pooled(state, step, -spare, blank) if spare < 0 else [step]
        blank -= step.writes
    return fitted


def _pooled(state: PlanningState, stage: Stage, excess: int, blank: set[Tensor]) -> list[Stage]:
    """Replaces a stage that has `excess` bindings too many by one that uses a pool, with copies before and after it.

    The smallest inputs go into the pool first. Only a loop may have to pool what it writes, since plain stores that do
    not fit together get a stage each.
    """
    accessed = [node.attrs["tensor"] for node in stage.nodes if node.op in ("load", "store")]
    homes = stage.statements[0].attrs.get("homes", {}).values()
    bound = [t for t in dict.fromkeys([*accessed, *homes]) if has_binding(state, t) and t not in stage.shared]
    movable = [tensor for tensor in bound if tensor.dtype != i64]
    if not stage.statements[0].block:
        movable = [tensor for tensor in movable if tensor not in stage.writes]
    chosen = sorted(movable, key=lambda tensor: (tensor in stage.writes, state.typical(tensor.size)))[: excess + 1]
    offsets = [Expr(0)]
    for tensor in chosen:
        offsets.append(offsets[-1] + ceil_div(tensor.size, _VECTOR_WORDS) * _VECTOR_WORDS)
    pool = state.scratch("pool", u32, offsets[-1:])
    taken, own = [planned_pages(state, tensor) for tensor in chosen], planned_pages(state, pool)
    # The stage that copies a tensor in binds both it and the pool.
    filling = max(taken, default=0) + own + state.target.cuts_loops
    if sum(taken) - own < excess or filling > state.target.limits.max_bindings:
        raise out_of_bindings(state, stage)
    members = {}
    for tensor, offset in zip(chosen, offsets, strict=False):
        member = members[tensor] = Tensor(f"{tensor.name} in {pool.name}", tensor.dtype, tensor.shape)
        size = state.placement[pool].typical_bytes
        state.placement[member] = Placement(
            pool.name, dense_strides(tensor.shape), offset, size, made=False, pooled=True
        )
    written = {tensor: member for tensor, member in members.items() if tensor in stage.writes}
    before = [
        _copy(state, tensor, member) for tensor, member in members.items() if tensor in accessed and tensor not in blank
    ]
    after = [_copy(state, member, tensor) for tensor, member in written.items()]
    _move(stage.nodes, written)
    return [*before, dataclasses.replace(stage, redirected=members), *after]


def _copy(state: PlanningState, source: Tensor, target: Tensor) -> Stage:
    """A stage that copies one tensor into another."""
    write = Writer()
    store = write.copy(state, source, target)
    return Stage([store], store.axes, write.nodes)


def _move(nodes: list[Node], members: dict[Tensor, Tensor]) -> None:
    """Points the accesses and homes among `nodes` at the pool's members.

    The nodes can be edited in place because no other stage has them: a loop's loads of what it writes are all inside
    it.
    """
    for node in nodes:
        if node.attrs.get("tensor") in members:
            node.attrs["tensor"] = members[node.attrs["tensor"]]
        if "homes" in node.attrs:
            node.attrs["homes"] = {n: members.get(home, home) for n, home in node.attrs["homes"].items()}

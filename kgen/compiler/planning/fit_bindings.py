"""Packs a stage's tensors into one scratch buffer when it has more tensors than the device has bindings."""

import dataclasses

from kgen.compiler.planning.stages import Repeated, Stage, has_binding, planned_pages, spare_bindings
from kgen.compiler.planning.state import Placement, PlanningState, dense_strides
from kgen.compiler.planning.writer import Writer
from kgen.errors import DeviceError
from kgen.ir.index import Expr, ceil_div
from kgen.ir.nodes import Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import i64, u32


class OutOfBindings(DeviceError):
    """A stage needs more storage bindings than the device has."""


def out_of_bindings(state: PlanningState, stage: Stage) -> OutOfBindings:
    limits = state.target.limits
    return OutOfBindings(
        f"{state.name} needs more than the device's {limits.max_bindings} storage bindings "
        f"of {limits.max_binding_bytes >> 20} MiB each",
        stage.statements[0].at,
        "Pass smaller or fewer tensors, or use the Vulkan device, which has neither limit.",
    )


def fit_bindings(state: PlanningState, steps: list[Stage | Repeated], blank: set[Tensor]) -> list[Stage | Repeated]:
    """`blank` has the tensors that hold nothing yet."""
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
    """The stages that fill a pool, this one with its smallest tensors in it, and those that copy out what it wrote.

    Inputs go first. Only a loop runs out of those: other stores get a stage each.
    """
    accessed = [node.attrs["tensor"] for node in stage.nodes if node.op in ("load", "store")]
    homes = stage.statements[0].attrs.get("homes", {}).values()
    movable = [t for t in dict.fromkeys([*accessed, *homes]) if t.dtype != i64 and has_binding(state, t)]
    if not stage.statements[0].block:
        movable = [tensor for tensor in movable if tensor not in stage.writes]
    chosen = sorted(movable, key=lambda tensor: (tensor in stage.writes, state.typical(tensor.size)))[: excess + 1]
    offsets = [Expr(0)]
    for tensor in chosen:
        offsets.append(offsets[-1] + ceil_div(tensor.size, 4) * 4)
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
    write = Writer()
    store = write.copy(state, source, target)
    return Stage([store], store.axes, write.nodes)


def _move(nodes: list[Node], members: dict[Tensor, Tensor]) -> None:
    """No other stage has these accesses: a loop's loads of what it writes are all inside it."""
    for node in nodes:
        if node.attrs.get("tensor") in members:
            node.attrs["tensor"] = members[node.attrs["tensor"]]
        if "homes" in node.attrs:
            node.attrs["homes"] = {n: members.get(home, home) for n, home in node.attrs["homes"].items()}

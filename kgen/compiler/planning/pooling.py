"""Packs a stage's inputs into one scratch buffer when it has more tensors than the device has bindings."""

from kgen.compiler.planning.stages import Repeated, Stage, pages, spare_bindings
from kgen.compiler.planning.work import Storage, Work, Writer, dense_strides
from kgen.errors import DeviceError
from kgen.ir.index import Expr, ceil_div
from kgen.ir.tensor import Tensor
from kgen.ir.types import i64, u32


def fit_bindings(work: Work, steps: list[Stage | Repeated]) -> list[Stage | Repeated]:
    fitted: list[Stage | Repeated] = []
    for step in steps:
        if isinstance(step, Repeated):
            step.steps = fit_bindings(work, step.steps)
        elif (spare := spare_bindings(work, step)) < 0:
            fitted += _pool(work, step, -spare)
        fitted.append(step)
    return fitted


def _pool(work: Work, stage: Stage, excess: int) -> list[Stage]:
    """Redirects the stage's smallest inputs to a pool, and returns the stages that fill it."""
    loads = [node for node in stage.nodes if node.op == "load"]
    read = dict.fromkeys(load.attrs["tensor"] for load in loads)
    movable = [tensor for tensor in read if tensor not in stage.writes and tensor.dtype != i64]
    chosen: list[Tensor] = sorted(movable, key=lambda tensor: work.typical(tensor.size))[: excess + 1]
    offsets = [Expr(0)]
    for tensor in chosen:
        offsets.append(offsets[-1] + ceil_div(tensor.size, 4) * 4)
    pool = work.scratch("pool", u32, offsets[-1:])
    limits, taken = work.target.limits, [pages(work, tensor) for tensor in chosen]
    # The stage that copies a tensor in binds both it and the pool.
    filling = max(taken, default=0) + pages(work, pool) + work.target.cuts_loops
    if sum(taken) - pages(work, pool) < excess or filling > limits.max_bindings:
        raise DeviceError(
            f"{work.name} needs more than the device's {limits.max_bindings} storage bindings "
            f"of {limits.max_binding_bytes >> 20} MiB each",
            stage.statements[0].at,
            "Pass smaller or fewer tensors, or use the Vulkan device, which has neither limit.",
        )
    copies = []
    for tensor, offset in zip(chosen, offsets, strict=False):
        member = Tensor(f"{tensor.name} in {pool.name}", tensor.dtype, tensor.shape)
        size = work.storage[pool].typical_bytes
        work.storage[member] = Storage(pool.name, dense_strides(tensor.shape), offset, size, made=False, pooled=True)
        write = Writer()
        store = write.copy(work, tensor, member)
        copies.append(Stage([store], store.axes, write.nodes))
        stage.redirected[tensor] = member
    return copies

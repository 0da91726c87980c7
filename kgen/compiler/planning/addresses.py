"""Rewrites that let loads move whole vectors."""

from kgen.compiler.planning.graph import host_value
from kgen.compiler.planning.products import Product, find_product
from kgen.compiler.planning.strides import contiguous_axis
from kgen.compiler.planning.work import Work, Writer
from kgen.ir.index import ceil_div
from kgen.ir.nodes import Node, walk
from kgen.ir.tensor import Tensor, fill_of, indices
from kgen.ir.types import i32

_REUSES = 512
"""How often each element of an operand must be used, for a copy of it to cost little."""


def simplify_indices(work: Work) -> None:
    """Drops terms that are always 0 and factors that are 1, so that a window of one position leaves a bare axis."""
    new: dict[Node, Node] = {}

    def literal(node: Node) -> int | None:
        if node.op == "index":
            return 0 if node.attrs["axis"].extent == 1 else None
        if node.op == "mul" and 0 in map(literal, (arg for arg in node.args if not arg.args)):
            return 0
        value = host_value(node, 1)
        return None if value is None else value.literal

    for node in walk(work.body):
        if node.type == i32 and node.op in ("add", "sub", "mul"):
            args = [new.get(arg, arg) for arg in node.args]
            for kept, other in [args] if node.op == "sub" else [args, args[::-1]]:
                if literal(other) == (node.op == "mul") and kept.axes:
                    new[node] = kept
    for access in walk(work.body) if new else ():
        if access.op == "load":
            # The load keeps its axes, so that nothing downstream changes its shape.
            access.args = tuple(new.get(arg, arg) for arg in access.args)


def align_operands(work: Work) -> None:
    """Copies an operand of a matrix unit into rows that start on 16 bytes, if its own rows do not."""
    narrow = {unit.operand for unit in work.target.matrix_units}
    written = {node.attrs["tensor"] for node in walk(work.body) if node.op == "store"}
    copies: dict[Tensor, Tensor] = {}
    write = Writer()
    for node in list(walk(work.body)) if narrow else ():
        product = find_product(work, node)
        for load in _unaligned(work, product) if product and product.narrow_type in narrow else ():
            tensor = load.attrs["tensor"]
            if tensor not in written:
                if tensor not in copies:
                    copies[tensor] = _padded_copy(work, tensor, write)
                load.attrs["tensor"] = copies[tensor]
    work.body.nodes[:0] = write.nodes


def _unaligned(work: Work, product: Product) -> list[Node]:
    loads = []
    for (factor,), others in (product.left, product.columns), (product.right, product.rows):
        load = factor.args[0]
        if load.op == "load" and not fill_of(load) and "fault" not in load.attrs and work.points(others) >= _REUSES:
            tensor, last = load.attrs["tensor"], indices(load)[-1]
            storage, length = work.storage[tensor], 16 // tensor.dtype.itemsize
            steps = [storage.offset, *(s for s, n in zip(storage.strides[:-1], tensor.shape, strict=False) if n != 1)]
            is_whole_row = last.op == "index" and last.attrs["axis"] is contiguous_axis(work, load)
            is_whole_side = (
                is_whole_row and len(load.axes) == len(tensor.shape) and work.points(last.axes) >= 8 * length
            )
            if is_whole_side and not all(step.divisible_by(length // 2) for step in steps):
                loads.append(load)
    return loads


def _padded_copy(work: Work, tensor: Tensor, write: Writer) -> Tensor:
    length = 16 // tensor.dtype.itemsize
    shape = (*tensor.shape[:-1], ceil_div(tensor.shape[-1], length) * length)
    padded = work.scratch(f"aligned_{tensor.name}", tensor.dtype, shape)
    axes = [work.axis(f"d{d}", extent) for d, extent in enumerate(shape)]
    fill = write.add("const", tensor.dtype, value=0.0 if tensor.dtype.kind == "f" else 0)
    write.store(padded, axes, write.add("load", tensor.dtype, *map(write.index, axes), fill, tensor=tensor))
    return padded

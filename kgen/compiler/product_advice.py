"""Finds the slow sums of a plan that a small change would turn into fast matrix products, and words that change."""

from collections.abc import Iterator

from kgen.compiler.lowering.dispatch import Lowered
from kgen.compiler.planning.dataflow import cone, depends_on_data, surface
from kgen.compiler.planning.decisions import subject_of
from kgen.compiler.planning.products import Product, find_product, is_sum_of_products, shortest_side
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.ir.nodes import Axis, Node, all_axes
from kgen.ir.plan import Remark
from kgen.ir.tensor import bound_axes, indices, spans
from kgen.ir.types import f32

_LARGE_SHARE = 0.3
"""A stage is worth a warning from this share of its plan's time on. A product's gradient has two such stages."""
_MATRIX_GAIN = 2
"""Missing the matrix units is worth a warning where they would be at least this many times as fast."""
_DWARFS = 4
"""A stored product is worth a warning from this many times the bytes of the arguments and results."""
_WIDE_BAND = 64
"""In a narrower band, most of each tile of a product would lie outside it."""


def missed_products(state: PlanningState, stages: list[Lowered], seconds: float) -> Iterator[Remark]:
    """A warning for each slow sum that a small change would turn into a tiled product, or move to matrix units."""
    for stage in stages:
        if stage.seconds < _LARGE_SHARE * seconds:
            continue
        sums = (node for node in stage.work if node.op == "reduce" and node.attrs["kind"] == "sum")
        for node in sums:
            found = find_product(state, node)
            if found is None:
                yield from _why_no_product(state, node)
                if is_sum_of_products(state, node) and state.points(bound_axes(node)) >= state.sizes.pair_depth:
                    yield from _band_by_offsets(state, node)
                    yield from _weighted_difference(state, node)
            elif any(dispatch.estimate.bound == "atomics" for dispatch in stage.dispatches):
                yield from _overlapping_additions(state, node)
            elif _would_suit_matrices(state, node, found, stage.seconds):
                yield Remark(
                    f"{subject_of(node)} misses the matrix units, since one of its factors is computed in f32",
                    node.at,
                    "Round each side with .astype(kg.f16) before the two are multiplied. If this is a gradient, end "
                    "the kernel at its product, rounded to f16, and do the rest in another kernel.",
                )


def stored_products(state: PlanningState, seconds: float) -> Iterator[Remark]:
    """A warning for a stored product that dwarfs the arguments and results, if moving it takes most of the time."""
    scratch = set(state.made) - set(state.returned)
    needed = sum(placement.typical_bytes for tensor, placement in state.placement.items() if tensor not in scratch)
    stores = [node for node in state.body.nodes if node.op == "store"]
    for store in stores:
        tensor = store.attrs["tensor"]
        size = state.placement[tensor].typical_bytes
        if tensor not in scratch or not 0 < _DWARFS * needed <= size:
            continue
        passes = sum(any(node.attrs.get("tensor") is tensor for node in cone([other])) for other in stores)
        is_costly = passes * size / (state.units * state.machine.memory_bandwidth) >= seconds / 2
        products = [node for node in surface([store]) if find_product(state, node) and not spans(node)]
        if products and is_costly and _is_reduced_one_way(state, store):
            yield Remark(
                f"{subject_of(products[0])} goes through {size / 1e6:,.0f} MB of memory, which is "
                f"{size / needed:,.0f} times the arguments and results",
                products[0].at,
                "Take the axis that it is reduced along in chunks, with kg.tiles, and carry running totals. "
                "The tutorial does that for attention.",
            )


def _is_reduced_one_way(state: PlanningState, store: Node) -> bool:
    """Whether all that reads a stored tensor reduces it along one and the same dimension, as chunks could too."""
    loads = {node for node in state.body.nodes if node.op == "load" and node.attrs["tensor"] is store.attrs["tensor"]}
    dimensions = set(range(len(indices(store))))
    for user in (node for node in state.body.nodes if node.op in ("reduce", "scan", "store")):
        for load in loads.intersection(surface(user.args)):
            dimensions &= {n for n, index in enumerate(indices(load)) if not index.axes.isdisjoint(bound_axes(user))}
    return bool(loads and dimensions)


def _would_suit_matrices(state: PlanningState, node: Node, product: Product, seconds: float) -> bool:
    """Whether a product of narrow data runs on FMA, and would be much faster if both of its sides were narrow."""
    units = {unit.operand for unit in state.target.matrix_units}
    if not units or not state.machine.matrix_lanes or product.narrow_type in units or node.type != f32:
        return False
    for factors, side in (product.left, product.rows), (product.right, product.columns):
        whole = side.union(bound_axes(node))
        loads = [n for n in surface(factors) if n.op == "load" and whole <= n.axes]
        widest = max(loads, key=lambda load: state.typical(load.attrs["tensor"].size), default=None)
        if widest and widest.type == f32 and not state.placement[widest.attrs["tensor"]].made:
            return False  # The data is f32, and rounding it is no small change.
    arithmetic = state.points(space_of(state, node)) / (state.units * state.machine.lanes * state.machine.clock)
    is_wide = shortest_side(state, product) >= _MATRIX_GAIN * state.sizes.pair_reuse
    return is_wide and arithmetic * 2 * _MATRIX_GAIN >= seconds


def _why_no_product(state: PlanningState, node: Node) -> Iterator[Remark]:
    """A warning for a sum of products that is not tiled because a mask or a loaded index ties rows to columns."""
    term, over = node.args[0], frozenset(bound_axes(node))
    is_masked = term.op == "where" and any(arm.op == "mul" for arm in term.args[1:])
    factors = next(arm for arm in term.args[1:] if arm.op == "mul").args if is_masked else term.args
    if not (is_masked or term.op == "mul") or state.points(over) < state.sizes.pair_depth:
        return
    sides = [frozenset[Axis]().union(*map(_direct_axes, surface([factor]))) - over for factor in factors]
    if min(state.points(sides[0] - sides[1]), state.points(sides[1] - sides[0])) < state.sizes.pair_reuse:
        return
    if is_masked:
        cause, remedy = "a kg.where stands around the multiplication", "Apply kg.where to one of the factors."
    elif not any(load.op == "load" and depends_on_data(indices(load)) for load in surface(factors)):
        return
    else:
        cause = "a loaded index gives each row an operand of its own"
        remedy = (
            "Sort the rows by that index, and take each group in one loop: "
            "for m in kg.tiles(starts[e], starts[e + 1]), with e as the index."
        )
    yield Remark(f"{subject_of(node)} is not tiled as a matrix product, since {cause}", node.at, remedy)


def _band_by_offsets(state: PlanningState, node: Node) -> Iterator[Remark]:
    """A warning for a wide band of a product on narrow floats, as `sum(q[i, d] * k[i - w, d], over=d)` is."""
    units = {unit.operand for unit in state.target.matrix_units if unit.c.element == f32}
    factors = [factor.args[0] if factor.op == "cast" else factor for factor in node.args[0].args]
    for plain, shifted in factors, factors[::-1]:
        if shifted.op != "load" or shifted.type not in units or plain.type != shifted.type:
            continue
        for index in (each for each in indices(shifted) if each.op in ("add", "sub") and each.axes <= node.axes):
            rows, offsets = index.axes & plain.axes, index.axes - plain.axes
            if min(state.points(rows), state.points(offsets)) >= _WIDE_BAND and not depends_on_data([index]):
                yield Remark(
                    f"{subject_of(node)} is not tiled as a matrix product, since its columns are offsets from its rows",
                    node.at,
                    "Give the columns an axis of their own, as in for j in kg.tiles(kg.maximum(i - 255, 0), i + 1).",
                )


def _weighted_difference(state: PlanningState, node: Node) -> Iterator[Remark]:
    """A warning for a sum such as `w[i, j] * (a[i, d] - b[j, d])` over `j`, which hides a product of `w` and `b`."""
    over = frozenset(bound_axes(node))
    for weight, difference in node.args[0].args, node.args[0].args[::-1]:
        moving = [part for part in difference.args if part.axes & over]
        if difference.op in ("add", "sub") and len(moving) == 1:
            rows, columns = weight.axes - moving[0].axes - over, moving[0].axes - weight.axes - over
            if min(state.points(rows), state.points(columns)) >= state.sizes.pair_reuse:
                yield Remark(
                    f"{subject_of(node)} is not tiled as a matrix product, since one factor is a sum or a difference",
                    node.at,
                    "If the two parts do not nearly cancel, multiply it out: sum(w * (a - b)) is "
                    "a * sum(w) - sum(w * b).",
                )


def _overlapping_additions(state: PlanningState, product: Node) -> Iterator[Remark]:
    """A warning for a product that is added into windows which overlap, as by `out[2 * i + u] += ...`."""
    for store in (node for node in state.body.nodes if node.op == "store" and product in surface([node])):
        if any(len(index.axes) > 1 for index in indices(store)) and not depends_on_data(indices(store)):
            yield Remark(
                f"{subject_of(product)} is added into windows that overlap, so most of the time goes to atomics",
                store.at,
                "Give the outputs axes of their own, and have each sum the inputs that fall on it.",
            )


def _direct_axes(node: Node) -> frozenset[Axis]:
    """The axes along which a load of data moves by a formula, and not by a loaded index."""
    if node.op != "load" or node.dtype.kind != "f":
        return frozenset()
    return all_axes(index for index in indices(node) if not depends_on_data([index]))

"""The rules of the tensor IR between planning passes, which add the ops and attributes in `planning/state.py`."""

from dataclasses import replace

from kgen.ir import tensor as ir
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import Function
from kgen.ir.types import boolean, i32, u32
from kgen.ir.verify.functions import FORMS, FunctionVerifier
from kgen.ir.verify.structure import ANY_NUMBER, Form

_PLANNED_FORMS = FORMS | {
    "repeat": Form(0, {"counter": str, "start": Expr, "stop": Expr, "step": int}, typed=False, block=True),
    "store": replace(FORMS["store"], attrs={**FORMS["store"].attrs, "mode": (*ir.STORE_MODES, "report")}),
    "sample": Form(ANY_NUMBER[1:], {"over": tuple}),
}


def verify_planned(function: Function) -> None:
    """Raises a CompileError at the first rule that a planning pass has broken."""
    _PlannedVerifier(function).check_body(function.body)


class _PlannedVerifier(FunctionVerifier):
    """Checks a function that may hold the planner's own ops and attributes."""

    def __init__(self, function: Function) -> None:
        super().__init__(function, _PLANNED_FORMS)

    def check(self, node: Node) -> None:
        super().check(node)
        if node.op not in ("span", "index", *ir.LOOPS):
            self._check_limited(node)

    def _check_axis(self, axis: Axis, opens: bool = False) -> None:
        """Allows an axis outside its `tiles` loop, which may have been flattened.

        `_check_limited` checks it instead.
        """
        super()._check_axis(axis, opens=True)

    def _check_axes(self, node: Node) -> None:
        """Allows a load or a sample to keep the axes that `simplify_indices` took out of its indices."""
        if node.op not in ("load", "sample") or not ir.axes_of(node) <= node.axes:
            super()._check_axes(node)

    def _check_limited(self, node: Node) -> None:
        """Checks that a node which runs along an axis with no extent has a span for it."""
        along = node.axes if node.op == "store" else ir.bound_axes(node)
        limited = {axis for span in ir.spans(node) for axis in span.attrs["over"]}
        for axis in along:
            self.require(axis.extent is not None or axis in limited, f"it runs along {axis} with no span")

    def _check_store(self, node: Node) -> None:
        if node.attrs["mode"] != "report":
            super()._check_store(node)
            return
        self.require_types(node.args[:2], [u32, boolean])
        self._check_effect(node, ir.spans(node))

    def _check_repeat(self, node: Node) -> None:
        self.require(all(outer.op == "repeat" for outer in self.around), "the host cannot loop inside a dispatch")
        self.require(not node.body.params and not node.body.results, "it carries values")
        self.require(node.attrs["step"] != 0, "its step is 0")
        self._check_expr(node.attrs["start"])
        self._check_expr(node.attrs["stop"])
        self._symbols.add(node.attrs["counter"])

    def _check_sample(self, node: Node) -> None:
        value, over = node.args[0], node.attrs["over"]
        fill = [value.type] if len(node.args) > len(over) + 1 else []
        self.require_types(node.args, [node.type, *[i32] * len(over), *fill])
        self.require(value.axes <= set(over), "its value has an axis that it gives no index for")

    def _check_span(self, node: Node) -> None:
        super()._check_span(node)
        if "length" in node.attrs:
            self.require(len(node.axes) == 1 and node.attrs["length"] > 0, "a window has a length and one axis")

    def _check_loop(self, node: Node) -> None:
        super()._check_loop(node)
        for position, home in node.attrs.get("homes", {}).items():
            param = ir.carried(node)[position]
            self.require(home in self._tensors, f"{home.name} is not one of the function's tensors")
            self.require(
                (home.dtype, len(home.shape)) == (param.type, len(param.axes)), "a home does not fit its value"
            )

"""The rules of the tensor IR."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping

from kgen.ir import tensor as ir
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.pointwise import POINTWISE, accepts
from kgen.ir.reports import MOST_WORDS, words_of
from kgen.ir.tensor import Function, Scalar, Tensor
from kgen.ir.types import DType, boolean, carrier, i32
from kgen.ir.verify.structure import ANY_NUMBER, Form, Verifier

FORMS = {op: Form(rule.arity) for op, rule in POINTWISE.items()} | {
    "const": Form(0, {"value": int | float}),
    "size": Form(0, {"expr": Expr}),
    "scalar": Form(0, {"name": str}),
    "index": Form(0, {"axis": Axis}),
    "load": Form(ANY_NUMBER, {"tensor": Tensor}),
    "store": Form(ANY_NUMBER[2:], {"tensor": Tensor, "mode": ir.STORE_MODES, "fetches": bool | None}, typed=False),
    "report": Form(
        ANY_NUMBER[1:], {"kind": ("bounds", "assert", "print"), "message": str, "remedy": str | None}, typed=False
    ),
    "reduce": Form(ANY_NUMBER[1:], {"kind": ir.REDUCTIONS, "over": tuple}),
    "scan": Form(ANY_NUMBER[1:], {"kind": ("sum", "prod", "max", None), "over": tuple}, typed=False, block=True),
    "span": Form(2, {"over": tuple}, typed=False),
    "range": Form(ANY_NUMBER[2:], {"step": int}, typed=False, block=True),
    "tiles": Form(ANY_NUMBER[1:], typed=False, block=True),
    "while": Form(ANY_NUMBER, typed=False, block=True),
    "result": Form(1, {"position": int}),
    "assert": Form(ANY_NUMBER[1:], {"error": ("shape", "bounds"), "message": str, "remedy": str | None}, typed=False),
}
_HOST_OPS = frozenset({"const", "size", "scalar", *POINTWISE})
_SCAN_OPS = {"sum": "add", "prod": "mul", "max": "maximum"}


def verify_function(function: Function) -> None:
    """Raises a CompileError at the first rule of the tensor IR that a function breaks."""
    FunctionVerifier(function).check_body(function.body)


class FunctionVerifier(Verifier):
    """Checks a function as the front end, or IR text, gives it.

    The rules of the op `x` are in the method `_check_x`.
    """

    def __init__(self, function: Function, forms: Mapping[str, Form] = FORMS) -> None:
        super().__init__(function.name, forms)
        arguments = [param for param in function.params if isinstance(param, Tensor)]
        self._tensors = {*arguments, *function.made}
        self._scalars = {param.name: param for param in function.params if isinstance(param, Scalar)}
        self._symbols = {name for name, scalar in self._scalars.items() if scalar.kind == "i"}
        self._symbols |= {ir.extent_symbol(t.name, n) for t in arguments for n in range(len(t.shape))}
        self._axes: dict[int, Axis] = {}
        self._on_host: set[Node] = set()
        names = [x.name for x in function.params] + [tensor.name for tensor in function.made]
        self.require(len(set(names)) == len(names), "the names of parameters and tensors must differ")
        self.require(self._tensors.issuperset(function.returns), "it returns a tensor that it does not have")
        for tensor in (*arguments, *function.made):
            for extent in tensor.shape:
                self._check_expr(extent)

    def check(self, node: Node) -> None:
        self.require(node.type is None or isinstance(node.type, DType), "values are scalars")
        if node.op in _HOST_OPS and self._on_host.issuperset(node.args):
            self._on_host.add(node)
        if self.around and self.around[-1].op == "scan":
            self.require(node.op in _HOST_OPS and not node.axes, "a scan's block is pointwise, and has no axes")
        if "over" in self.forms[node.op].attrs:
            self._check_over(node.attrs["over"])
        if node.op in POINTWISE:
            types = self._scalar_types(node.args)
            self.require(accepts(node.op, node.dtype, types), f"it cannot give {node.type} from {types}")
        else:
            getattr(self, f"_check_{'loop' if node.op in ir.LOOPS else node.op}")(node)
        self._check_axes(node)
        for axis in node.axes:
            self._check_axis(axis)

    def _check_axes(self, node: Node) -> None:
        if node.axes != ir.axes_of(node):
            raise self.error(f"its axes must be {in_order(ir.axes_of(node))}, not {in_order(node.axes)}")

    def _check_expr(self, expr: Expr) -> None:
        for atom in expr.variables():
            is_known = atom.text in self._symbols or atom.text.startswith("@")  # A symbol of a graph.
            self.require(is_known, f"{atom.text} is no extent of an argument, nor an integer scalar")

    def _check_axis(self, axis: Axis, opens: bool = False) -> None:
        """Checks an axis.

        One with no extent must be inside its `tiles` loop, unless this is the span that `opens` that.
        """
        if axis.number not in self._axes and axis.extent is not None:
            self._check_expr(axis.extent)
        self.require(self._axes.setdefault(axis.number, axis) is axis, f"two axes have the number {axis.number}")
        if axis.extent is None and not opens:
            self.require(any(axis in ir.bound_axes(loop) for loop in self.around), f"{axis} is outside its loop")

    def _check_over(self, over: tuple[Axis, ...]) -> None:
        assert self.node
        self.require(all(isinstance(axis, Axis) for axis in over), "`over` holds axes")
        self.require(len(set(over)) == len(over), "`over` names an axis twice")
        for axis in over:
            self._check_axis(axis, opens=self.node.op == "span")

    def _scalar_types(self, nodes: Iterable[Node]) -> list[DType]:
        self.require(all(isinstance(node.type, DType) for node in nodes), "it takes a statement as a value")
        return [node.dtype for node in nodes]

    def _wide_types(self, nodes: Iterable[Node]) -> list[DType]:
        types = self._scalar_types(nodes)
        self.require(all(t == carrier(t) for t in types), f"it cannot compute with narrow types: {types}")
        return types

    def _check_spans(self, node: Node, spans: tuple[Node, ...], along: Iterable[Axis]) -> None:
        along = set(along)
        self.require(spans == ir.spans(node) and all(s.op in ("span", "param") for s in spans), "it expects spans last")
        self.require(all(along.issuperset(s.attrs["over"]) for s in spans), "it does not run along its span")
        for loop in self.around:
            if loop.op == "tiles" and not along.isdisjoint(ir.bound_axes(loop)):
                self.require(loop.body.params[0] in spans, "it runs along the axis of a tiles loop without its chunk")

    def _check_const(self, node: Node) -> None:
        self.check_constant(node.attrs["value"], node.dtype)

    def _check_size(self, node: Node) -> None:
        self.require_type(i32)
        self._check_expr(node.attrs["expr"])

    def _check_scalar(self, node: Node) -> None:
        self.require(node.attrs["name"] in self._scalars, f"{node.attrs['name']} is no scalar argument")

    def _check_index(self, node: Node) -> None:
        self.require_type(i32)

    def _accessed(self, node: Node) -> tuple[DType, list[DType]]:
        """The type of the tensor's elements, and those of its indices."""
        tensor = node.attrs["tensor"]
        self.require(tensor in self._tensors, f"{tensor.name} is not one of the function's tensors")
        return tensor.dtype, [i32] * len(tensor.shape)

    def _check_load(self, node: Node) -> None:
        dtype, indices = self._accessed(node)
        self.require_type(dtype)
        extras = [boolean, dtype] if ir.checked_where(node) else [dtype] if ir.fill_of(node) else []
        self.require_types(node.args, indices + extras)

    def _check_store(self, node: Node) -> None:
        dtype, indices = self._accessed(node)
        mode, types = node.attrs["mode"], [*indices, dtype, boolean]
        if mode == "compare":
            types.append(dtype)
        self.require_types(node.args[: len(types)], types)
        self.require(mode not in ("and", "or", "xor") or dtype.kind != "f", f"there is no {mode} of floats")
        if mode in ("exchange", "compare") or node.attrs.get("fetches"):
            self.require(mode != "set" and dtype.itemsize == 4, "only atomics on 32 bits take turns")
        self._check_effect(node, node.args[len(types) :])

    def _check_report(self, node: Node) -> None:
        shown = ir.shown_values(node)
        self.require_types(node.args[:1], [boolean], "its condition")
        words = sum(map(words_of, self._wide_types(shown))) + len(node.axes)
        self.require(words <= MOST_WORDS, "it shows too much")
        self._check_message(node, len(shown))
        self._check_effect(node, node.args[1 + len(shown) :])

    def _check_effect(self, node: Node, spans: tuple[Node, ...]) -> None:
        self._check_spans(node, spans, node.axes)
        for loop in self.around:
            if loop.op in ("range", "while"):
                what = "the bounds of a range" if loop.op == "range" else "the condition of a while"
                self.require(_control_axes(loop) <= node.axes, f"it lacks an axis of {what} around it")

    def _check_reduce(self, node: Node) -> None:
        (dtype,), kind = self._wide_types(node.args[:1]), node.attrs["kind"]
        self.require_type(i32 if kind in ("argmax", "argmin") else dtype)
        kinds = {"any": "b", "all": "b", "sum": "fiu", "prod": "fiu"}.get(kind, "fiub")
        self.require(dtype.kind in kinds, f"there is no {kind} of {dtype}")
        self._check_spans(node, node.args[1:], node.attrs["over"])

    def _check_scan(self, node: Node) -> None:
        block, kind = node.body, node.attrs.get("kind")
        count = len(block.results)
        types = self._wide_types(node.args[:count])
        self.require(count and len(node.attrs["over"]) == 1, "it runs along one axis, and gives a value")
        self.require_types(block.params, types * 2, "its parameters")
        self.require_types(block.results, types, "its results")
        self.require(not any(x.axes for x in (*block.params, *block.results)), "a scan's block has no axes")
        self._check_spans(node, node.args[count:], node.attrs["over"])
        if kind:
            result = block.results[0]
            plain = count == 1 and result.op == _SCAN_OPS[kind] and set(result.args) == set(block.params)
            self.require(plain, f"its block is not a {kind}")

    def _check_span(self, node: Node) -> None:
        self.require_types(node.args, [i32, i32])
        self.require(node.attrs["over"] and node.axes.isdisjoint(node.attrs["over"]), "it limits axes not its own")

    def _check_loop(self, node: Node) -> None:
        block, types = node.body, self._wide_types(ir.initial_values(node))
        if node.op == "range":
            self.require_types(node.args[:2], [i32, i32], "its bounds")
            self.require(node.attrs["step"] != 0, "its step is 0")
        self.require(node.op != "tiles" or node.args[0].op == "span", "it runs over a span")
        leading: list[DType | None] = [] if node.op == "while" else [i32 if node.op == "range" else None]
        self.require_types(block.params, leading + list(types), "its parameters")
        self.require_types(block.results, [boolean, *types] if node.op == "while" else types, "its results")
        if leading:
            self.require(block.params[0].axes == _control_axes(node), "its first parameter has the axes of its bounds")
        if node.op == "tiles":
            self.require(block.params[0].attrs.get("over") == ir.bound_axes(node), "its chunk is not of its span")
        control = frozenset[Axis]().union(*map(_control_axes, (*self.around, node)))
        for param, first, later in zip(ir.carried(node), ir.initial_values(node), ir.next_values(node), strict=True):
            self.require(control <= param.axes, "a carried value lacks an axis of a loop's bounds or condition")
            self.require(first.axes | later.axes <= param.axes, "a carried value lacks an axis that it is given")
            self.require(param.axes.isdisjoint(ir.bound_axes(node)), "a carried value has the loop's own axis")

    def _check_result(self, node: Node) -> None:
        (source,), position = node.args, node.attrs["position"]
        if source.op == "store":
            self.require(source.attrs.get("fetches") and position == 0, "its store fetches nothing")
            self.require_type(source.attrs["tensor"].dtype)
            return
        self.require(source.op in (*ir.LOOPS, "scan"), "it takes a loop or a scan")
        values = source.body.results if source.op == "scan" else ir.carried(source)
        self.require(0 <= position < len(values), f"there is no value at position {position}")
        self.require_type(values[position].type)
        axes = source.axes if source.op == "scan" else values[position].axes
        self.require(node.axes == axes, f"its axes must be {in_order(axes)}, not {in_order(node.axes)}")

    def _check_assert(self, node: Node) -> None:
        self.require(not self.around, "it stands only at the top level")
        self.require(self._on_host.issuperset(node.args), "it may read only constants, extents and scalars")
        self.require_types(node.args[:1], [boolean], "its condition")
        self._check_message(node, len(node.args) - 1)

    def _check_message(self, node: Node, shown: int) -> None:
        try:
            fields = [name for _, name, _, _ in string.Formatter().parse(node.attrs["message"]) if name is not None]
        except ValueError:
            raise self.error("its message is no format") from None
        numbers = [str(n) for n in range(shown)]
        self.require(all((name or str(n)) in numbers for n, name in enumerate(fields)), "its message lacks a value")


def _control_axes(loop: Node) -> frozenset[Axis]:
    """The axes along which the rounds of a loop may differ."""
    if loop.op not in ir.LOOPS:
        return frozenset()
    if loop.op == "range":
        return loop.args[0].axes | loop.args[1].axes
    return loop.args[0].axes if loop.op == "tiles" else loop.body.results[0].axes

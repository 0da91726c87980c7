"""Makes the state that planning starts from: a copy of the function, with the facts about its arguments put in.

If the facts say that `x.shape0` is 1000, it becomes that number everywhere. If they say only that it is a multiple of
4, it becomes `x.shape0 // 4 * 4`, which is the same value in a form from which the index algebra can prove vectors
aligned.
"""

from collections.abc import Iterator

from kgen.compiler.planning.dataflow import fits_i32, host_value
from kgen.compiler.planning.state import Placement, PlanningState
from kgen.ir.index import Expr, variable
from kgen.ir.nodes import Axis, Block, Node, remove_dead, walk
from kgen.ir.plan import Fact, Facts
from kgen.ir.target import Target
from kgen.ir.tensor import Function, Scalar, Tensor, dense_strides, offset_symbol, stride_symbol


def specialize(function: Function, facts: Facts, target: Target) -> PlanningState:
    """Gives the state that planning starts from. `function` itself is not changed.

    The copy has no asserts, since the host checks those. Symbols that the asserts make equal have become one symbol.
    """
    state = PlanningState(
        function.name, target, function.fast_math, {name: fact.typical for name, fact in facts.items()}
    )
    state.hints = function.hints
    state.scalars = tuple(param for param in function.params if isinstance(param, Scalar))
    scalars = {scalar.name for scalar in state.scalars}
    values = _symbol_values(function, {name: fact for name, fact in facts.items() if name not in scalars})
    tensors: dict[Tensor, Tensor] = {}
    for old in [p for p in function.params if isinstance(p, Tensor)] + function.made:
        tensors[old] = new = Tensor(old.name, old.dtype, tuple(e.substitute(values) for e in old.shape))
        if old in function.made:
            state.adopt(new)
        else:
            state.placement[new] = _argument_placement(state, new, values, facts)
    state.returned = {tensors[t] for t in function.returns}
    state.body = _Copier(state, values, tensors).block(function.body)
    remove_dead(state.body, lambda node: node.op in ("store", "report"))
    for node in walk(state.body):
        if node.op == "size":
            state.ranges += _overflow_risks(node.attrs["expr"])
    return state


def _symbol_values(function: Function, facts: Facts) -> dict[str, Expr]:
    """The expression to put in for each symbol.

    Symbols that asserts make equal all take the one with the tightest fact.
    """
    groups = {name: [name] for name in facts}
    for node in function.body.nodes:
        if node.op == "assert" and node.args[0].op == "eq":
            atoms = [(value := host_value(arg)) and value.atom for arg in node.args[0].args]
            a, b = (groups.get(atom.text) if atom else None for atom in atoms)
            if a and b and a is not b:
                a += b
                groups.update(dict.fromkeys(b, a))
    values = {}
    for name, group in groups.items():
        surest = min(group, key=lambda other: (facts[other].high - facts[other].low, -facts[other].multiple))
        values[name] = _value_of(surest, facts[surest])
    return values


def _value_of(name: str, fact: Fact) -> Expr:
    """A symbol as an expression that shows its range and its divisor."""
    return variable(name, fact.low, fact.high) // fact.multiple * fact.multiple


def _argument_placement(state: PlanningState, tensor: Tensor, values: dict[str, Expr], facts: Facts) -> Placement:
    """Where an argument's elements lie. It is dense unless the facts have its strides."""
    dense = dense_strides(tensor.shape)
    strides = tuple(values.get(stride_symbol(tensor.name, d), stride) for d, stride in enumerate(dense))
    span = facts.get(f"{tensor.name}.span")
    elements = span.typical if span else state.typical(tensor.size)
    offset = values.get(offset_symbol(tensor.name), Expr(0))
    return Placement(tensor.name, strides, offset, elements * tensor.dtype.itemsize, made=False)


def _overflow_risks(value: Expr) -> Iterator[Expr]:
    """The operands in an expression that the host must check to fit an i32.

    Sums and products wrap alike on the host and the device. A quotient or an extreme of a wrapped operand would differ.
    """
    for monomial, _ in value.terms:
        for operand in (e for atom in monomial for e in atom.operands):
            if not fits_i32(operand):
                yield from (operand, -operand)
            yield from _overflow_risks(operand)


class _Copier:
    """Copies nodes and axes, with `values` in place of symbols."""

    def __init__(self, state: PlanningState, values: dict[str, Expr], tensors: dict[Tensor, Tensor]) -> None:
        self.state, self.values, self.tensors = state, values, tensors
        self.axes: dict[Axis, Axis] = {}
        self.nodes: dict[Node, Node] = {}

    def block(self, block: Block) -> Block:
        params = tuple(map(self.node, block.params))
        nodes = [self.node(node) for node in block.nodes if node.op != "assert"]
        return Block(nodes, params, tuple(self.nodes[n] for n in block.results))

    def node(self, old: Node) -> Node:
        attrs = {key: self.attribute(value) for key, value in old.attrs.items()}
        args, axes = tuple(self.nodes[a] for a in old.args), frozenset(map(self.axis, old.axes))
        self.nodes[old] = Node(
            old.op, old.type, args, attrs, axes, old.block and self.block(old.block), old.at, old.name
        )
        return self.nodes[old]

    def attribute(self, value: object) -> object:
        match value:
            case Expr():
                return value.substitute(self.values)
            case Axis():
                return self.axis(value)
            case Tensor():
                return self.tensors[value]
            case tuple():
                return tuple(map(self.attribute, value))
        return value

    def axis(self, old: Axis) -> Axis:
        if old not in self.axes:
            self.axes[old] = Axis(old.number, old.name, old.extent and old.extent.substitute(self.values))
            self.state.last_axis = max(self.state.last_axis, old.number)
        return self.axes[old]

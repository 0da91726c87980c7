"""Compiles a graph to the fields of one plan in a manifest."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from kgen.codegen.manifest import Json, constant, describe_plan, expression
from kgen.compiler.graph import optimise
from kgen.compiler.graph.facts import fingerprint, placement, scalars, wide_fact
from kgen.errors import Error
from kgen.export.entry_points import plan_for
from kgen.export.joining import CallPlan, Joiner
from kgen.export.signatures import Signature
from kgen.interrupts import ignoring_float_errors
from kgen.ir.graph import Buffer, Call, Graph, Operand, RunTimeScalar, View
from kgen.ir.index import INT_MAX, INT_MIN, Expr, maximum, minimum, total, variable
from kgen.ir.nodes import Block
from kgen.ir.plan import MAX_ELEMENTS, Fact, Plan
from kgen.ir.target import Target
from kgen.ir.tensor import Function
from kgen.ir.types import f32
from kgen.runtime.launch.steering import warn_of
from kgen.tracing.assumptions import Assumptions, Condition

_MOST_GROWTH_BITS = 24
"""How many times the named extents are doubled, in search of a call whose scratch a plan cannot bind."""


class GraphCompiler:
    """Compiles the calls of a graph for one target. Equal calls share a plan."""

    def __init__(self, name: str, signature: Signature, known: Assumptions, target: Target, multiple: int) -> None:
        """Named extents that end a tensor are taken to be multiples of `multiple`."""
        self._name, self._signature, self._known, self._target = name, signature, known, target
        facts = signature.facts(multiple)
        self._facts = {f"@{dim}": facts[symbol] for dim, symbol in signature.symbols.items()}
        self._definitions: dict[str, Json] = {f"@{dim}": symbol for dim, symbol in signature.symbols.items()}
        for symbol, value in known.values.items():
            if symbol not in self._facts:
                name = symbol.removeprefix("@").removesuffix("'")
                is_float = signature.parameters[name].dtype.kind == "f"
                self._definitions[symbol] = {"op": "scalar", "type": "f32", "name": name} if is_float else name
                self._facts[symbol] = Fact(int(value), INT_MIN, INT_MAX)
        self._typical = {symbol: fact.typical for symbol, fact in self._facts.items()}
        self._warned: set[object] = set()
        self._plans: dict[Hashable, tuple[Plan, dict[str, Json]]] = {}

    def describe(
        self, recorded: Graph, names: Mapping[Buffer, str], results: Sequence[View]
    ) -> tuple[list[Plan], dict[str, Json]]:
        """Gives the plans in order, the setup's first, and the manifest's fields.

        `names` has the names of the arguments and the weights.
        """
        recorded = Graph(recorded.calls, self._typical)
        try:
            # Only a host that keeps weights runs a setup.
            has_weights = any(buffer.role in ("weight", "state") for buffer in names)
            return self._describe(optimise(recorded, self._target, self._estimate, has_weights), names, results)
        except Error:
            # Either the calls compile one by one, or this names the one that does not.
            return self._describe(recorded, names, results)

    def _describe(
        self, graph: Graph, names: Mapping[Buffer, str], results: Sequence[View]
    ) -> tuple[list[Plan], dict[str, Json]]:
        """Describes a graph as one plan, with a second for its setup if it has constants."""
        outline = self._signature.asserted_in(Function(self._name, (), [], Block([]), ()))
        start = describe_plan(Plan(outline, [], []), self._target)
        start["values"] = [{"name": name, "value": value} for name, value in self._definitions.items()]
        start["checks"] += map(self._assumed, self._known.conditions)
        plans: list[Plan] = []
        constants = [buffer for call in graph.setup for buffer in call.results if buffer.role == "constant"]
        if not constants:
            return plans, self._joined(graph.calls, Joiner(start, names, results, graph.typical), plans)
        blank = describe_plan(Plan(Function(self._name, (), [], Block([]), ()), [], []), self._target)
        joiner = Joiner(blank, names, [buffer.whole for buffer in constants], graph.typical)
        setup = self._joined(graph.setup, joiner, plans)
        joiner = Joiner(start, {**names, **dict(zip(constants, setup["results"], strict=True))}, results, graph.typical)
        return plans, self._joined(graph.calls, joiner, plans) | {"setup": setup}

    def _joined(self, calls: list[Call], joiner: Joiner, plans: list[Plan]) -> dict[str, Json]:
        """Describes the calls as one plan, and adds their own to `plans`."""
        for call in calls:
            values = {name: _operand(value) for name, value in (placement(call) | scalars(call)).items()}
            for plan, described, gate in self._alternatives(call):
                joiner.add(CallPlan(call, plan, described, values, gate))
                plans.append(plan)
                warn_of(plan, self._warned)
        return joiner.finish()

    def _estimate(self, call: Call) -> float:
        try:
            return self._plan(call, self._typical)[0].seconds
        except Error:
            return math.inf

    def _plan(self, call: Call, typical: Mapping[str, int]) -> tuple[Plan, dict[str, Json]]:
        """Gives a call's plan for these typical values, and its description. Equal calls share both."""
        facts = {symbol: self._fact(symbol, typical) for symbol in call.symbols}
        coarse = {name: variable(name, f.low, f.high) * f.multiple for name, f in facts.items() if f.multiple > 1}
        for name, value in placement(call).items():
            fact = wide_fact(value.substitute(coarse), typical)
            facts[name] = Fact(value.evaluate(typical), fact.low, fact.high, fact.multiple)
        for tensor, view in call.views.items():
            facts[f"{tensor.name}.span"] = Fact(_reach(view, typical), 0, MAX_ELEMENTS)
        key = fingerprint(call), tuple(facts.items())
        if key not in self._plans:
            for name, scalar in scalars(call).items():
                if isinstance(scalar, Expr) and INT_MIN <= (number := scalar.evaluate(typical)) <= INT_MAX:
                    facts[name] = Fact(number, INT_MIN, INT_MAX)
            plan = plan_for(call.function, facts, self._target)
            self._plans[key] = plan, describe_plan(plan, self._target)
        return self._plans[key]

    def _fact(self, symbol: str, typical: Mapping[str, int]) -> Fact:
        fact = self._facts[symbol]
        return Fact(typical[symbol], fact.low, fact.high, fact.multiple)

    def _alternatives(self, call: Call) -> list[tuple[Plan, dict[str, Json], Expr]]:
        """Gives the plans of a call, each with its gate: an expression that is 1 where it runs and 0 elsewhere.

        A plan for a small call may split a sum, through scratch that is many times the size of the result. A large
        call could not bind that scratch, so it gets a second plan.
        """
        plan, described = self._plan(call, self._typical)
        page = described["limits"]["max_binding_bytes"]
        scratch = [
            t.size * t.dtype.itemsize for t in plan.tensors if t.size.terms and t.name not in described["results"]
        ]
        own = [buffer.bytes for buffer in (*call.reads, *call.results)]
        excess = Expr(0)  # By how many bytes its largest scratch is longer than a binding.
        for size in scratch:
            if all(atom.text in call.symbols for atom in size.variables()):
                excess = maximum(excess, size - page)
        if excess.evaluate(self._typical) > 0 or "addresses" in self._target.features:
            return [(plan, described, Expr(1))]
        large, named = dict(self._typical), [symbol for symbol in call.symbols if self._facts[symbol].low == 0]
        # Double the named extents in turn. Only if the scratch outgrows a binding first can another plan help.
        for step in range(_MOST_GROWTH_BITS * len(named)):
            large[named[step % len(named)]] *= 2
            if any(size.terms and size.evaluate(large) > page for size in own):
                break
            if excess.evaluate(large) > 0:
                other, second = self._plan(call, large)
                if len(other.tensors) < len(plan.tensors) or _scratch_bytes(other, large) < _scratch_bytes(plan, large):
                    is_large = minimum(excess, 1)
                    return [(plan, described, 1 - is_large), (other, second, is_large)]
                break
        return [(plan, described, Expr(1))]

    def _assumed(self, condition: Condition) -> Json:
        """Describes the check of a condition that the recording took for granted."""
        relation, *sides = condition
        text = self._known.describe(condition).replace("{", "{{").replace("}", "}}")
        return {
            "condition": {"op": relation, "type": "bool", "args": [expression(side) for side in sides]},
            "error": "shape",
            "message": f"this bundle was compiled for {text}, but the two are {{0}} and {{1}}",
            "shown": [expression(side) for side in sides],
            "remedy": "Compile it for such a call too, with numbers in the signature or typical extents.",
            "source": None,
        }


def _scratch_bytes(plan: Plan, values: Mapping[str, int]) -> int:
    """Gives the bytes of those of a plan's tensors whose sizes `values` decide."""
    known = (t for t in plan.tensors if all(atom.text in values for atom in t.size.variables()))
    return sum(tensor.size.evaluate(values) * tensor.dtype.itemsize for tensor in known)


def _reach(view: View, typical: Mapping[str, int]) -> int:
    """Gives how many elements of its buffer a view may reach, at the typical extents."""
    pairs = zip(view.shape, view.strides, strict=True)
    last = view.offset + total((extent - 1) * stride for extent, stride in pairs if stride.evaluate(typical) > 0)
    whole = view.buffer.bytes.evaluate(typical) // view.dtype.itemsize if last.terms else 0
    return max(last.evaluate(typical) + 1, whole)


def _operand(value: Operand) -> Json:
    """Gives a scalar, a stride or an offset as a value of the manifest."""
    if isinstance(value, RunTimeScalar):
        return value.name
    if isinstance(value, Expr | bool):
        return expression(value if isinstance(value, Expr) else Expr(int(value)))
    assert isinstance(value, float)
    return constant(_rounded(value), f32)


@ignoring_float_errors
def _rounded(value: float) -> float:
    return float(np.float32(value))

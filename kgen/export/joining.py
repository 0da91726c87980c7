"""Joins the described plans of a graph's calls into one. The names of part `n` get the prefix `n:`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kgen.codegen.manifest import Json, expression
from kgen.compiler.graph.assign_buffers import DispatchUse
from kgen.compiler.graph.facts import placement, scalars
from kgen.export.scratch import ScratchLayout
from kgen.ir.graph import Buffer, Call, View
from kgen.ir.index import Expr, maximum
from kgen.ir.plan import FAULT_BASE, FLAG, Plan
from kgen.ir.types import u8


class CallPlan(NamedTuple):
    """The plan of one call. It runs where `gate` is 1, and is skipped where that is 0."""

    call: Call
    plan: Plan
    described: dict[str, Json]
    values: Mapping[str, Json]
    """The plan's scalars, strides and offsets, in terms of the graph's symbols."""
    gate: Expr


class Joiner:
    """Builds one plan of a manifest. `start` has the values and checks that come first."""

    def __init__(
        self, start: dict[str, Json], names: Mapping[Buffer, str], results: Sequence[View], typical: Mapping[str, int]
    ) -> None:
        self._whole, self._names, self._results, self._typical = start, dict(names), results, typical
        self._floats = {entry["name"] for entry in start["values"] if isinstance(entry["value"], dict)}
        self._faults: dict[str, int] = {}
        self._parts = 0
        self._bindings: list[tuple[Json, Buffer]] = []
        """Each binding with its buffer. Until `finish`, it names a tensor of its own part."""
        self._uses: list[DispatchUse[Buffer]] = []

    def add(self, part: CallPlan) -> None:
        """Appends the checks, dispatches and steps of one call."""
        whole, plan = self._whole, part.described
        rename = _Renamer(f"{self._parts}:", len(whole["dispatches"]), part.gate)
        self._parts += 1
        whole["features"] = sorted({*whole["features"], *plan["features"]})
        for limit, need in plan["limits"].items():
            whole["limits"][limit] = need if whole["limits"][limit] is None else max(whole["limits"][limit], need or 0)
        values = {name: self._typed(value) for name, value in part.values.items()}
        if plan["flag"]:
            values[FAULT_BASE] = ["+", FAULT_BASE, self._first_fault(plan["flag"])]
        whole["checks"] += map(rename.check, plan["checks"])
        whole["ranges"] += map(rename.gated, plan["ranges"])
        dispatches = [rename.dispatch(dispatch) for dispatch in plan["dispatches"]]
        self._note_bindings(part, dispatches)
        whole["dispatches"] += dispatches
        whole["steps"] += map(rename.step, plan["steps"])
        derived = [{"name": rename.name(v["name"]), "value": rename.value(v["value"])} for v in plan["values"]]
        whole["values"] += ({"name": rename.prefix + n, "value": v} for n, v in values.items() if n in rename.used)
        whole["values"] += derived

    def _typed(self, value: Json) -> Json:
        """Marks a name that stands for a float, which a host would otherwise take for an integer."""
        is_float = isinstance(value, str) and value in self._floats
        return {"op": "scalar", "type": "f32", "name": value} if is_float else value

    def _first_fault(self, flag: Json) -> int:
        """Gives the place at which a plan's faults start in the joined list. Equal plans share theirs."""
        key = json.dumps(flag["faults"])
        if key not in self._faults:
            faults = self._whole["flag"]["faults"] if self._whole["flag"] else []
            self._faults[key], self._whole["flag"] = len(faults), flag | {"faults": faults + flag["faults"]}
        return self._faults[key]

    def _note_bindings(self, part: CallPlan, dispatches: list[Json]) -> None:
        """Finds the buffer behind each binding of a part. The plan's own tensors become scratch buffers."""
        call = part.call
        buffers = {tensor.name: view.buffer for tensor, view in call.views.items()}
        buffers.update(zip((tensor.name for tensor in call.function.returns), call.results, strict=True))
        known = {name: value for name, value in (placement(call) | scalars(call)).items() if isinstance(value, Expr)}
        for tensor in part.plan.tensors:
            shape = tuple(maximum(extent.substitute(known), 0) for extent in tensor.shape)
            buffers.setdefault(tensor.name, Buffer(tensor.dtype, (*shape, part.gate)))
        uses = []
        for dispatch in dispatches:
            own = [
                (binding, buffers[binding["tensor"]]) for binding in dispatch["bindings"] if binding["tensor"] != FLAG
            ]
            self._bindings += own
            uses.append(
                DispatchUse([buffer for _, buffer in own], [b for binding, b in own if binding["access"] != "read"])
            )
        if any("steps" in step for step in part.described["steps"]):
            # The dispatches of a repeat run again, so all that they bind is live until the last.
            uses += uses
        self._uses += uses

    def finish(self) -> dict[str, Json]:
        """Names the results, places the scratch, and gives the joined plan."""
        whole, names = self._whole, self._names
        for view in self._results:
            if view.buffer not in names:
                names[view.buffer] = f"<{view.buffer.role} {len(whole['tensors'])}>"
                whole["tensors"].append(_tensor(names[view.buffer], view.dtype.name, view.shape))
        whole["results"] = [names[view.buffer] for view in self._results]
        scratch = self._place_scratch()
        for binding, buffer in self._bindings:
            binding["tensor"] = names[buffer]
            binding["first_byte"] += scratch.first_bytes.get(buffer, 0)
            if buffer in scratch.offsets:
                binding["offset"] = expression(scratch.offsets[buffer])
        for key in "checks", "ranges":
            whole[key] = list({json.dumps(entry): entry for entry in whole[key]}.values())
        return whole

    def _place_scratch(self) -> ScratchLayout:
        """Adds the tensors that hold the scratch buffers, and names each buffer after its tensor."""
        whole = self._whole
        buffers = list(dict.fromkeys(b for use in self._uses for b in use.bound if b not in self._names))
        # A host checks a tensor's size against its last binding, so a buffer that takes several must be alone.
        paged = {buffer for binding, buffer in self._bindings if binding["first_byte"]}
        paged.update(b for b in buffers if b.bytes.evaluate(self._typical) > whole["limits"]["max_binding_bytes"])
        scratch = ScratchLayout(self._uses, buffers, paged, self._typical)
        self._names.update(scratch.tensors)
        whole["values"] += ({"name": name, "value": expression(value)} for value, name in scratch.values.items())
        whole["tensors"] += (_tensor(name, u8.name, [size]) for name, size in scratch.sizes.items())
        return scratch


def _tensor(name: str, dtype: str, shape: Sequence[Expr]) -> Json:
    return {"name": name, "dtype": dtype, "shape": [expression(extent) for extent in shape]}


class _Renamer:
    """Gives the names of one part their prefix. The graph's symbols start with `@`, and stay as they are."""

    def __init__(self, prefix: str, first_dispatch: int, gate: Expr) -> None:
        self.prefix, self._first, self._gate = prefix, first_dispatch, gate
        self.used: set[str] = set()

    def name(self, name: str) -> str:
        self.used.add(name)
        return name if name.startswith("@") else self.prefix + name

    def value(self, value: Json) -> Json:
        match value:
            case str():
                return self.name(value)
            case [operator, *operands]:
                return [operator, *map(self.value, operands)]
            case {"name": name}:
                return value | {"name": self.name(name)}
            case {"args": args}:
                return value | {"args": [*map(self.value, args)]}
        return value

    def gated(self, value: Json) -> Json:
        """Renames an expression, and makes it 0 where the part is skipped."""
        return self.value(value) if self._gate == 1 else ["*", expression(self._gate), self.value(value)]

    def check(self, check: Json) -> Json:
        return check | {"condition": self.value(check["condition"]), "shown": [*map(self.value, check["shown"])]}

    def dispatch(self, dispatch: Json) -> Json:
        uniforms = dispatch["uniforms"]
        return dispatch | {
            "bindings": [dict(binding) for binding in dispatch["bindings"]],
            "uniforms": uniforms and uniforms | {"fields": [*map(self.value, uniforms["fields"])]},
            "grid": [*map(self.gated, dispatch["grid"])],
        }

    def step(self, step: Json) -> Json:
        if "dispatch" in step:
            return {"dispatch": self._first + step["dispatch"]}
        renamed = {key: self.value(step[key]) for key in ("counter", "start", "stop")}
        return step | renamed | {"steps": [*map(self.step, step["steps"])]}

"""Joins the described plans of several kernel calls into one. The names of call `n` get the prefix `n:`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.codegen.manifest import Json
from kgen.ir.plan import FAULT_BASE, FLAG


@dataclass(frozen=True, slots=True)
class Part:
    plan: dict[str, Json]
    values: Mapping[str, Json]
    """The kernel's symbols and scalars, in terms of the whole."""
    tensors: Mapping[str, str]
    """For each of its tensor arguments, the tensor of the whole."""


def join(start: Mapping[str, Json], parts: Sequence[Part]) -> dict[str, Json]:
    """`start` has the checks that come first, and the results."""
    whole, faults = copy.deepcopy(dict(start)), list[Json]()
    for number, part in enumerate(parts):
        plan, rename = part.plan, _Renamer(f"{number}:", part, len(whole["dispatches"]))
        whole["features"] = sorted({*whole["features"], *plan["features"]})
        for limit, need in plan["limits"].items():
            whole["limits"][limit] = need if whole["limits"][limit] is None else max(whole["limits"][limit], need or 0)
        values = dict(part.values)
        if plan["flag"]:
            values[FAULT_BASE] = ["+", FAULT_BASE, len(faults)]
            faults += plan["flag"]["faults"]
            whole["flag"] = plan["flag"] | {"faults": faults}
        whole["checks"] += (
            check | {"condition": rename.value(check["condition"]), "shown": [*map(rename.value, check["shown"])]}
            for check in plan["checks"]
        )
        whole["ranges"] += map(rename.value, plan["ranges"])
        whole["tensors"] += (
            tensor | {"name": rename.tensor(tensor["name"]), "shape": [*map(rename.value, tensor["shape"])]}
            for tensor in plan["tensors"]
        )
        whole["dispatches"] += map(rename.dispatch, plan["dispatches"])
        whole["steps"] += map(rename.step, plan["steps"])
        whole["values"] += ({"name": rename.prefix + n, "value": v} for n, v in values.items() if n in rename.used)
    return whole


class _Renamer:
    def __init__(self, prefix: str, part: Part, first_dispatch: int) -> None:
        self.prefix, self._tensors, self._first = prefix, {**part.tensors, FLAG: FLAG}, first_dispatch
        self.used: set[str] = set()

    def name(self, name: str) -> str:
        self.used.add(name)
        return self.prefix + name

    def tensor(self, name: str) -> str:
        return self._tensors.get(name, self.prefix + name)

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

    def dispatch(self, dispatch: Json) -> Json:
        uniforms = dispatch["uniforms"]
        return dispatch | {
            "bindings": [binding | {"tensor": self.tensor(binding["tensor"])} for binding in dispatch["bindings"]],
            "uniforms": uniforms and uniforms | {"fields": [*map(self.value, uniforms["fields"])]},
            "grid": [*map(self.value, dispatch["grid"])],
        }

    def step(self, step: Json) -> Json:
        if "dispatch" in step:
            return {"dispatch": self._first + step["dispatch"]}
        renamed = {key: self.value(step[key]) for key in ("counter", "start", "stop")}
        return step | renamed | {"steps": [*map(self.step, step["steps"])]}

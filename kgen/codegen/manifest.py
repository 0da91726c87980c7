"""Describes a plan as JSON, with all that a host in another language needs to launch it. See docs/manifest.md."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kgen.compiler.faults import reporting_faults
from kgen.errors import CompileError, Source
from kgen.ir.index import Atom, Expr
from kgen.ir.nodes import Node, walk
from kgen.ir.plan import FAULT_BASE, FLAG, MAX_ELEMENTS, Dispatch, Fault, Plan, Repeat
from kgen.ir.signature import Parameter
from kgen.ir.target import BINDING_ALIGNMENT, Target
from kgen.ir.tensor import extent_symbol
from kgen.ir.thread import Shader, parameter_layout
from kgen.ir.types import DType, Fragment, bf16, f16, i64, integer_range, round_up
from kgen.ir.uniformity import needed_shared_bytes

FORMAT, VERSION = "kgen-plan", 1
WEIGHTS_VERSION = 2
"""The version of a manifest that has weights or a setup, which a host for version 1 would get wrong."""
OFFSETS_VERSION = 3
"""The version of a manifest in which a binding has an `offset`, which an older host would ignore."""

HOST_OPS = frozenset({
    "add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "abs", "minimum", "maximum", "lt", "le", "eq", "ne",
    "and", "or", "xor", "not", "shl", "shr", "where", "floor", "ceil", "sqrt", "isnan", "isinf", "isfinite", "cast",
})  # fmt: skip
"""The pointwise ops that a host must know. Each is one line in any language."""

_UNIFORM_ALIGNMENT = 16
"""The size of a uniform buffer is a multiple of this many bytes."""
_LINE_WIDTH = 100

Json = Any


@reporting_faults
def describe_plan(plan: Plan, target: Target) -> dict[str, Json]:
    """The fields that a manifest and each of its variants have. The dispatches do not name their files yet."""
    function, dispatches = plan.function, list(plan.dispatches())
    shaders = [dispatch.shader for dispatch in dispatches]
    features = sorted(set[str]().union(*map(_features, shaders)))
    has_flag = any(binding.tensor == FLAG for dispatch in dispatches for binding in dispatch.bindings)
    faults = [_fault(fault) for fault in plan.faults]
    return {
        "machine": target.machine.name,
        "features": features,
        "limits": {
            "threads": max((shader.threads for shader in shaders), default=0),
            "shared_bytes": max(map(needed_shared_bytes, shaders), default=0),
            "bindings": max((len(shader.buffers) for shader in shaders), default=0),
            "subgroup_width": target.limits.subgroup_width if "subgroups" in features else None,
            "max_groups": target.limits.max_groups,
            "max_binding_bytes": target.limits.max_binding_bytes // BINDING_ALIGNMENT * BINDING_ALIGNMENT,
            "max_elements": MAX_ELEMENTS,
        },
        "values": [{"name": n, "value": expression(value)} for d in dispatches for n, value in d.values.items()],
        "checks": [_check(node) for node in function.body.nodes if node.op == "assert"],
        "ranges": [expression(size) for size in plan.ranges],
        "tensors": [
            {"name": t.name, "dtype": t.dtype.name, "shape": [expression(e) for e in t.shape]} for t in plan.tensors
        ],
        "results": [tensor.name for tensor in function.returns],
        "flag": {"tensor": FLAG, "base": FAULT_BASE, "faults": faults} if has_flag else None,
        "dispatches": [_dispatch(dispatch) for dispatch in dispatches],
        "steps": _steps(plan.steps, {dispatch: number for number, dispatch in enumerate(dispatches)}),
    }


def expression(value: Expr) -> Json:
    """An index expression as JSON: a number, a name, or a list of an operator and its operands."""
    terms = []
    for monomial, coefficient in value.terms:
        factors = [_atom(atom) for atom in monomial]
        terms.append(_apply("*", factors if coefficient == 1 else [coefficient, *factors]))
    if value.constant or not terms:
        terms.append(value.constant)
    return _apply("+", terms)


def _atom(atom: Atom) -> Json:
    return [atom.operator, *map(expression, atom.operands)] if atom.operator else atom.text


def _apply(operator: str, operands: list[Json]) -> Json:
    """A sum or a product, or the operand itself if there is only one."""
    return operands[0] if len(operands) == 1 else [operator, *operands]


def constant(value: float, dtype: DType) -> Json:
    """A typed constant as JSON, which has no numbers for infinity and NaN, so those are strings."""
    return {"op": "const", "type": dtype.name, "value": value if math.isfinite(value) else repr(value)}


def _value(node: Node, at: Source | None) -> Json:
    """A value that the host computes, as a tree of ops. What no host can compute is refused at `at`."""
    if node.op == "size":
        return expression(node.attrs["expr"])
    is_unknown_op = bool(node.args) and node.op not in HOST_OPS
    if is_unknown_op or node.dtype in (f16, bf16, i64):
        what = node.op if is_unknown_op else node.dtype.name
        remedy = "Assert with arithmetic and comparisons on 32-bit numbers, or check this in the caller."
        raise CompileError(f"an exported assert cannot use {what}, since the host evaluates it", at, remedy)
    if node.op == "const":
        return constant(node.attrs["value"], node.dtype)
    fields: dict[str, Json] = {"op": node.op, "type": node.dtype.name}
    if node.op == "scalar":
        return fields | {"name": node.attrs["name"]}
    return fields | {"args": [_value(arg, at) for arg in node.args]}


def _check(node: Node) -> Json:
    """An assert, as an entry of `checks`."""
    return {
        "condition": _value(node.args[0], node.at),
        "error": node.attrs["error"],
        "message": node.attrs["message"],
        "shown": [_value(arg, node.at) for arg in node.args[1:]],
        "remedy": node.attrs.get("remedy"),
        "source": _source(node.at),
    }


def _fault(fault: Fault) -> Json:
    """What one value of the error flag means, as an entry of `flag.faults`."""
    entry: Json = {"error": "bounds" if fault.bounds else "device", "message": fault.message}
    if report := fault.report:
        record = {"template": report.template, "types": [dtype.name for dtype in report.types], "axes": [*report.axes]}
        entry |= {"error": report.kind, "record": record}
    return entry | {"remedy": fault.remedy, "source": _source(fault.at)}


def _source(at: Source | None) -> str | None:
    """A source position as FILE:LINE. It has no directory, so that the output is the same wherever the file lies."""
    return f"{os.path.basename(at.file)}:{at.line}" if at else None


def describe_argument(name: str, parameter: Parameter, written: bool, uses: Iterable[DType]) -> Json:
    """An entry of `arguments`. `uses` are the types that an integer scalar travels as, all of which it must fit."""
    if parameter.dims is None:
        fields = {"name": name, "kind": "scalar", "dtype": parameter.dtype.name}
        if parameter.dtype.kind not in "iu":
            return fields
        lows, highs = zip(*(integer_range(t) for t in (parameter.dtype, *uses) if t.kind in "iu"), strict=True)
        return fields | {"range": [max(lows), min(highs)]}
    return {
        "name": name,
        "kind": "tensor",
        "dtype": parameter.dtype.name,
        "shape": list(parameter.dims),
        "symbols": [extent_symbol(name, d) for d in range(len(parameter.dims))],
        "written": written,
    }


def _features(shader: Shader) -> set[str]:
    """The optional features of a device that a shader uses."""
    found = {"addresses"} if shader.addressed else set()
    for node in walk(shader.body):
        if node.op == "shuffle" or (node.op == "builtin" and node.attrs["name"] in ("lane", "subgroup_width")):
            found.add("subgroups")
        if node.op == "pack_half":
            found.add("half_rounding")
        if node.type == i64:
            found.add("i64")
        if isinstance(node.type, Fragment):
            found.add("cooperative_matrix")
    return found


def _dispatch(dispatch: Dispatch) -> Json:
    """An entry of `dispatches`, less its file and entry point."""
    shader = dispatch.shader
    offsets, size = parameter_layout(shader)
    fields = [
        {"name": u.name, "type": u.dtype.name, "offset": n} for u, n in zip(shader.uniforms, offsets, strict=True)
    ]
    uniforms = {"binding": len(shader.buffers), "size": round_up(size, _UNIFORM_ALIGNMENT), "fields": fields}
    return {
        "threads": shader.threads,
        "shared_bytes": needed_shared_bytes(shader),
        "subgroup_width": shader.subgroup_width,
        "bindings": [
            {
                "binding": number,
                "tensor": binding.tensor,
                "first_byte": binding.first_byte,
                "access": "read" if buffer.access == "read" else "read_write",
            }
            for number, (binding, buffer) in enumerate(zip(dispatch.bindings, shader.buffers, strict=True))
        ],
        "uniforms": uniforms if fields else None,
        "grid": [expression(extent) for extent in dispatch.grid],
        "schedule": dispatch.schedule,
        # Two digits are all that an estimate is good for, and they are the same on every platform.
        "estimate": {"seconds": float(f"{dispatch.estimate.seconds:.2g}"), "groups": dispatch.estimate.groups},
    }


def _steps(steps: Sequence[Dispatch | Repeat], numbers: Mapping[Dispatch, int]) -> Json:
    """The order in which dispatches run, each given by its number."""
    described: list[Json] = []
    for step in steps:
        if isinstance(step, Repeat):
            bounds = {"start": expression(step.start), "stop": expression(step.stop), "step": step.step}
            described.append({"counter": step.counter, **bounds, "steps": _steps(step.steps, numbers)})
        else:
            described.append({"dispatch": numbers[step]})
    return described


def format_json(value: object, indent: str = "") -> str:
    """Indented JSON text, in which whatever fits on a line stays on one."""
    flat = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if len(indent) + len(flat) <= _LINE_WIDTH or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        items = [format_json(item, inner) for item in value]
    else:
        items = [f"{json.dumps(key, ensure_ascii=False)}: {format_json(item, inner)}" for key, item in value.items()]
    return f"{flat[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{flat[-1]}"

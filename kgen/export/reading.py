"""Reads the files of a bundle back into plans. A manifest is data: nothing in it is run, or taken on trust."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen.codegen.manifest import FORMAT, OFFSETS_VERSION, Json
from kgen.errors import Error
from kgen.export.saving import digest_of
from kgen.export.schema import first_problem
from kgen.ir.index import Atom, Expr, product, total, variable
from kgen.ir.nodes import Block, Node
from kgen.ir.plan import (
    FAULT_BASE,
    FLAG,
    Binding,
    Dispatch,
    Estimate,
    Fault,
    OffsetBinding,
    Plan,
    Repeat,
)
from kgen.ir.pointwise import accepts
from kgen.ir.reports import Report
from kgen.ir.target import BINDING_ALIGNMENT
from kgen.ir.tensor import Function, Scalar, Tensor, extent_symbol
from kgen.ir.thread import Buffer, Printed, Uniform, parameter_layout
from kgen.ir.types import DTYPES, i32, u32
from kgen.runtime.launch.checks import Check, checks_of

_UNBOUNDED = -(2**63), 2**63
_SPIRV_MAGIC, _SPIRV_HEADER_WORDS, _SPIRV_FUNCTION_END = 0x07230203, 5, 1 << 16 | 56
_BROWSER_DIRECTIVES = re.compile(r"^(enable subgroups|diagnostic\(off, subgroup_uniformity\));", re.MULTILINE)
_REMEDY = "Compile the bundle again."


@dataclass(frozen=True, slots=True)
class Variant:
    """One plan of a bundle. Its function takes the arguments, then the weights, then the results of its `setup`."""

    plan: Plan
    values: dict[str, Node]
    """The values that a host works out for each call, by name and in order."""
    multiples: dict[str, int]
    """What extents must be multiples of, for this plan to be picked."""
    features: list[str]
    limits: dict[str, Json]
    typical: dict[str, int]
    setup: Variant | None
    checks: Sequence[Check]
    machine: str | None
    """The family of GPUs that it was scheduled for. The first release did not say."""


class _Damaged(Exception):
    """Raised where a manifest breaks a rule of the format, which its argument names."""


def manifest_path(path: Path) -> Path:
    """Gives the manifest that a path means: itself, or the one JSON file in that folder."""
    if not path.is_dir():
        return path
    found = sorted(path.glob("*.json"))
    if len(found) != 1:
        raise Error(f"{path} has {len(found)} JSON files", remedy="Give the path of the kernel's NAME.json.")
    return found[0]


def read_bundle(path: Path) -> tuple[dict[str, Json], list[Variant]]:
    """Gives a manifest and its plans. The best is first, and the baseline last."""
    try:
        try:
            manifest = json.loads(_contents(path), object_pairs_hook=_unique, parse_float=_number)
        except ValueError as error:
            raise _Damaged(f"it is not JSON: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise Error(f"{path} is no kgen manifest", remedy="`kgen compile op.py -o DIR` writes one, as NAME.json.")
        if type(version := manifest.get("version")) is int and version > OFFSETS_VERSION:
            raise Error(f"{path} has version {version}, and this kgen reads {OFFSETS_VERSION}", remedy="Upgrade kgen.")
        if problem := first_problem(manifest):
            raise _Damaged(problem)
        if manifest["target"] not in ("wgsl", "spirv"):
            raise Error(f"{path} holds {manifest['target']}, which kgen cannot run", remedy="Compile to wgsl or spirv.")
        _require(not manifest.get("weights") or "weights_file" in manifest, "it names no file for its weights")
        return manifest, read_variants(path.parent, manifest)
    except (_Damaged, RecursionError) as error:
        problem = str(error) if isinstance(error, _Damaged) else "it is nested too deeply"
        raise Error(f"{path} is damaged: {problem}", remedy=_REMEDY) from None


def read_variants(folder: Path, manifest: Json) -> list[Variant]:
    """Gives the plans of a manifest that follows the schema, with the shaders in `folder`."""
    codes: dict[str, bytes] = {}
    return [_Reader(folder, manifest, codes).variant(plan) for plan in (*manifest["variants"], manifest)]


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _number(text: str) -> float:
    """Reads a JSON number. To JSON Schema, 1.0 is an integer, and some tools write it so."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 and repr(number) != "-0.0" else number


def _unique(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    """Reads a JSON object, and refuses one that has a key twice."""
    _require_distinct(key for key, _ in pairs)
    return dict(pairs)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _Damaged(problem)


def _require_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        _require(name not in seen, f"it has {name} twice")
        seen.add(name)


def _located(entry: Json) -> str:
    return str(entry["message"]) + (f"\n  {entry['source']}" if entry["source"] else "")


def _fault(entry: Json) -> Fault:
    """Reads one entry of `flag.faults`. A record replaces the message, so then the source goes with the remedy."""
    kind, record = entry["error"], entry.get("record")
    if record is None or kind == "device":
        return Fault(_located(entry), None, entry["remedy"], kind == "bounds")
    report = Report(kind, record["template"], tuple(DTYPES[name] for name in record["types"]), tuple(record["axes"]))
    _require(report.is_readable, "a fault's record does not fit its template")
    remedy = "\n  ".join(filter(None, (entry["source"], entry["remedy"])))
    return Fault(entry["message"], None, remedy, kind == "bounds", report)


class _Reader:
    """Reads one plan of a manifest. `codes` has the shaders that were read so far, by file."""

    def __init__(self, folder: Path, manifest: Json, codes: dict[str, bytes]) -> None:
        self._folder, self._manifest, self._codes = folder, manifest, codes
        self._params = [self._parameter(argument) for argument in manifest["arguments"]]
        self._tensors = {param.name: param for param in self._params if isinstance(param, Tensor)}
        self._extents = {extent_symbol(t.name, d) for t in self._tensors.values() for d in range(len(t.shape))}
        scalars = [param for param in self._params if isinstance(param, Scalar)]
        self._integers = self._extents | {scalar.name for scalar in scalars if scalar.kind != "f"}
        self._floats = {scalar.name for scalar in scalars if scalar.kind == "f"}
        self._values: set[str] = set()
        """The names of the integers among the plan's `values`."""

    @staticmethod
    def _parameter(argument: Json) -> Tensor | Scalar:
        name, dtype = argument["name"], DTYPES[argument["dtype"]]
        if argument["kind"] == "scalar":
            return Scalar(name, "i" if dtype.kind == "u" else dtype.kind)
        symbols = [extent_symbol(name, d) for d in range(len(argument["shape"]))]
        _require(argument["symbols"] == symbols, f"the symbols of {name} do not match its shape")
        return Tensor(name, dtype, tuple(map(variable, symbols)))

    def variant(self, plan: Json) -> Variant:
        flag, multiples = plan["flag"], plan.get("multiples", {})
        _require(multiples.keys() <= self._extents, "a multiple is not that of an extent")
        typical = plan.get("typical", {})
        _require(typical.keys() <= self._integers, "a typical value is not that of an extent or an integer")
        setup = self._setup(plan["setup"]) if "setup" in plan else None
        resident = [
            Tensor(entry["name"], DTYPES[entry["dtype"]], tuple(map(Expr, entry["shape"])))
            for entry in self._manifest.get("weights", ())
        ]
        resident += setup.plan.function.returns if setup else ()
        names = [tensor["name"] for tensor in (*self._manifest["arguments"], *plan["tensors"])]
        _require_distinct([*names, *(tensor.name for tensor in resident), FLAG])
        if flag:
            _require((flag["tensor"], flag["base"]) == (FLAG, FAULT_BASE), "the flag has other names than kgen's")
            self._integers.add(FAULT_BASE)
        values = {}
        for entry in plan["values"]:
            node = values[entry["name"]] = self._value(entry["value"])
            (self._floats if node.dtype.kind == "f" else self._integers).add(entry["name"])
        self._values = values.keys() & self._integers
        checks = [self._check(check) for check in plan["checks"]]
        made = [Tensor(t["name"], DTYPES[t["dtype"]], tuple(map(self._expr, t["shape"]))) for t in plan["tensors"]]
        self._tensors.update((tensor.name, tensor) for tensor in made)
        returns = tuple(map(self._tensor, plan["results"]))
        self._tensors.update((tensor.name, tensor) for tensor in resident)
        function = Function(self._manifest["name"], (*self._params, *resident), made, Block(checks), returns)
        counters: set[str] = set()
        steps = self._steps(plan, plan["steps"], counters)
        self._integers |= counters
        faults = list(map(_fault, flag["faults"] if flag else ()))
        whole = Plan(function, made, steps, faults, [self._expr(size) for size in plan["ranges"]])
        needs = plan["features"], plan["limits"]
        return Variant(whole, values, multiples, *needs, typical, setup, checks_of(function), plan.get("machine"))

    def _setup(self, plan: Json) -> Variant:
        _require("setup" not in plan, "a setup has a setup")
        return _Reader(self._folder, self._manifest | {"arguments": []}, self._codes).variant(plan)

    def _tensor(self, name: str) -> Tensor:
        _require(name in self._tensors, f"there is no tensor {name}")
        return self._tensors[name]

    def _name(self, name: str) -> str:
        """Gives a name back, once it is known to have a value."""
        _require(name in self._integers or name in self._floats, f"nothing gives {name} a value")
        return name

    def _expr(self, value: Json) -> Expr:
        """Reads an expression. It is not simplified, since that would need the ranges that the compiler knew."""
        if isinstance(value, int):
            return Expr(value)
        if isinstance(value, str):
            _require(self._name(value) in self._integers, f"{value} is no integer")
            return variable(value, *_UNBOUNDED)
        operator, operands = value[0], tuple(map(self._expr, value[1:]))
        if operator in ("+", "*"):
            return total(operands) if operator == "+" else product(operands)
        return Expr(0, (((Atom(json.dumps(value), *_UNBOUNDED, operator, operands),), 1),))

    def _value(self, value: Json) -> Node:
        """Reads a typed value or an expression, as a node that the host can evaluate."""
        if not isinstance(value, dict):
            return Node("size", i32, attrs={"expr": self._expr(value)})
        op, dtype = value["op"], DTYPES[value["type"]]
        if op == "const":
            number = value["value"]
            _require(dtype.kind == "f" or (isinstance(number, int) and abs(number) < 2**32), f"{number} is no {dtype}")
            return Node(op, dtype, attrs={"value": float(number) if isinstance(number, str) else number})
        if op == "scalar":
            return Node(op, dtype, attrs={"name": self._name(value["name"])})
        args = tuple(map(self._value, value["args"]))
        _require(accepts(op, dtype, [arg.dtype for arg in args]), f"{op} cannot give {dtype} from its arguments")
        return Node(op, dtype, args)

    def _check(self, check: Json) -> Node:
        """Reads a check as an assert."""

        def piece(match: re.Match[str]) -> str:
            is_field = match[1] is not None and int(match[1]) < len(check["shown"])
            return match[0] if is_field or match[0] in ("{{", "}}") else match[0].replace("{", "{{").replace("}", "}}")

        # Only plain fields may reach str.format, which could also read attributes.
        message = re.sub(r"\{\{|\}\}|\{([0-9]{1,9})\}|[{}]", piece, _located(check))
        attrs = {"error": check["error"], "message": message, "remedy": check["remedy"]}
        return Node("assert", None, tuple(map(self._value, (check["condition"], *check["shown"]))), attrs)

    def _steps(self, plan: Json, steps: Json, counters: set[str]) -> list[Dispatch | Repeat]:
        """Reads steps, and adds the counters of their repeats to `counters`."""
        read: list[Dispatch | Repeat] = []
        for step in steps:
            if "steps" not in step:
                _require(step["dispatch"] < len(plan["dispatches"]), f"there is no dispatch {step['dispatch']}")
                read.append(self._dispatch(plan["dispatches"][step["dispatch"]], bool(plan["flag"])))
                continue
            counter, start, stop = step["counter"], self._expr(step["start"]), self._expr(step["stop"])
            _require(step["step"], "a repeat has a step of 0")
            _require(counter not in self._integers | self._floats, f"it has {counter} twice")
            counters.add(counter)
            self._integers.add(counter)
            read.append(Repeat(counter, start, stop, step["step"], self._steps(plan, step["steps"], counters)))
            self._integers.remove(counter)
        return read

    def _dispatch(self, entry: Json, has_flag: bool) -> Dispatch:
        file, bindings, block = entry["file"], entry["bindings"], entry["uniforms"]
        numbers = [each["binding"] for each in ([*bindings, block] if block else bindings)]
        _require(numbers == list(range(len(numbers))), f"the bindings of {file} are not in order")
        _require(entry["entry_point"] == "main", f"the entry point of {file} is not main")
        for binding in bindings:
            _require(binding["first_byte"] % BINDING_ALIGNMENT == 0, f"a binding of {file} is not aligned")
            if not (has_flag and binding["tensor"] == FLAG):
                self._tensor(binding["tensor"])
        fields = block["fields"] if block else []
        if file not in self._codes:
            self._codes[file] = self._code(self._folder / file)
        shader = Printed(
            file,
            entry["threads"],
            [Buffer(b["tensor"], u32, access="read" if b["access"] == "read" else "write") for b in bindings],
            [Buffer("shared", u32, access="write", length=entry["shared_bytes"] // 4)] if entry["shared_bytes"] else [],
            [Uniform(self._name(field["name"]), DTYPES[field["type"]]) for field in fields],
            Block([]),
            subgroup_width=entry["subgroup_width"],
            code=self._codes[file],
        )
        _require([f["offset"] for f in fields] == parameter_layout(shader)[0], f"the uniforms of {file} are not packed")
        x, y = map(self._expr, entry["grid"])
        bound = tuple(map(self._binding, bindings))
        time = entry.get("estimate", {"seconds": 0, "groups": 0})
        return Dispatch(shader, bound, (x, y), entry["schedule"], estimate=Estimate(time["seconds"], time["groups"]))

    def _binding(self, entry: Json) -> Binding:
        if "offset" not in entry:
            return Binding(entry["tensor"], entry["first_byte"])
        _require(entry["offset"] in self._values, f"the offset {entry['offset']} is not among the plan's values")
        return OffsetBinding(entry["tensor"], entry["first_byte"], offset=entry["offset"])

    def _code(self, path: Path) -> bytes:
        """Reads a shader's file, and gives it as the backend takes it."""
        code = _contents(path)
        if self._manifest["target"] == "wgsl":
            try:
                text = code.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise _Damaged(f"{path.name} is not UTF-8") from None
            self._check_digest(path, text)
            return _BROWSER_DIRECTIVES.sub("", text).encode()
        # A Vulkan driver checks nothing, so at least a file that was cut short or saved as text must not reach it.
        words = struct.unpack_from(f"<{len(code) // 4}I", code)
        place = _SPIRV_HEADER_WORDS
        # The upper half of an instruction's first word is its length.
        while place < len(words) - 1 and words[place] >> 16:
            place += words[place] >> 16
        is_whole = len(code) % 4 == 0 and words[place:] == (_SPIRV_FUNCTION_END,)
        _require(is_whole and words[0] == _SPIRV_MAGIC, f"{path.name} is not a whole SPIR-V module")
        self._check_digest(path, code)
        return code

    def _check_digest(self, path: Path, code: str | bytes) -> None:
        """Refuses a shader from another bundle. Older manifests have no digests."""
        digest = self._manifest.get("sha256", {}).get(path.name)
        if digest is not None and digest != digest_of(code):
            remedy = f'{_REMEDY} To run a shader that you have edited, remove it from "sha256" in the manifest.'
            raise Error(f"{path} is not the shader that its manifest was written with", remedy=remedy)

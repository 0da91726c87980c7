"""Builds thread IR, sharing equal pure nodes and folding what is trivial."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from kgen.ir.nodes import Block, Node
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, Fragment, Type, Vector, boolean, carrier, i32, integer_range, u32

Operand = Node | bool | int | float


class Emitter:
    """Appends to the innermost open block. Python numbers among operands take the type of the first node."""

    def __init__(self) -> None:
        self.root = Block()
        self._blocks = [self.root]
        self._known: dict[Hashable, Any] = {}
        self._learned: list[list[Hashable]] = [[]]

    def recall(self, key: Hashable) -> Any:
        """What `remember` was given for `key` in a block that is still open, or None."""
        return self._known.get(key)

    def remember(self, key: Hashable, value: Any) -> None:
        if key not in self._known:
            self._known[key] = value
            self._learned[-1].append(key)

    def add(self, op: str, type: Type | None = None, *args: Node, name: str = "", **attrs: Any) -> Node:
        """A node that is never shared."""
        node = Node(op, type, args, attrs, name=name)
        self._blocks[-1].nodes.append(node)
        return node

    def pure(self, op: str, type: Type, *args: Node, **attrs: Any) -> Node:
        key = (op, type, args, *attrs.values())
        node: Node | None = self._known.get(key)
        if node is None:
            node = Node(op, type, args, attrs)
            self._blocks[-1].nodes.append(node)
            self.remember(key, node)
        return node

    def const(self, value: bool | int | float, dtype: DType) -> Node:
        """Floats are rounded to f32, and integers wrapped."""
        identity: Hashable
        if dtype.kind == "f":
            identity = struct.pack("f", value)
            value = struct.unpack("f", identity)[0]
        else:
            low, high = integer_range(dtype)
            identity = value = bool(value) if dtype.kind == "b" else (int(value) - low) % (high - low + 1) + low
        key = ("const", dtype.name, identity)
        if key not in self._known:
            self.remember(key, self.add("const", dtype, value=value))
        node: Node = self._known[key]
        return node

    def op(self, op: str, *operands: Operand) -> Node:
        """An arithmetic, logical or comparison op."""
        dtype = next(x.dtype for x in operands if isinstance(x, Node))
        types = (dtype, u32) if op in ("shl", "shr") else (dtype,) * len(operands)
        args = [x if isinstance(x, Node) else self.const(x, t) for x, t in zip(operands, types, strict=True)]
        if dtype.kind == "b" and op in ("and", "or"):
            for known, other in args, args[::-1]:
                if known.op == "const":
                    return other if known.attrs["value"] == (op == "and") else known
        if op in ("shl", "shr") and args[1].op == "const" and args[1].attrs["value"] == 0:
            return args[0]
        return self.pure(op, boolean if op in ("lt", "le", "eq", "ne") else dtype, *args)

    def select(self, condition: Node, yes: Operand, no: Operand, dtype: DType | None = None) -> Node:
        dtype = dtype or next(x.dtype for x in (yes, no) if isinstance(x, Node))
        a, b = (x if isinstance(x, Node) else self.const(x, dtype) for x in (yes, no))
        if condition.op == "const":
            return a if condition.attrs["value"] else b
        return a if a is b else self.pure("select", dtype, condition, a, b)

    def convert(self, value: Node, dtype: DType) -> Node:
        return value if value.type == dtype else self.pure("convert", dtype, value)

    def bitcast(self, value: Node, dtype: DType) -> Node:
        if value.op == "bitcast":
            value = value.args[0]
        return value if value.type == dtype else self.pure("bitcast", dtype, value)

    def builtin(self, name: str) -> Node:
        return self.pure("builtin", i32, name=name)

    def vector(self, parts: list[Node]) -> Node:
        if len(parts) == 1:
            return parts[0]
        type = Vector(parts[0].dtype, len(parts))
        whole = parts[0].args[0] if parts[0].op == "extract" else None
        lanes = [(p.op, p.args, p.attrs.get("position")) for p in parts]
        if whole and whole.type == type and lanes == [("extract", (whole,), n) for n in range(len(parts))]:
            return whole
        return self.pure("vector", type, *parts)

    def extract(self, whole: Node, position: int) -> Node:
        if not isinstance(whole.type, Vector | Fragment):
            return whole
        if whole.op == "vector":
            return whole.args[position]
        return self.pure("extract", carrier(whole.type.element), whole, position=position)

    def var(self, initial: Node, name: str = "") -> Node:
        return self.add("var", initial.type, initial, name=name)

    def get(self, var: Node) -> Node:
        return self.add("get", var.type, var)

    def set(self, var: Node, value: Node) -> None:
        self.add("set", None, var, value)

    def load(self, buffer: Buffer, index: Node, guard: Node | None = None) -> Node:
        return self.add("load", buffer.item, index, *([guard] if guard else []), buffer=buffer)

    def store(self, buffer: Buffer, index: Node, value: Node) -> None:
        self.add("store", None, index, value, buffer=buffer)

    @contextmanager
    def _inside(self, node: Node, *params: Node) -> Iterator[None]:
        node.block = Block(params=params)
        self._blocks.append(node.block)
        self._learned.append([])
        try:
            yield
        finally:
            self._blocks.pop()
            for key in self._learned.pop():
                del self._known[key]

    @contextmanager
    def when(self, condition: Node | None) -> Iterator[None]:
        """An `if`, or nothing when there is no condition."""
        if condition is None or (condition.op == "const" and condition.attrs["value"]):
            yield
        else:
            with self._inside(self.add("if", None, condition)):
                yield

    @contextmanager
    def count(self, start: Node, stop: Node, step: int = 1, name: str = "", rolled: bool = False) -> Iterator[Node]:
        """A `for`; gives its counter."""
        counter = Node("param", i32, name=name)
        with self._inside(self.add("for", None, start, stop, step=step, rolled=rolled), counter):
            yield counter

    @contextmanager
    def loop(self) -> Iterator[None]:
        with self._inside(self.add("loop")):
            yield

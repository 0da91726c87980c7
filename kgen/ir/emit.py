"""Builds thread IR, sharing equal pure nodes and folding what is trivial."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from kgen.errors import Source
from kgen.ir.nodes import Block, Node
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, Fragment, Type, Vector, boolean, carrier, i32, integer_range, u32

Operand = Node | bool | int | float


class Emitter:
    """A builder of thread IR, which appends nodes to the innermost open block.

    A Python number among the operands takes the type of the first node. A method that is named for an op appends that
    op, as `thread.py` describes it.
    """

    def __init__(self) -> None:
        self.root = Block()
        self._blocks = [self.root]
        self._known: dict[Hashable, Any] = {}
        self._keys_by_block: list[list[Hashable]] = [[]]
        """For each open block, the keys that must be forgotten when it closes."""
        self.at: Source | None = None
        """The user's line that new nodes come from."""
        self._phase = ""

    @contextmanager
    def phase(self, sentence: str) -> Iterator[None]:
        """Marks what is emitted in the `with` as one step, which a printer heads with this sentence."""
        outer, self._phase = self._phase, sentence
        yield
        self._phase = outer

    @contextmanager
    def line(self, at: Source | None) -> Iterator[None]:
        """Marks what is emitted in the `with` as coming from a line of the user's, if that is known."""
        outer, self.at = self.at, at or self.at
        yield
        self.at = outer

    def recall(self, key: Hashable) -> Any:
        """What `remember` was given for `key` in a block that is still open, or None."""
        return self._known.get(key)

    def remember(self, key: Hashable, value: Any) -> None:
        """Keeps a value under `key` until the current block closes, unless the key has one already."""
        if key not in self._known:
            self._known[key] = value
            self._keys_by_block[-1].append(key)

    def forget(self, key: Hashable) -> None:
        """Drops what `remember` was given for `key`, if anything."""
        self._known.pop(key, None)

    def add(self, op: str, type: Type | None = None, *args: Node, name: str = "", role: str = "", **attrs: Any) -> Node:
        """Appends a new node, even if there is an equal one. It is for effects, and for what reads changing state."""
        node = Node(op, type, args, attrs, at=self.at, name=name, role=role, phase=self._phase)
        self._blocks[-1].nodes.append(node)
        return node

    def pure(self, op: str, type: Type, *args: Node, **attrs: Any) -> Node:
        """A node with no effect: an equal one that is still in scope, or else a new one."""
        key = (op, type, args, *attrs.values())
        node: Node | None = self._known.get(key)
        if node is None:
            node = Node(op, type, args, attrs, at=self.at, phase=self._phase)
            self._blocks[-1].nodes.append(node)
            self.remember(key, node)
        return node

    def const(self, value: bool | int | float, dtype: DType) -> Node:
        """A constant of `dtype`. Floats are rounded to f32, and integers wrap."""
        identity: Hashable
        if dtype.kind == "f":
            # Floats are told apart by their bits, since 0.0 equals -0.0 and NaN equals nothing.
            identity = struct.pack("f", value)
            value = struct.unpack("f", identity)[0]
        elif dtype.kind == "b":
            identity = value = bool(value)
        else:
            low, high = integer_range(dtype)
            identity = value = (int(value) - low) % (high - low + 1) + low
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
            # `x and True` and `x or False` are x. The other constant decides the result.
            neutral = op == "and"
            left, right = args
            for known, other in (left, right), (right, left):
                if known.op == "const":
                    return other if known.attrs["value"] == neutral else known
        if op in ("shl", "shr") and args[1].op == "const" and args[1].attrs["value"] == 0:
            return args[0]
        return self.pure(op, boolean if op in ("lt", "le", "eq", "ne") else dtype, *args)

    def select(self, condition: Node, yes: Operand, no: Operand, dtype: DType | None = None) -> Node:
        """`yes` where the condition holds, and otherwise `no`. `dtype` is needed only if both are Python numbers."""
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
        """A vector of scalars, or the scalar itself if there is only one."""
        if len(parts) == 1:
            return parts[0]
        type = Vector(parts[0].dtype, len(parts))
        if all(part.op == "extract" and part.attrs["position"] == n for n, part in enumerate(parts)):
            # A vector that was taken apart and is put together in the same order is itself.
            whole = parts[0].args[0]
            if whole.type == type and all(part.args[0] is whole for part in parts):
                return whole
        return self.pure("vector", type, *parts)

    def extract(self, whole: Node, position: int) -> Node:
        """An element of a vector or fragment. A scalar counts as a vector of one."""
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

    def load(self, buffer: Buffer, index: Node, guard: Node | None = None, role: str = "") -> Node:
        """An item of a buffer. Where `guard` is false, it is zero and memory is not touched."""
        if guard and guard.op == "const" and not guard.attrs["value"]:
            return self.vector([self.const(0, buffer.element)] * buffer.width)
        args = (index,) if guard is None or guard.op == "const" else (index, guard)
        return self.add("load", buffer.item, *args, role=role, buffer=buffer)

    def store(self, buffer: Buffer, index: Node, value: Node) -> None:
        self.add("store", None, index, value, buffer=buffer)

    @contextmanager
    def _inside(self, node: Node, *params: Node) -> Iterator[None]:
        """Gives `node` a block, and appends to that for the length of the `with`."""
        node.block = Block(params=params)
        self._blocks.append(node.block)
        self._keys_by_block.append([])
        try:
            yield
        finally:
            self._blocks.pop()
            for key in self._keys_by_block.pop():
                self.forget(key)

    @contextmanager
    def when(self, condition: Node | None) -> Iterator[None]:
        """Puts what is emitted in the `with` under an `if`. A condition that is None or always true needs none."""
        if condition is None or (condition.op == "const" and condition.attrs["value"]):
            yield
        else:
            with self._inside(self.add("if", None, condition)):
                yield

    @contextmanager
    def count(self, start: Node, stop: Node, step: int = 1, name: str = "", rolled: bool = False) -> Iterator[Node]:
        """Puts what is emitted in the `with` in a `for` loop, and gives the loop's counter."""
        counter = Node("param", i32, name=name)
        with self._inside(self.add("for", None, start, stop, step=step, rolled=rolled), counter):
            yield counter

    @contextmanager
    def loop(self) -> Iterator[Node]:
        """Puts what is emitted in the `with` in a loop, which only a `break_if` ends."""
        with self._inside(node := self.add("loop")):
            yield node

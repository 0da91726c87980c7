"""The rules that both IRs share: scopes, and the form of each op."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

import numpy as np

from kgen.errors import CompileError
from kgen.ir.nodes import Block, Node
from kgen.ir.pointwise import from_storage, to_storage
from kgen.ir.types import ROUNDS_TO_INFINITY, DType, Type, integer_range

ANY_NUMBER = range(2**31)


@dataclass(frozen=True, slots=True)
class Form:
    """The form of an op: how many arguments it takes, and whether it has a type and a block.

    `attrs` has the type, or the choices, of each attribute. A missing attribute counts as None.
    """

    args: int | range
    attrs: Mapping[str, type | UnionType | Collection[Any]] = field(default_factory=dict)
    typed: bool = True
    block: bool = False


class Verifier:
    """Walks the nodes in order, and checks scopes and forms. A subclass adds the rules of one IR in `check`."""

    def __init__(self, subject: str, forms: Mapping[str, Form]) -> None:
        self.subject, self.forms = subject, forms
        self.around: list[Node] = []
        """The nodes whose blocks are open, the outermost first."""
        self.node: Node | None = None
        self._visible: set[Node] = set()
        self._defined: set[Node] = set()

    def error(self, rule: str) -> CompileError:
        node = self.node
        place = f", at the {node.op}{f' `{node.name}`' if node.name else ''}" if node else ""
        return CompileError(f"invalid IR in {self.subject}{place}: {rule}", node.at if node else None)

    def require(self, condition: object, rule: str) -> None:
        if not condition:
            raise self.error(rule)

    def require_types(self, nodes: Sequence[Node], wanted: Sequence[Type | None], what: str = "its arguments") -> None:
        if (found := [node.type for node in nodes]) != list(wanted):
            raise self.error(f"{what} must be {list(wanted)}, not {found}")

    def require_type(self, wanted: Type | None) -> None:
        assert self.node
        self.require_types([self.node], [wanted], "its type")

    def check(self, node: Node) -> None:
        """Checks the rules of a node's own op. Its form is known to be right, and its block is yet to be checked."""
        raise NotImplementedError

    def check_body(self, body: Block) -> None:
        self.require(not body.params and not body.results, "the body has no parameters or results")
        self._check_block(body)

    def _check_block(self, block: Block) -> None:
        for param in block.params:
            self.require(param.op == "param" and not param.args and not param.block, "a block's parameter is a param")
            self._define(param)
        for node in block.nodes:
            self.node = node
            self._check_form(node)
            self.require(self._visible.issuperset(node.args), "an argument is not in scope")
            self.check(node)
            if node.block:
                self.around.append(node)
                self._check_block(node.block)
                self.node = self.around.pop()
            self._define(node)
        self.node = self.around[-1] if self.around else None
        self.require(self._visible.issuperset(block.results), "a result is not in scope")
        self._visible.difference_update(block.params, block.nodes)

    def _define(self, node: Node) -> None:
        self.require(node not in self._defined, "a node is defined twice")
        self._defined.add(node)
        self._visible.add(node)

    def _check_form(self, node: Node) -> None:
        self.require(node.op in self.forms, "there is no such op")
        form, count = self.forms[node.op], len(node.args)
        if not (count in form.args if isinstance(form.args, range) else count == form.args):
            raise self.error(f"it cannot take {count} arguments")
        self.require(form.typed == (node.type is not None), "it needs a type" if form.typed else "it has no type")
        self.require(form.block == (node.block is not None), "it needs a block" if form.block else "it has no block")
        for name, allowed in form.attrs.items():
            value = node.attrs.get(name)
            if not (isinstance(value, allowed) if isinstance(allowed, type | UnionType) else value in allowed):
                raise self.error(f"the attribute {name} cannot be {value!r}")

    def check_constant(self, value: bool | int | float, dtype: DType) -> None:
        """Checks that a type holds a value exactly."""
        if dtype.kind != "f":
            low, high = integer_range(dtype)
            exact = isinstance(value, int) and low <= value <= high
        elif isinstance(value, float) and not math.isfinite(value):
            exact = True
        else:
            exact = abs(value) < ROUNDS_TO_INFINITY
            exact = exact and from_storage(to_storage(np.array(float(value), "f4"), dtype), dtype).item() == value
        self.require(exact, f"{dtype} does not hold {value!r} exactly")

"""Runs a shader for a batch of workgroups. All threads take each step together, under a mask."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Block, Node
from kgen.ir.pointwise import Array, storage_type
from kgen.ir.target import Target
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import Fragment
from kgen.runtime.simulator import arithmetic, matrices
from kgen.runtime.simulator.batch import Batch
from kgen.runtime.simulator.buffers import BufferView, private_memory, shared_memory
from kgen.runtime.simulator.lanes import Lanes, Mask, Value, choose, every_bit, gather, tainted, within
from kgen.runtime.simulator.races import BARRIER, WHOLE_SUBGROUP, first_stamps


@dataclass(slots=True)
class Pipeline:
    """A built shader, with the values that are dead after each node. A large shader's would not all fit in memory."""

    shader: Shader
    target: Target
    width: int
    dead: dict[Node, set[Node]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._find_dead(self.shader.body)

    def _find_dead(self, block: Block) -> set[Node]:
        """Fills in `dead` for a block, and gives the nodes outside the block that it reads."""
        own, live = set(block.nodes), set[Node]()
        for node in reversed(block.nodes):
            reads = {node, *node.args, *(self._find_dead(node.block) if node.block else ())}
            self.dead[node] = (reads - live) & own
            live |= reads
        return live - own - set(block.params)


class Interpreter:
    """One run of a shader over a batch. Wherever `mask` is passed, it holds the threads that are running."""

    def __init__(
        self,
        pipeline: Pipeline,
        batch: Batch,
        storage: Mapping[Buffer, BufferView],
        uniforms: Mapping[Uniform, Array],
        duplicate_stores: bool,
    ) -> None:
        self._pipeline, self._batch, self._uniforms = pipeline, batch, uniforms
        self._duplicate_stores = duplicate_stores
        self._shared = {buffer: shared_memory(buffer, batch.shape[0]) for buffer in pipeline.shader.shared}
        private = {buffer: private_memory(buffer, math.prod(batch.shape)) for buffer in pipeline.shader.private}
        self._memory = {**storage, **self._shared, **private}
        self._values: dict[Node, Any] = {}
        self._declared_under: dict[Node, Mask] = {}
        """The threads that were running when each variable was declared."""
        self._tried: set[Node] = set()
        """The exchanges that have had their first try, which fails in half of the threads."""
        self._stamps = first_stamps(batch.groups) + batch.threads

    def run(self, block: Block, mask: Mask) -> Mask | bool:
        """Runs a block. Gives the mask of the threads that reach its end, or False if none does."""
        values, batch, dead = self._values, self._batch, self._pipeline.dead
        for node in block.nodes:
            args = [values[arg] for arg in node.args]
            if node.op in arithmetic.OPS:
                values[node] = arithmetic.compute(node, args, mask, batch)
            elif node.op in ("break_if", "exit_if"):
                mask = _narrow(mask, ~batch.defined(node, args[0], mask, "the condition"))
                if _nobody(mask):
                    return False
            elif node.block:
                values[node] = self._run_nested(node, args, mask)
            elif "buffer" in node.attrs:
                values[node] = self._access(node, args, mask)
            else:
                values[node] = self._evaluate(node, args, mask)
            for name in dead[node]:
                values.pop(name, None)
        return mask

    def _run_nested(self, node: Node, args: list[Lanes], mask: Mask) -> Value:
        """Runs an `if`, a `for` or a `loop`."""
        if node.op == "if":
            inside = _narrow(mask, self._batch.defined(node, args[0], mask, "the condition"))
            if not _nobody(inside):
                self.run(node.body, inside)
        elif node.op == "for":
            start, stop = (self._batch.defined(node, bound, mask, "a bound") for bound in args)
            counter = start.astype(np.int64)
            while not _nobody(mask := _narrow(mask, counter < stop)):
                self._values[node.body.params[0]] = Lanes(counter.astype(np.int32))
                self.run(node.body, mask)
                counter = counter + node.attrs["step"]
                if (wrapped := within(mask, counter > INT_MAX)).any():
                    raise self._batch.error(node, "the counter overflows", wrapped)
        else:
            while not isinstance(remaining := self.run(node.body, mask), bool):
                mask = remaining
        return ()

    def _evaluate(self, node: Node, args: list[Any], mask: Mask) -> Value:
        """Runs an op that is no arithmetic, and has neither a block nor a buffer."""
        match node.op:
            case "const":
                return Lanes(np.array([[node.attrs["value"]]], storage_type(node.dtype)))
            case "extract" if isinstance(args[0], tuple):
                part: Lanes = args[0][node.attrs["position"]]
                return part
            case "get" | "var":
                self._declared_under[node] = mask
                value: Value = args[0]
                return value
            case "set":
                self._set(node, args[0], args[1], mask)
            case "vector":
                return tuple(args)
            case "uniform":
                return Lanes(self._uniforms[Uniform(node.attrs["name"], node.dtype)])
            case "builtin":
                return Lanes(self._builtin(node.attrs["name"]).astype(np.int32))
            case "barrier":
                self._barrier(node, mask)
            case "shuffle":
                return self._shuffle(node, args[0], mask)
            case _:
                return self._matrix_op(node, args, mask)
        return ()

    def _builtin(self, name: str) -> Array:
        batch = self._batch
        match name:
            case "thread":
                return batch.threads
            case "lane":
                return batch.threads % batch.width
            case "group_x":
                return batch.groups % batch.columns
            case "group_y":
                return batch.groups // batch.columns
            case "groups_x":
                return np.array([[batch.columns]])
            case "group_z":
                return np.array([[0]])
        return np.array([[batch.width]])

    def _set(self, node: Node, old: Any, new: Any, mask: Mask) -> None:
        """Assigns a variable in the running threads."""
        variable = node.args[0]
        if mask is not None and mask is not self._declared_under[variable]:
            if isinstance(variable.type, Fragment):
                mask = np.asarray(self._batch.together(node, mask, self._batch.width))[..., None, None]
            if isinstance(new, tuple):
                new = tuple(choose(mask, a, b) for a, b in zip(new, old, strict=True))
            else:
                new = choose(mask, new, old)
        self._values[variable] = new

    def _barrier(self, node: Node, mask: Mask) -> None:
        """Checks that whole workgroups arrive, and orders their earlier accesses before later ones."""
        groups = self._batch.together(node, mask, self._batch.shape[1])
        for memory in self._shared.values():
            if memory.history:
                memory.history.forget(groups)
        if node.attrs.get("storage"):
            self._stamps = self._stamps + (BARRIER if groups is None else np.where(groups, BARRIER, 0))

    def _shuffle(self, node: Node, value: Lanes, mask: Mask) -> Lanes:
        batch = self._batch
        batch.together(node, mask, batch.width)
        partners = batch.threads ^ node.attrs["mask"]
        missing = partners >= batch.shape[1]
        result = gather(value, batch.shape[1:], (np.where(missing, 0, partners)[0],))
        if not missing.any():
            return result
        absent = Lanes(missing, missing, batch.causes.number(f"a lane past the workgroup, at {batch.describe(node)}"))
        return tainted(result.data, result.bits | every_bit(missing, result.data), [absent, result])

    def _matrix_op(self, node: Node, args: list[Lanes], mask: Mask) -> Lanes:
        batch = self._batch
        fragment = node.args[0].type if node.op == "extract" else node.type
        if node.op == "matrix_multiply":
            batch.together(node, mask, batch.width)
            return matrices.multiply(*args)
        assert isinstance(fragment, Fragment), f"the thread IR has no op {node.op}"
        spread = matrices.map_of(fragment, self._pipeline.target)
        assert spread, "checked when the pipeline was built"
        if node.op == "extract":
            return matrices.extract(args[0], fragment, spread, node.attrs["position"], batch)
        batch.together(node, mask, batch.width)
        return matrices.assemble(args, fragment, spread, batch)

    def _access(self, node: Node, args: list[Any], mask: Mask) -> Value:
        """Runs an op on a buffer."""
        memory, batch, stamps = self._memory[node.attrs["buffer"]], self._batch, self._stamps
        match node.op:
            case "load":
                return self._load(node, memory, args, mask)
            case "store":
                any_wins = self._duplicate_stores and memory.buffer.holds_tensors
                memory.store(node, args[0], args[1], stamps, mask, batch, any_wins)
            case "store_part":
                memory.store_part(node, args[0], args[1], stamps, mask, batch, self._duplicate_stores)
            case "atomic":
                memory.atomic(node, args[0], args[1], stamps, mask, batch)
            case "fetch":
                return memory.fetch(node, args[0], args[1], stamps, mask, batch)
            case "exchange":
                if node not in self._tried:
                    # It may fail for no reason, so a shader that does not try again must show.
                    self._tried.add(node)
                    mask = within(mask, batch.threads % 2 == 1)
                return memory.exchange(node, args, stamps, mask, batch)
            case "matrix_store":
                matrices.store(node, memory, args[0], args[1], stamps[:, :1] + WHOLE_SUBGROUP, mask, batch)
            case _:
                return matrices.load(node, memory, args[0], stamps[:, :1] + WHOLE_SUBGROUP, mask, batch)
        return ()

    def _load(self, node: Node, memory: BufferView, args: list[Lanes], mask: Mask) -> Value:
        has_guard = len(args) > 1
        inside = _narrow(mask, self._batch.defined(node, args[1], mask, "the guard")) if has_guard else mask
        zero = Lanes(np.zeros((1, 1), storage_type(memory.buffer.element)))
        if inside is not mask and _nobody(inside):
            parts = [zero] * (1 if "size" in node.attrs else memory.buffer.width)
        else:
            load = memory.load_part if "size" in node.attrs else memory.load
            parts = load(node, args[0], self._stamps, inside, self._batch)
            if inside is not mask:
                parts = [choose(args[1].data, part, zero) for part in parts]
        return parts[0] if len(parts) == 1 else tuple(parts)


def _narrow(mask: Mask, condition: Array) -> Mask:
    """Gives the threads of `mask` for which `condition` holds.

    If none drops out it is the same object, which spares variables a select.
    """
    if condition.all() or (mask is not None and (condition | ~mask).all()):
        return mask
    return within(mask, condition)


def _nobody(mask: Mask) -> bool:
    return mask is not None and not mask.any()

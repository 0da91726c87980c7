"""The workgroups that run together, and the errors that name one of their threads."""

from __future__ import annotations

from typing import Any

import numpy as np

from kgen.errors import DeviceError
from kgen.ir.nodes import Node
from kgen.ir.pointwise import Array
from kgen.ir.thread import Shader
from kgen.runtime.simulator.lanes import Causes, Lanes, Mask, within


class SimulationError(DeviceError):
    """A shader did something whose result a real device does not define."""


class Batch:
    """The workgroups of a launch that are simulated together.

    `groups` is a column of their numbers, which run row-major through a grid that is `columns` wide. `threads` is a row
    of thread numbers. Every value broadcasts to `shape`, which is (workgroups, threads).
    """

    def __init__(
        self, shader: Shader, width: int, groups: range, columns: int, causes: Causes, flushes_halves: bool
    ) -> None:
        self.flushes_halves = flushes_halves
        self.shader, self.width, self.columns, self.causes = shader, width, columns, causes
        self.groups = np.arange(groups.start, groups.stop, dtype=np.int64)[:, None]
        self.threads = np.arange(shader.threads, dtype=np.int32)[None]
        self.shape = len(groups), shader.threads

    def describe(self, node: Node) -> str:
        """Names a node for a message."""
        buffer = f" of {node.attrs['buffer'].name}" if "buffer" in node.attrs else ""
        name = f" `{node.name}`" if node.name else ""
        return f"the {node.op}{name}{buffer} in shader {self.shader.name}"

    def name_group(self, group: int) -> str:
        return f"workgroup ({group % self.columns}, {group // self.columns})"

    def error(self, node: Node, problem: str, where: Array, *shown: Any) -> SimulationError:
        """Makes an error about the first thread for which `where` holds.

        `problem` is formatted with that thread's element of each of `shown`.
        """
        row, column = np.unravel_index(np.argmax(where), where.shape)
        details = [np.broadcast_to(x, np.broadcast_shapes(np.shape(x), where.shape))[row, column] for x in shown]
        thread = f"thread {column} of " if where.shape[1] in (1, self.shape[1]) else ""
        place = f"{thread}{self.name_group(self.groups[row, 0])}"
        return SimulationError(f"{problem.format(*details)}, at {self.describe(node)}, in {place}", node.at)

    def defined(self, node: Node, value: Lanes, mask: Mask, role: str) -> Array:
        """Gives the data of a value, and raises if it is undefined in any running thread."""
        if value.poison is not None and (bad := within(mask, value.poison != 0)).any():
            raise self.undefined_error(node, role, bad, value.cause)
        return value.data

    def undefined_error(self, node: Node, role: str, where: Array, cause: Any) -> SimulationError:
        where, cause = np.broadcast_arrays(where, cause)
        error = self.error(node, f"{role} is undefined", where)
        return SimulationError(f"{error.message}: it comes from {self.causes.text(cause[where][0])}", node.at)

    def together(self, node: Node, mask: Mask, size: int) -> Mask:
        """Checks that each run of `size` threads is all running or all not, and gives a mask of those runs."""
        if mask is None or mask.shape[1] == 1:
            return mask
        leaders = mask[:, ::size]
        if (apart := leaders[:, self.threads[0] // size] != mask).any():
            group = "workgroup" if node.op == "barrier" else "subgroup"
            raise self.error(node, f"divergent control flow: only part of a {group} is running", apart)
        return leaders

"""Draws the calls that a kernel is tried on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.arrays.kernels import Kernel
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.planning.dataflow import host_value
from kgen.export.subjects import kernel_parameters
from kgen.ir.nodes import walk
from kgen.ir.signature import Parameter
from kgen.ir.tensor import LOOPS, Function, extent_symbol
from kgen.runtime.launch.facts import Shapes
from kgen.testing.data import FLOAT_PATTERNS, INDEX_PATTERNS, INTEGER_PATTERNS, Sample, sample

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn

_MOST_POINTS = 1 << 19
"""The product of all free extents, which bounds the time of a call."""
_MOST_CHUNKS = 64
_PROBE_EXTENT = 4


class Case(NamedTuple):
    arguments: tuple[Sample | int | float, ...]
    chunk: int
    schedule: int
    shapes: Shapes

    def values(self) -> list[Any]:
        return [sample(*x) if isinstance(x, Sample) else x for x in self.arguments]


class Cases:
    """Extents that the kernel requires to be equal are drawn as one."""

    def __init__(self, kernel: Kernel, signature: str | None, constants: Mapping[str, Any]) -> None:
        body, self._parameters = kernel.__kgen_function__, kernel_parameters(kernel, signature, constants)
        self._dims = {
            extent_symbol(name, d): dim for name, p in self._parameters.items() for d, dim in enumerate(p.dims or ())
        }
        arguments = [_argument(name, parameter) for name, parameter in self._parameters.items()]
        probes = {symbol: dim if isinstance(dim, int) else _PROBE_EXTENT for symbol, dim in self._dims.items()}
        traced = trace(body, arguments, constants, probes)
        self._index_only = traced.index_only
        self._has_loops = any(node.op in LOOPS for node in walk(traced.function.body))
        self._unify(traced.function)

    def _unify(self, function: Function) -> None:
        for node in function.body.nodes:
            if node.op == "assert" and node.args[0].op == "eq":
                sides = [value for arg in node.args[0].args if (value := host_value(arg))]
                dims = [self._dims.get(side.atom.text) if side.atom else side.literal for side in sides]
                if len(dims) == 2:
                    kept, dropped = sorted(dims, key=lambda dim: isinstance(dim, str))
                    if kept is not None and isinstance(dropped, str):
                        self._dims = {symbol: kept if dim == dropped else dim for symbol, dim in self._dims.items()}

    def draw(self, draw: DrawFn) -> Case:
        from hypothesis import strategies as st

        sizes = self._sizes(draw)
        extents = {symbol: sizes[dim] if isinstance(dim, str) else dim for symbol, dim in self._dims.items()}
        limits = sorted(set(extents.values()) - {0}) or [1]
        arguments: list[Sample | int | float] = []
        for name, parameter in self._parameters.items():
            kind = parameter.dtype.kind
            if parameter.dims is None:
                numbers = {"f": (1.0, 0.5, 2.0, 0.0, -1.5, 0.1), "b": (False, True)}.get(kind, (1, 2, 3, 0, 5, 8, 17))
                arguments.append(draw(st.sampled_from(numbers)))
                continue
            shape = tuple(extents[extent_symbol(name, d)] for d in range(len(parameter.dims)))
            pattern = draw(st.sampled_from(self._patterns(name, kind)))
            below = draw(st.sampled_from([limits[0], *limits])) if pattern in INDEX_PATTERNS else 1
            arguments.append(Sample(parameter.dtype, shape, pattern, draw(st.integers(0, 999)), below))
        chunk = max(draw(st.sampled_from([1, 2, 3, 7, 16, 50])), limits[-1] // _MOST_CHUNKS)
        modes: list[Shapes] = ["literal", "uniform"]
        return Case(tuple(arguments), chunk, draw(st.just(0) | st.integers(0, 63)), draw(st.sampled_from(modes)))

    def _patterns(self, name: str, kind: str) -> tuple[str, ...]:
        if kind in "fb":
            return FLOAT_PATTERNS if kind == "f" else ("whole",)
        if name in self._index_only:
            return INDEX_PATTERNS
        # A huge integer may be the length of a loop.
        return INTEGER_PATTERNS if self._has_loops else (*INTEGER_PATTERNS, "wide")

    def _sizes(self, draw: DrawFn) -> dict[str, int]:
        from hypothesis import strategies as st

        sizes: dict[str, int] = {}
        for name in dict.fromkeys(dim for dim in self._dims.values() if isinstance(dim, str)):
            # The kind of extent is drawn apart, as a cap, so that a failure can shrink through every length below it.
            cap = draw(st.sampled_from([70, 70, 70, 8, 8, 300, 40000]))
            size = draw(st.integers(1, 40001)) % (cap + 1)
            related = [size, size, size, size, -(-size // 16) * 16, *list(sizes.values())[-1:]]
            sizes[name] = draw(st.sampled_from(related))
        fixed = max(
            (math.prod(d for d in p.dims or () if isinstance(d, int)) for p in self._parameters.values()), default=1
        )
        while sizes and max(sizes.values()) > 4 and self._points(sizes) * fixed > _MOST_POINTS:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        return sizes

    def _points(self, sizes: Mapping[str, int]) -> int:
        """One extent may stand for several dimensions of a tensor, as in a square matrix."""
        dims = [parameter.dims or () for parameter in self._parameters.values()]
        every = [
            [self._dims[extent_symbol(name, d)] for d in range(len(own))]
            for name, own in zip(self._parameters, dims, strict=True)
        ]
        return math.prod(max(size, 1) ** max(own.count(name) for own in every) for name, size in sizes.items())


def _argument(name: str, parameter: Parameter) -> TensorArgument | ScalarArgument:
    if parameter.dims is not None:
        return TensorArgument(name, parameter.dtype, len(parameter.dims))
    return ScalarArgument(name, "i" if parameter.dtype.kind == "u" else parameter.dtype.kind)

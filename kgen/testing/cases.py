"""Draws the calls that a kernel is tried on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.arrays.kernels import Kernel
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.planning.dataflow import host_value
from kgen.export.entry_points import kernel_parameters
from kgen.ir.nodes import walk
from kgen.ir.signature import Parameter
from kgen.ir.tensor import LOOPS, Function, extent_symbol
from kgen.ir.types import round_up
from kgen.runtime.launch.facts import Shapes
from kgen.testing.data import FLOAT_PATTERNS, INDEX_PATTERNS, INTEGER_PATTERNS, Sample, sample

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn

_MOST_POINTS = 1 << 19
"""The largest product of all free extents, which bounds the time of a call."""
_NEVER_HALVED = 4
"""An extent of this size is left alone, even in a call that is still too large."""
_MOST_CHUNKS = 64
"""The most rounds that the oracle is asked to make of one `tiles` loop."""
_PROBE_EXTENT = 4
"""What a named extent stands for in the one trace that finds the kernel's asserts."""

_EXTENT_CAPS = (70, 70, 70, 8, 8, 300, 40000)
"""Most extents span a few tiles, some are tiny, and a few are long enough to be split. Repeats are weights."""
_ALIGNMENT = 16
"""Some extents are rounded up to a multiple of this, since aligned sizes take other paths through the compiler."""
_CHUNKS = (1, 2, 3, 7, 16, 50)
"""The sizes of chunk in which the oracle runs `tiles` loops."""
_SCALARS = {"f": (1.0, 0.5, 2.0, 0.0, -1.5, 0.1), "b": (False, True)} | dict.fromkeys("iu", (1, 2, 3, 0, 5, 8, 17))
"""The values of a scalar argument, by its kind. A failing call shrinks toward the first."""
_LAST_SEED, _LAST_SCHEDULE = 999, 63
"""The greatest seed of a sample, and the greatest `schedule` of `compare`, that are drawn."""


class Case(NamedTuple):
    """One call of a kernel, small enough to compare and to remember. The last three fields are options of `compare`."""

    arguments: tuple[Sample | int | float | None, ...]
    chunk: int
    schedule: int
    shapes: Shapes

    def values(self) -> list[Any]:
        """The arguments themselves, with each array made from its description."""
        return [sample(*x) if isinstance(x, Sample) else x for x in self.arguments]


class Cases:
    """The calls that fit a kernel's signature and its asserts on extents."""

    def __init__(self, kernel: Kernel, signature: str | None, constants: Mapping[str, Any]) -> None:
        declared = kernel_parameters(kernel, signature, constants)
        dims = {extent_symbol(name, d): dim for name, p in declared.items() for d, dim in enumerate(p.dims or ())}
        arguments = [_argument(name, parameter) for name, parameter in declared.items()]
        probes = {symbol: dim if isinstance(dim, int) else _PROBE_EXTENT for symbol, dim in dims.items()}
        traced = trace(kernel.__kgen_function__, arguments, constants, probes)
        dims = _unified(dims, traced.function)
        self.parameters = {name: _with_dims(name, parameter, dims) for name, parameter in declared.items()}
        """The signature, in which extents that must be equal have one name or number."""
        self.index_only = traced.index_only
        """The names of the arguments whose elements are used only as indices."""
        self._has_loops = any(node.op in LOOPS for node in walk(traced.function.body))
        self._shapes = {name: p.dims for name, p in self.parameters.items() if p.dims is not None}
        self._literal_size = max((_literal_size(parameter) for parameter in declared.values()), default=1)

    def draw(self, draw: DrawFn) -> Case:
        """One call, from Hypothesis' source of choices."""
        from hypothesis import strategies as st

        sizes = self._sizes(draw)
        shapes = {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
            for name, dims in self._shapes.items()
        }
        extents = sorted({extent for shape in shapes.values() for extent in shape if extent}) or [1]
        arguments: list[Sample | int | float | None] = []
        for name, parameter in self.parameters.items():
            if name not in shapes:
                arguments.append(None if parameter.is_none else draw(st.sampled_from(_SCALARS[parameter.dtype.kind])))
                continue
            pattern = draw(st.sampled_from(self._patterns(name, parameter.dtype.kind)))
            # Indices below the least extent are valid whatever they index, so that one is twice as likely.
            below = draw(st.sampled_from([extents[0], *extents])) if pattern in INDEX_PATTERNS else 1
            arguments.append(Sample(parameter.dtype, shapes[name], pattern, draw(st.integers(0, _LAST_SEED)), below))
        chunk = max(draw(st.sampled_from(_CHUNKS)), extents[-1] // _MOST_CHUNKS)
        schedule = draw(st.just(0) | st.integers(0, _LAST_SCHEDULE))
        modes: list[Shapes] = ["literal", "uniform"]
        return Case(tuple(arguments), chunk, schedule, draw(st.sampled_from(modes)))

    def _patterns(self, name: str, kind: str) -> tuple[str, ...]:
        """The patterns of `sample` that suit a tensor argument."""
        if kind in "fb":
            return FLOAT_PATTERNS if kind == "f" else ("whole",)
        if name in self.index_only:
            return INDEX_PATTERNS
        # A huge integer may be the length of a loop.
        return INTEGER_PATTERNS if self._has_loops else (*INTEGER_PATTERNS, "wide")

    def _sizes(self, draw: DrawFn) -> dict[str, int]:
        """A value for each named extent."""
        from hypothesis import strategies as st

        sizes: dict[str, int] = {}
        for name in dict.fromkeys(dim for dims in self._shapes.values() for dim in dims if isinstance(dim, str)):
            # The cap and the size are drawn apart, so that a failure can shrink through every size below the cap.
            cap = draw(st.sampled_from(_EXTENT_CAPS))
            size = draw(st.integers(1, max(_EXTENT_CAPS) + 1)) % (cap + 1)
            # Mostly that size. At times it is aligned, or the same as the extent before it.
            previous = list(sizes.values())[-1:]
            sizes[name] = draw(st.sampled_from([size, size, size, size, round_up(size, _ALIGNMENT), *previous]))
        while sizes and max(sizes.values()) > _NEVER_HALVED and self._points(sizes) > _MOST_POINTS:
            largest = max(sizes, key=lambda name: sizes[name])
            sizes[largest] //= 2
        return sizes

    def _points(self, sizes: Mapping[str, int]) -> int:
        """A measure of a call's work: the product of its extents."""
        points = self._literal_size
        for name, size in sizes.items():
            # One extent may stand for several dimensions of a tensor, as in a square matrix.
            repeats = max(dims.count(name) for dims in self._shapes.values())
            points *= max(size, 1) ** repeats
        return points


def _unified(dims: dict[str, int | str], function: Function) -> dict[str, int | str]:
    """Gives one name or number to extents that the function asserts to be equal. `dims` is by extent symbol."""
    for node in function.body.nodes:
        if node.op == "assert" and node.args[0].op == "eq":
            sides = [value for arg in node.args[0].args if (value := host_value(arg))]
            equal = [dims.get(side.atom.text) if side.atom else side.literal for side in sides]
            if len(equal) == 2:
                kept, dropped = sorted(equal, key=lambda dim: isinstance(dim, str))  # A number wins over a name.
                if kept is not None and isinstance(dropped, str):
                    dims = {symbol: kept if dim == dropped else dim for symbol, dim in dims.items()}
    return dims


def _with_dims(name: str, parameter: Parameter, dims: Mapping[str, int | str]) -> Parameter:
    """A parameter with the extents that `dims` has for it."""
    if parameter.dims is None:
        return parameter
    return Parameter(parameter.dtype, tuple(dims[extent_symbol(name, d)] for d in range(len(parameter.dims))))


def _literal_size(parameter: Parameter) -> int:
    """The product of the extents that the signature gives as numbers."""
    return math.prod(dim for dim in parameter.dims or () if isinstance(dim, int))


def _argument(name: str, parameter: Parameter) -> TensorArgument | ScalarArgument:
    """A parameter of a signature, as the front end takes it."""
    if parameter.dims is not None:
        return TensorArgument(name, parameter.dtype, len(parameter.dims))
    return ScalarArgument(name, "i" if parameter.dtype.kind == "u" else parameter.dtype.kind, None, parameter.is_none)

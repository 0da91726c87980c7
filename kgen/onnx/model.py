"""A loaded ONNX model: its weights on a device, and the checks of a call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, asarray
from kgen.arrays.autograd.history import is_recorded
from kgen.arrays.conversion import Host
from kgen.arrays.tracer import tracer
from kgen.errors import CallArgumentError, CompileError, Error, PrecisionWarning, ShapeError
from kgen.ir.signature import Parameter
from kgen.ir.types import DType, bf16, f16, f32
from kgen.onnx.graph import Network, TensorInfo, printable
from kgen.onnx.interpreter import GraphInterpreter
from kgen.onnx.operators import OPERATORS
from kgen.onnx.overflow import checked_cast, nodes_that_may_overflow
from kgen.onnx.patterns import recognise
from kgen.onnx.placement import place_values
from kgen.onnx.replays import Replays
from kgen.onnx.simplifying import remove_unused, simplify
from kgen.onnx.support import require_support
from kgen.onnx.values import as_tensor, dtype_of, upload
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.symbolic import Symbolic
from kgen.source import warn

_F16 = np.finfo(np.float16)
_USUAL_BATCH, _USUAL_LENGTH, _USUAL_SIDE = 1, 128, 224
"""The typical extents of a bundle, if none are given: of a first dimension, of any other, and of an image's sides."""
_IMAGE_RANK = 4
_TOTAL_LENGTH = re.compile(r"^total_|^past_\w*_(1|sequence_length)$")
"""Matches the names that exporters give to a past and a new length together, as `_identifier` spells them."""


class Model:
    """An ONNX model on a device. Call it with its inputs, by position or by name.

    It gives one array or a tuple of them: NumPy's if no input is a `kg.Array`, as a kernel does.
    """

    def __init__(self, name: str, network: Network, device: Device | str | None, dtype: Any) -> None:
        weight_type = f32 if dtype is None else conversion.as_dtype(dtype)
        if weight_type not in (f32, f16, bf16):
            raise CallArgumentError(f"dtype is {weight_type}, and weights can be stored as f32, f16 or bf16")
        self.__name__, self.__doc__ = name, network.doc
        self.inputs = tuple(network.inputs)
        """The `name`, `dtype` and `shape` of each input. An extent is a number, a name, or None."""
        self.outputs = tuple(network.outputs)
        """The `name`, `dtype` and `shape` of each output."""
        self.device = discovery.current_device() if device is None else discovery.device(device)
        require_support(name, network)
        simplify(network)
        recognise(network, place_values(network).host)
        remove_unused(network)
        placement = place_values(network)
        self._host_inputs = placement.host.intersection(network.graph.inputs)
        with self.device:
            self._weights, halved = _upload_weights(network, placement.weights, weight_type)
        # A single number stays on the host, and reaches the ops as a scalar.
        host = {key: value for key, value in network.constants.items() if key in placement.host or value.size <= 1}
        may_overflow = nodes_that_may_overflow(network)
        self._interpreter = GraphInterpreter(
            network.graph, host, self._weights, halved, placement.settings, may_overflow
        )
        # A replay runs no Python, so it can neither look at an input nor read a shape back. The oracle gains nothing.
        reads_back = any(OPERATORS[node.op].reads_back for node in network.graph.walk())
        needs_python = reads_back or self._host_inputs or not placement.settings <= placement.host
        self._replays = None if needs_python or self.device._context is None else Replays(self._run)
        if doubles := [x.name for x in (*self.inputs, *self.outputs) if x.name in network.wide and x.dtype == f32]:
            warn(f"{name} has {doubles[0]!r} in float64, and kgen computes it in f32", PrecisionWarning)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        given = self._bind(args, named)
        arrays = [value for value in given if isinstance(value, Array)]
        with arrays[0].device if arrays else self.device:
            inputs = [self._checked(info, value) for info, value in zip(self.inputs, given, strict=True)]
            results: list[Any]
            if self._replays and not (tracer.get() or is_recorded([*inputs, *self._weights.values()])):
                results = self._replays(inputs)
            else:
                results = self._run(*inputs)
            if not arrays and not any(isinstance(value, Symbolic) for value in given):
                results = [result.numpy() for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, *inputs: Any) -> list[Array]:
        """Gives the outputs. One that shares memory with a weight, an input or an earlier output is copied."""
        outputs = self._interpreter.run(inputs)
        taken = {_memory_of(x) for x in (*self._weights.values(), *inputs) if isinstance(x, Array)}
        results = []
        for output in outputs:
            results.append(output.copy() if _memory_of(output) in taken else output)
            taken.add(_memory_of(output))
        return results

    def state_dict(self) -> dict[str, Array]:
        """The weights on the device, under the file's names."""
        return dict(self._weights)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_described, infos)) for infos in (self.inputs, self.outputs))
        return f"<kgen model {self.__name__}({inputs}) -> ({outputs}) on {self.device.name}>"

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        """Gives the inputs of a call in the model's order, or raises if they do not match its names."""
        names = [info.name for info in self.inputs]
        rest = names[len(args) :]
        if len(args) > len(names):
            problem = f"it was given {len(args)}"
        elif extra := [name for name in named if name not in rest]:
            problem = f"{extra[0]!r} is given twice" if extra[0] in names else f"it has no input {extra[0]!r}"
        elif missing := [name for name in rest if name not in named]:
            problem = f"{missing[0]!r} is missing"
        else:
            return [*args, *(named[name] for name in rest)]
        raise ShapeError(f"{self.__name__} takes ({', '.join(map(_described, self.inputs))}), but {problem}")

    def _checked(self, info: TensorInfo, value: Any) -> Any:
        """Checks an input, and gives it in the file's type, on the host or on the device as the graph wants."""
        name = printable(info.name)
        tensor = as_tensor(value) if isinstance(value, Array | Symbolic) else conversion.as_host(value, name)
        own = dtype_of(tensor) if isinstance(value, Array | Symbolic) else conversion.argument_type(tensor.dtype, name)
        loses_fractions = own.kind == "f" and info.dtype.kind != "f" and tensor.size
        if loses_fractions or not _fits(tensor.shape, info):
            raise ShapeError(f"{name} is {own}{list(tensor.shape)}, but {self.__name__} takes {_described(info)}")
        if isinstance(value, Symbolic):
            return tensor
        if isinstance(value, Array):
            if info.name in self._host_inputs:
                return value.detach().numpy()
            return checked_cast(value, info.dtype, f"an element of {name}")
        if info.name in self._host_inputs:
            return tensor.astype(np.int64) if info.dtype.kind == "i" else tensor.astype(info.dtype._numpy_name)
        return asarray(tensor, info.dtype)

    def __kgen_parameters__(self, given: Sequence[Parameter] | None) -> tuple[dict[str, Parameter], dict[str, int]]:
        """The parameters by name, and a usual value for each named extent. `kg.compile` asks for them.

        They are those of the signature that was `given`, or else the file's.
        """
        if given is None:
            identifiers: dict[str, str] = {}
            given = [self._parameter(info, identifiers) for info in self.inputs]
        if len(given) != len(self.inputs):
            inputs = ", ".join(map(_described, self.inputs))
            raise CompileError(f"the signature lists {len(given)} arguments, but {self.__name__} takes ({inputs})")
        usual: dict[str, int] = {}
        for dims in (parameter.dims or () for parameter in given):
            other = _USUAL_SIDE if len(dims) == _IMAGE_RANK else _USUAL_LENGTH
            for dimension, extent in enumerate(dims):
                if isinstance(extent, str):
                    # A decoder's mask covers both the past and the new tokens.
                    parts = 2 if _TOTAL_LENGTH.search(extent) else 1
                    usual.setdefault(extent, parts * other if dimension else _USUAL_BATCH)
        return {info.name: parameter for info, parameter in zip(self.inputs, given, strict=True)}, usual

    def _parameter(self, info: TensorInfo, identifiers: dict[str, str]) -> Parameter:
        """Gives an input as a parameter of a signature. An integer that a shape depends on is a scalar there."""
        if info.shape is None:
            raise CompileError(f"the file gives no rank for {info.name!r}", remedy="Give a signature.")
        if info.name in self._host_inputs and not info.shape and info.dtype.kind == "i":
            return Parameter(info.dtype, None)
        dims = [
            extent if isinstance(extent, int) else _identifier(extent or f"{info.name}_{dimension}", identifiers)
            for dimension, extent in enumerate(info.shape)
        ]
        return Parameter(info.dtype, tuple(dims))


def _upload_weights(network: Network, names: Sequence[str], dtype: DType) -> tuple[dict[str, Array], dict[str, DType]]:
    """Gives these constants on the default device, and the file's type for each that was narrowed to `dtype`."""
    weights, halved = {}, {}
    for name in names:
        value = network.constants[name]
        if dtype != f32 and _can_halve(value, dtype):
            halved[name] = f32
        try:
            weights[name] = upload(value, dtype if name in halved else None)
        except Error as error:
            error.message = f"in the weight {name!r}: {error.message}"
            raise
    return weights, halved


def _identifier(name: str, identifiers: dict[str, str]) -> str:
    """Gives the name of an extent in a form that a signature can hold. `identifiers` has those made so far."""
    if name not in identifiers:
        identifier = re.sub(r"\W+|^(?=\d)", "_", name)
        while identifier in identifiers.values():
            identifier += "_"
        identifiers[name] = identifier
    return identifiers[name]


def _described(info: TensorInfo) -> str:
    extents = ["..."] if info.shape is None else ["?" if extent is None else str(extent) for extent in info.shape]
    return printable(f"{info.name}: {info.dtype}[{', '.join(extents)}]")


def _fits(shape: Sequence[Any], info: TensorInfo) -> bool:
    """Whether a shape has an input's rank and its fixed extents. Files often give one name to extents that differ."""
    if info.shape is None:
        return True
    pairs = zip(shape, info.shape, strict=False)
    return len(shape) == len(info.shape) and all(got == want for got, want in pairs if isinstance(want, int))


def _can_halve(weight: Host, dtype: DType) -> bool:
    """Whether a weight is an f32 matrix, filter or table whose magnitude suits the narrow type.

    Vectors stay. They take little room, and hold such things as variances and frequencies, which need their digits.
    """
    if dtype_of(weight) != f32 or sum(extent > 1 for extent in weight.shape) < 2:
        return False
    largest = np.abs(weight[np.isfinite(weight)]).max(initial=0)
    return dtype == bf16 or bool(largest == 0 or _F16.smallest_normal <= largest <= _F16.max)


def _memory_of(x: Array) -> object:
    """Gives a key that arrays share if they share memory. A deferred array has none yet, and no views."""
    return x._storage or id(x)

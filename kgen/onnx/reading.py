"""Reads an ONNX file into a `Network`. The file is data: nothing in it is run, or taken on trust."""

from __future__ import annotations

import contextlib
import graphlib
import os
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto

from kgen.arrays.conversion import Host
from kgen.errors import Error
from kgen.ir.types import f32
from kgen.onnx.graph import Network, OnnxGraph, OnnxNode, TensorInfo, printable
from kgen.onnx.operators import OPERATORS
from kgen.onnx.values import WIDE_TYPES, device_type, numpy_type, type_problem

_OLDEST_OPSET = 7
"""Before this, operators broadcast by other rules."""
_WIDENED: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
"""Quantised constants of four bits are given a byte for each element."""
_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_LIBRARY_ERRORS = (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    b"<": "a web page or other markup, as a failed download leaves",
    b"PK\x03\x04": "a ZIP archive, such as torch.save writes; export the model with torch.onnx.export",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}
"""What people have in place of a model, by how it starts."""


class _Damaged(Exception):
    """The file breaks a rule of the format."""


def read_model(path: Path) -> Network:
    """Reads a model, or raises an error that says what is wrong with its file."""
    model = _parse(path)
    try:
        return _Reader(path, _with_functions_inlined(model)).network()
    except _Damaged as problem:
        raise Error(f"{path} is damaged: {problem}") from None


def _parse(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    with contextlib.suppress(DecodeError):
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        if model.graph.output and model.opset_import:
            return model
    other = next((what for start, what in _OTHER_FILES.items() if content.startswith(start)), None)
    raise Error(f"{path} is {other or ('no ONNX model, or is cut short' if content else 'empty')}")


def _with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Writes out the model's own functions, and ONNX's definition of each operator that kgen lacks."""
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
    except _LIBRARY_ERRORS as error:
        raise _Damaged(f"its functions cannot be inlined: {error}") from None
    missing = {_operator_name(node) for node in _all_nodes(model.graph)} - OPERATORS.keys()
    schemas: list[Any] = [onnx.defs.get_schema(name) for name in sorted(missing) if onnx.defs.has(name)]
    defined = [("", schema.name) for schema in schemas if schema.has_function or schema.has_context_dependent_function]
    if defined:
        # If this fails, the operators stay, and are reported as unsupported.
        with contextlib.suppress(*_LIBRARY_ERRORS):
            typed = onnx.shape_inference.infer_shapes(model)
            model = onnx.inliner.inline_selected_functions(typed, defined, inline_schema_functions=True)
    return model


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g)


def _text(field: str | bytes) -> str:
    """A string from the file. Protobuf gives bytes for one that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _operator_name(node: onnx.NodeProto) -> str:
    domain, op = _domain(node.domain), _text(node.op_type)
    return f"{domain}.{op}" if domain else op


class _Reader:
    """Turns one model's protocol buffers into plain objects."""

    def __init__(self, path: Path, model: onnx.ModelProto) -> None:
        self._path, self._model = path, model
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._constants: dict[str, Host] = {}
        self._four_bit: set[str] = set()
        self._names: set[str] = set()
        self._problems: list[str] = []

    def network(self) -> Network:
        opset, newest = self._opsets.get("", _OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if opset < _OLDEST_OPSET:
            message = f"{self._path} has opset {opset}, and kgen reads {_OLDEST_OPSET} and later"
            raise Error(message, remedy="Export it again, or convert it with onnx.version_converter.")
        if opset > newest:
            message = f"{self._path} has opset {opset}, and the package onnx knows {newest}"
            raise Error(message, remedy="Upgrade onnx, or export the model with an earlier opset.")
        proto = self._model.graph
        graph = self._graph(proto, ChainMap())
        for node in graph.walk():
            if self._four_bit.isdisjoint(node.inputs):
                continue
            if node.op == "com.microsoft.GatherBlockQuantized":
                node.attributes["four_bit"] = True
            elif not node.op.endswith("DequantizeLinear"):
                self._problems.append(f"{printable(node.op)} on four-bit integers")
        inputs = [self._info(value) for value in _true_inputs(proto)]
        outputs = [self._info(value) for value in proto.output]
        wide = {each.name for each in (*proto.input, *proto.output) if each.type.tensor_type.elem_type in WIDE_TYPES}
        return Network(graph, self._constants, inputs, outputs, _text(self._model.doc_string), self._problems, wide)

    def _info(self, value: onnx.ValueInfoProto) -> TensorInfo:
        kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
        problem = type_problem(tensor.elem_type) if kind == "tensor_type" else "a type that is no tensor's"
        if problem:
            self._problems.append(f"{problem} in an input or output")
        shape = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
        return TensorInfo(value.name, f32 if problem else device_type(tensor.elem_type), shape)

    def _graph(self, proto: onnx.GraphProto, outer: ChainMap[str, str]) -> OnnxGraph:
        """Reads a graph. `outer` has the unique name of each value that the graphs around it define."""
        scope = outer.new_child()
        if proto.sparse_initializer:
            self._problems.append("sparse initialisers")
        for sparse in proto.sparse_initializer:
            self._define(sparse.values.name, scope)
        inputs = [self._define(value.name, scope) for value in _true_inputs(proto)]
        for tensor in proto.initializer:
            self._add_constant(self._define(tensor.name, scope), tensor)
        outputs = [[self._define(name, scope) if name else "" for name in node.output] for node in proto.node]
        nodes = [self._node(node, names, scope) for node, names in zip(proto.node, outputs, strict=True)]
        ordered = _sorted([node for node in nodes if node is not None])
        return OnnxGraph(inputs, ordered, [_find(value.name, scope) for value in proto.output])

    def _define(self, name: str, scope: ChainMap[str, str]) -> str:
        """Gives a value its name in the network: its own, unless another graph of the model has used that."""
        if not isinstance(name, str) or name in scope.maps[0]:
            raise _Damaged(f"it defines {name!r} twice" if isinstance(name, str) else f"{name!r} is not UTF-8")
        unique = name
        while unique in self._names:
            unique += f".{len(self._names)}"
        self._names.add(unique)
        scope[name] = unique
        return unique

    def _node(self, proto: onnx.NodeProto, outputs: list[str], scope: ChainMap[str, str]) -> OnnxNode | None:
        """Reads a node. A Constant gives none, since its value joins the constants."""
        op = _operator_name(proto)
        if not any(outputs):
            raise _Damaged(f"a node of {printable(op)} has no output")
        if op == "Constant" and len(proto.attribute) == 1:
            (attribute,) = proto.attribute
            if attribute.name == "value":
                self._add_constant(outputs[0], attribute.t)
                return None
            if attribute.name in _CONSTANT_TYPES:
                self._constants[outputs[0]] = np.array(
                    self._attribute(attribute, scope), _CONSTANT_TYPES[attribute.name]
                )
                return None
        inputs = [_find(name, scope) if name else "" for name in proto.input]
        attributes = {_text(attribute.name): self._attribute(attribute, scope) for attribute in proto.attribute}
        node = OnnxNode(op, inputs, outputs, attributes, _text(proto.name), self._opsets.get(_domain(proto.domain), 0))
        for names in node.inputs, node.outputs:
            while names and not names[-1]:
                names.pop()
        return node

    def _attribute(self, attribute: AttributeProto, scope: ChainMap[str, str]) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scope)
            case AttributeProto.TENSOR:
                return self._tensor(attribute.t)
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.STRINGS:
                return list(map(_text, attribute.strings))
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return onnx.helper.get_attribute_value(attribute)
        self._problems.append(f"an attribute {printable(_text(attribute.name))} of a kind that kgen does not read")
        return None

    def _add_constant(self, name: str, tensor: TensorProto) -> None:
        self._constants[name] = self._tensor(tensor)
        if tensor.data_type in _WIDENED:
            self._four_bit.add(name)

    def _tensor(self, tensor: TensorProto) -> Host:
        code = tensor.data_type
        if code not in _WIDENED and (problem := type_problem(code)):
            self._problems.append(f"{problem} in a constant")
            return np.zeros(())
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            if tensor.data_location != TensorProto.EXTERNAL:
                array = onnx.numpy_helper.to_array(tensor)
            elif code in _WIDENED:
                packed = self._external_bytes(tensor).tobytes()
                array = onnx.numpy_helper.to_array(TensorProto(data_type=code, dims=tensor.dims, raw_data=packed))
            else:
                array = self._external_bytes(tensor).view(numpy_type(code)).reshape(tuple(tensor.dims))
        except (ValueError, TypeError) as error:
            raise _Damaged(f"the data of {tensor.name!r} does not fit its shape and type: {error}") from None
        return np.asarray(array, _WIDENED.get(code))

    def _external_bytes(self, tensor: TensorProto) -> Host:
        """The bytes of a tensor that lies in another file."""
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        file = self._data_file(entries.get("location", ""))
        try:
            size = file.stat().st_size
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise Error(f"{file} is cut short, or is another model's: {tensor.name!r} lies past its end")
            return np.fromfile(file, np.uint8, length, offset=offset)
        except OSError as error:
            remedy = "Keep the model's data file beside it, under the name that it was exported with."
            message = f"cannot read {printable(str(file))}, which holds the weights of {self._path}: {error.strerror}"
            raise Error(message, remedy=remedy) from None

    def _data_file(self, location: str) -> Path:
        """The file that a tensor's location names, which must be in the model's folder.

        A model that is a symbolic link has two folders. Hugging Face's cache links both files into one other folder.
        """
        file = self._path.parent / location
        folders = Path(os.path.realpath(self._path.parent)), Path(os.path.realpath(self._path)).parent
        is_relative = bool(location) and not Path(location).anchor and ".." not in Path(location).parts
        if not (is_relative and any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders)):
            raise Error(f"{self._path} keeps weights in {location!r}, and kgen reads them only from the model's folder")
        return file


def _true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs of a graph, without the initialisers that older files list among them."""
    initialised = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initialised]


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return _text(dimension.dim_param) if dimension.dim_param not in ("", "?") else None


def _find(name: str, scope: MutableMapping[str, str]) -> str:
    if name not in scope:
        raise _Damaged(f"nothing gives {name!r} a value")
    return scope[name]


def _sorted(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Puts the nodes in an order in which they can run. That is the file's, unless a tool has shuffled them."""
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    needs = {place: [places[name] for name in node.reads() if name in places] for place, node in enumerate(nodes)}
    if all(earlier < place for place, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise _Damaged(f"{nodes[error.args[1][0]]} depends on itself") from None

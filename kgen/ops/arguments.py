"""What every op does with its arguments, so that its body sees only `kg.Array`s on one device."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from types import NoneType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, upload
from kgen.errors import BoundsError, CallArgumentError, DeviceError, Error, ShapeError
from kgen.ir.types import i32
from kgen.ops.keywords import call_translated, fits
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.layout import Shape, broadcasts, layout_of
from kgen.runtime.symbolic import Placeholder, as_integer, is_unit
from kgen.source import is_library_file, located

Data = Any
"""A `kg.Array`, or anything that NumPy reads as an array."""
Axes = int | Sequence[int] | None

NUMBERS = (int, float, np.number, np.bool_)

_P = ParamSpec("_P")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Choice = TypeVar("_Choice", bound=str | None)
as_dtype = conversion.as_dtype


def op(
    *tensors: str,
    indices: Sequence[str] = (),
    operands: Sequence[str] = (),
    lists: Sequence[str] = (),
    rare: Sequence[str] = (),
) -> Callable[[Callable[_P, Any]], Callable[_P, Any]]:
    """Makes a function of Arrays an op: NumPy in gives NumPy out, and errors name it and point at its caller.

    Each argument is the name of a parameter that holds data. One whose default is None may be None. `tensors` are
    uploaded as they are. `indices` are narrowed from 64 bits with no warning, `operands` may also stay numbers, and
    `lists` hold several tensors.

    `rare` is for operands that are seldom given, such as `where`. To keep calls quick, they are not checked when the
    rest are Arrays, so the function must pass them to `resident` itself.
    """
    roles = dict.fromkeys(tensors, "tensor")
    for role, names in (("indices", indices), ("operand", operands), ("list", lists), ("operand", rare)):
        roles |= dict.fromkeys(names, role)

    def decorate(function: Callable[_P, Any]) -> Callable[_P, Any]:
        # `source.note_site` finds the name of a running op by the name of this variable.
        op_name = function.__name__
        signature = inspect.signature(function)
        places = [
            (list(signature.parameters).index(name), name, _ready_types(signature.parameters[name], role))
            for name, role in roles.items()
            if name not in rare
        ]
        is_variadic = [signature.parameters[name].kind for name in roles] == [inspect.Parameter.VAR_POSITIONAL]

        @functools.wraps(function)
        def call(*args: _P.args, **keywords: _P.kwargs) -> Any:
            try:
                if is_variadic and set(map(type, args[places[0][0] :])) == {Array}:
                    return function(*args, **keywords)
                # The quick path, written in line: some argument is an Array, and none needs an upload.
                is_resident = not places
                for place, name, kinds in places:
                    kind = type(args[place] if place < len(args) else keywords.get(name))
                    if kind not in kinds:
                        break
                    is_resident = is_resident or kind is Array
                else:
                    if is_resident:
                        return function(*args, **keywords)
                return _call_with_uploads(function, signature.bind(*args, **keywords), roles)
            except Error as error:
                raise blamed(error, op_name) from None
            except TypeError:
                if fits(signature, args, keywords):
                    raise
            # The arguments do not fit the op's own signature.
            try:
                return call_translated(call, signature, args, keywords)
            except Error as error:
                raise blamed(error, op_name) from None

        call.__dict__["takes_list"] = bool(lists)
        return call

    return decorate


def named(function: _Function, name: str, doc: str | None) -> _Function:
    """Gives a name and a docstring to one of several ops that a function makes."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _holds_several(parameter: inspect.Parameter, role: str) -> bool:
    """Whether a parameter takes several arrays, as a list or as `*args`."""
    return role == "list" or parameter.kind == parameter.VAR_POSITIONAL


def _ready_types(parameter: inspect.Parameter, role: str) -> set[type]:
    """The types of an argument that needs no upload."""
    if _holds_several(parameter, role):
        return set()
    types: set[type] = {Array}
    if role == "operand":
        types |= {int, float, bool}
    if parameter.default is None:
        types.add(NoneType)
    return types


def _call_with_uploads(function: Callable[..., Any], bound: inspect.BoundArguments, roles: dict[str, str]) -> Any:
    """Calls an op with all of its data on one device. If none of that was an Array, the results are read back."""
    parameters = bound.signature.parameters
    given = {
        name: value
        for name, value in bound.arguments.items()
        if name in roles and (value is not None or parameters[name].default is not None)
    }
    several = {name for name in given if _holds_several(parameters[name], roles[name])}
    for name in several:
        if not isinstance(given[name], list | tuple | Array | np.ndarray):
            raise CallArgumentError(f"{name} must be a list of arrays, not a {type(given[name]).__name__}")
        given[name] = tuple(given[name])
    every = [item for name, value in given.items() for item in (value if name in several else [value])]

    def run(device: Device) -> Any:
        for name, value in given.items():
            if name in several:
                bound.arguments[name] = tuple(resident(item, name, device, roles[name]) for item in value)
            else:
                bound.arguments[name] = resident(value, name, device, roles[name])
        with device:
            return function(*bound.args, **bound.kwargs)

    for item in every:
        if isinstance(item, Array):
            return run(item.device)
    device = discovery.current_device()
    try:
        return _downloaded(run(device))
    except DeviceError as error:
        if not device._fallback:
            raise
        import logging

        message = "%s failed on %s, and runs on the CPU: %s"
        logging.getLogger("kgen").warning(message, function.__name__, device.name, error.message)
    return _downloaded(run(discovery.device("cpu")))


def resident(value: Data, name: str, device: Device, role: str = "tensor") -> Any:
    """`value` as an Array, uploaded to `device` if it is not one."""
    if isinstance(value, Array) or (role == "operand" and isinstance(value, (NUMBERS, Placeholder))):
        return value
    host = conversion.as_host(value, name)
    dtype = conversion.argument_type(host.dtype, name)
    if role == "indices" and not host.size and isinstance(value, list | tuple):
        dtype = i32
    elements = conversion.to_elements(host, dtype, name)
    if role != "indices" and isinstance(value, np.ndarray):
        conversion.warn_if_narrowed(host, dtype, name)
    return upload(elements, layout_of(device, dtype, host.shape), name)


def _downloaded(result: Any) -> Any:
    """A result with NumPy arrays in place of Arrays. One that requires a gradient stays, so that it keeps it."""
    if isinstance(result, tuple):
        parts = [_downloaded(part) for part in result]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    if isinstance(result, list):
        return [_downloaded(part) for part in result]
    return result.numpy() if isinstance(result, Array) and not result.requires_grad else result


def blamed(error: Error, name: str) -> Error:
    """Makes `error` name the op that the user called, and point at that call unless it points at their code."""
    if "_is_late" in error.__dict__:  # A device reported it for an earlier call.
        return error
    # An op that calls another replaces that one's name by its own.
    cause = error.__dict__.setdefault("_cause", error.message)
    error.message = f"{name}: {cause}"
    if error.at is None or is_library_file(error.at.file):
        if error.at and isinstance(error, BoundsError):
            error.remedy = "Keep each index within its dimension."
        error.at = None
    return located(error)


def integer(value: Any, name: str, least: int | None = None) -> int:
    """The option `name` as an integer of at least `least`. A named extent stays one."""
    try:
        number: int = as_integer(value)
    except TypeError:
        raise CallArgumentError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise CallArgumentError(f"{name} must be at least {least}, not {number}")
    return number


def number(value: Any, name: str) -> float:
    """The option `name` as a float. An array is refused, so that no gradient is lost."""
    if not isinstance(value, NUMBERS):
        raise CallArgumentError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)


def probability(value: Any, name: str) -> float:
    """The option `name` as a float from 0 to 1."""
    checked = number(value, name)
    if not 0 <= checked <= 1:
        raise CallArgumentError(f"{name} must be from 0 to 1, not {value}")
    return checked


def one_of(value: Any, name: str, choices: Collection[_Choice]) -> _Choice:
    """The option `name`, which must be one of some strings, or None where that is among them."""
    for choice in choices:
        if isinstance(value, str | None) and value == choice:
            return choice
    raise CallArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def present(*optional: Data) -> list[Data]:
    """The optional arrays that were given."""
    return [x for x in optional if x is not None]


def is_sequence(value: Any) -> bool:
    """Whether an option holds several items: it is a list or the like, or an array that has dimensions."""
    if isinstance(value, Array | np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integers(value: Any, name: str) -> tuple[int, ...]:
    """The option `name`, which is one integer or a sequence of them, as a tuple."""
    is_several = isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return tuple([integer(item, name) for item in value]) if is_several else (integer(value, name),)


def as_shape(value: Any, name: str = "shape") -> Shape:
    """The option `name` as a shape."""
    shape = integers(value, name)
    if any(extent < 0 for extent in shape):
        raise CallArgumentError(f"{name} is {shape}, and no extent may be negative")
    return shape


def axis_of(axis: Any, ndim: int, name: str = "axis") -> int:
    """The dimension that an option names, counted from the front."""
    place = axis if type(axis) is int else integer(axis, name)
    if not -ndim <= place < ndim:
        dimensions = "1 dimension" if ndim == 1 else f"{ndim} dimensions"
        raise CallArgumentError(f"{name} {place} is out of range for an array of {dimensions}")
    return place % ndim


def axes_of(axis: Axes, ndim: int, name: str = "axis") -> tuple[int, ...]:
    """The dimensions that an option names, counted from the front and in the order given. None names them all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([axis_of(item, ndim, name) for item in integers(axis, name)])
    if len(set(axes)) < len(axes):
        raise CallArgumentError(f"{name} {axis} names a dimension twice")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy broadcasts these to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for place, extent in enumerate(shape, len(result) - len(shape)):
            if is_unit(extent):
                continue
            if not broadcasts(result[place], extent):
                raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
            result[place] = extent
    return tuple(result)

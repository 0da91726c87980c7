"""Modules: trees of parameters, found through their attributes."""

from __future__ import annotations

import inspect
import itertools
import reprlib
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import kgen as kg
from kgen.arrays import conversion
from kgen.arrays.array import Array, is_parameter, parameter_like
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import DType
from kgen.ops.arguments import as_dtype
from kgen.ops.creation import Place
from kgen.runtime import discovery

_PARAMETER, _BUFFER, _TRANSIENT = "parameter", "buffer", "transient buffer"
"""The roles of an array in a module. A transient buffer is left out of the `state_dict`."""


class Mismatch(NamedTuple):
    """The keys that a module has and a loaded state lacks, and the other way round."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Member(NamedTuple):
    """An Array or a Module that a module holds, and where it is held: `holder[place]` is `value`."""

    key: str
    """Its dotted name, as in a `state_dict`."""
    value: Any
    holder: Any
    """A module's `__dict__`, or a list, tuple or dict within that."""
    place: Any


def _members_in(value: Any, key: str, holder: Any, place: Any) -> Iterator[_Member]:
    """The Arrays and Modules in an attribute, through lists, tuples and dicts."""
    if isinstance(value, Array | Module):
        yield _Member(key, value, holder, place)
    elif isinstance(value, list | tuple | dict):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members_in(item, f"{key}.{inner}", value, inner)


class Module:
    """The base of layers and models: subclass it and write `forward`.

    An attribute that holds an array made with `requires_grad=True` is a parameter, and stays one if it is frozen later.
    One that holds a Module is a child. Lists, tuples and dicts of either are searched too.
    """

    _training = True

    @property
    def training(self) -> bool:
        """Whether dropout and batch norm act as they do in training."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        """Whether it is in training mode. A captured function that reads this is recorded for each mode."""
        self._training = bool(mode)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """Computes the result. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.forward(*args, **keywords)

    @property
    def _buffer_roles(self) -> dict[str, str]:
        """The role of each attribute that is a buffer.

        It is made at first use, so a subclass need not call `__init__`.
        """
        roles: dict[str, str] = self.__dict__.setdefault("_buffer_roles", {})
        return roles

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and is_parameter(vars(self).get(name)) and not is_parameter(value):
            remedy = "Assign kg.asarray(x, requires_grad=True), or copy into it with load_state_dict."
            raise ShapeError(f"{name} is a parameter, and its new value is not", remedy=remedy)
        if name in self._buffer_roles and not isinstance(value, Array | None):
            raise ShapeError(f"{name} is a buffer, and cannot become a {type(value).__name__}")
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Sets an attribute to an array that is not trained. It is in the `state_dict` if `persistent`."""
        self._buffer_roles[name] = _BUFFER if persistent else _TRANSIENT
        setattr(self, name, None if tensor is None else kg.asarray(tensor))

    def _own_members(self) -> Iterator[_Member]:
        """The Arrays and Modules among this module's own attributes."""
        for name, value in list(vars(self).items()):
            yield from _members_in(value, name, vars(self), name)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, with their names."""
        return ((member.key, member.value) for member in self._own_members() if isinstance(member.value, Module))

    def children(self) -> Iterator[Module]:
        """The modules directly below this one."""
        return (child for _, child in self.named_children())

    def _tree(self, name: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their full names.

        A shared module comes once for each name. A reference to an ancestor is no child.
        """
        yield name, self
        for key, child in self.named_children():
            if not any(child is module for module in (self, *above)):
                yield from child._tree(f"{name}.{key}" if name else key, (self, *above))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once, with their full names."""
        return _distinct(self._tree())

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def _role_of(self, key: str, value: Array | Module) -> str | None:
        """Whether an attribute is a buffer of either kind, a parameter, or neither."""
        return self._buffer_roles.get(key, _PARAMETER if is_parameter(value) else None)

    def _arrays(self, *roles: str) -> Iterator[_Member]:
        """The arrays of these roles in the whole tree, with their full names, in the order of PyTorch."""
        for name, module in self._tree():
            own = list(module._own_members())
            for role in roles:
                for key, value, holder, place in own:
                    if role == module._role_of(key, value):
                        yield _Member(f"{name}.{key}" if name else key, value, holder, place)

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        """The parameters with their full names. One that several layers share comes once."""
        return _distinct((member.key, member.value) for member in self._arrays(_PARAMETER))

    def parameters(self) -> Iterator[Array]:
        """The parameters of this module and all below it, each once."""
        return (array for _, array in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Array]]:
        """The buffers with their full names."""
        return _distinct((member.key, member.value) for member in self._arrays(_BUFFER, _TRANSIENT))

    def buffers(self) -> Iterator[Array]:
        """The buffers of this module and all below it, each once."""
        return (array for _, array in self.named_buffers())

    def state_dict(self) -> dict[str, Array]:
        """Parameters and buffers by name. They share the module's memory, so later steps change them."""
        return {member.key: member.value.detach() for member in self._arrays(_PARAMETER, _BUFFER)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Mismatch:
        """Copies the arrays of `state_dict` into the module's own. If they do not fit, it raises and changes nothing.

        They may be `kg.Array`s, NumPy arrays or PyTorch's CPU tensors. Unless `strict` is false, the keys must be
        exactly the module's. The result lists the `missing_keys` and the `unexpected_keys`.
        """
        if not isinstance(state_dict, Mapping):
            raise CallArgumentError(f"the state of a module is a dict of arrays, not a {type(state_dict).__name__}")
        own = self.state_dict()
        found = Mismatch([key for key in own if key not in state_dict], [key for key in state_dict if key not in own])
        mismatched = {what: keys for what, keys in found._asdict().items() if keys} if strict else {}
        problems = [f"{what}: {', '.join(map(str, keys))}" for what, keys in mismatched.items()]
        given = {key: state_dict[key] for key in own if key in state_dict}
        for key, value in given.items():
            if not isinstance(value, Array):
                value = given[key] = conversion.as_host(value, key)
            if value.shape != own[key].shape:
                problems.append(f"{key} has the shape {value.shape}, and must have {own[key].shape}")
        if problems:
            raise ShapeError(f"the state does not fit this {type(self).__name__}; {'; '.join(problems)}")
        with kg.no_grad():
            for key, value in given.items():
                own[key][...] = kg.asarray(value, own[key].dtype, own[key].device)
        return found

    def train(self, mode: bool = True) -> Self:
        """Sets `training` in every module, which dropout and batch norm follow."""
        for module in self.modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Leaves training mode, in every module."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Drops every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Calls `function` on every module, children before their parent."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def to(self, device: Place | DType = None, dtype: Any = None) -> Self:
        """Replaces parameters and buffers by ones on `device`, with floats as `dtype`. Make an optimiser afterwards."""
        if isinstance(device, DType):
            device, dtype = None, device
        place = None if device is None else discovery.device(device)
        floats = None if dtype is None else as_dtype(dtype)
        if floats and floats.kind != "f":
            raise CallArgumentError(f"the parameters of a module are floats, and cannot become {floats}")
        members = list(self._arrays(_PARAMETER, _BUFFER, _TRANSIENT))
        parameters = {member.key for member in self._arrays(_PARAMETER)}
        for member in members:
            if isinstance(member.holder, tuple):
                raise ShapeError(f"{member.key} is in a tuple, and cannot be replaced", remedy="Use a list.")
        moved: dict[int, Array] = {}
        for name, old, holder, key in members:
            where = place or old.device
            kind = floats if floats and old.dtype.kind == "f" else old.dtype
            if id(old) not in moved and (where, kind) != (old.device, old.dtype):
                convert = parameter_like if name in parameters else kg.asarray
                moved[id(old)] = convert(old, kind, where)
            holder[key] = moved.get(id(old), old)
        return self

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        if children := "".join(f"({key}): {child!r}\n" for key, child in self.named_children()):
            return f"{type(self).__name__}(\n{textwrap.indent(children, '  ')})"
        given = {name: vars(self).get(name) for name in inspect.signature(type(self).__init__).parameters}
        shown = [f"{name}={value!r}" for name, value in given.items() if not isinstance(value, Array | None)]
        return f"{type(self).__name__}({', '.join(shown)})"


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Drops each pair of a name and an object whose object came before."""
    seen = set()
    for name, thing in pairs:
        if id(thing) not in seen:
            seen.add(id(thing))
            yield name, thing


class Sequential(Module):
    """Applies its modules in turn. They are named by their places, or by the keys of one dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        for name, module in named.items():
            self._add(str(name), module)

    def _add(self, name: str, module: object) -> None:
        if not isinstance(module, Module):
            raise CallArgumentError(f"Sequential takes modules, but its item {name} is a {type(module).__name__}")
        setattr(self, name, module)

    def append(self, module: Module) -> Self:
        """Adds a module at the end."""
        # A slice keeps the names that its modules had, so the next number may be taken.
        name = next(str(number) for number in itertools.count(len(self)) if str(number) not in vars(self))
        self._add(name, module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return (value for value in vars(self).values() if isinstance(value, Module))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self.named_children())[index]))
        return list(self)[index]

    def forward(self, x: Any) -> Any:
        """Passes its input through each module in turn."""
        for module in self:
            x = module(x)
        return x

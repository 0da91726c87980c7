"""Parameter groups, their state on the device, and the loop of a step."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

import numpy as np

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.arrays.tracer import note_access, refreshed, tracer
from kgen.errors import CallArgumentError, DeviceError, ShapeError
from kgen.ops.arguments import NUMBERS
from kgen.ops.random import next_stream
from kgen.optim.terms import CLOCK_WORDS
from kgen.runtime.symbolic import peek

Options = Mapping[str, Any]
Parameters = Iterable[Array] | Iterable[Options]

_UPPER_LIMITS = {"betas": (math.nextafter(1, 0), " and below 1"), "alpha": (1, " and at most 1")}
"""The options that have a greatest value, and how an error words that."""


@kg.kernel
def _tick(clocks: kg.Tensor, start: int, stop: int) -> None:
    """Counts one more step for the parameters from `start` up to `stop`."""
    (slot,) = kg.axes(1)
    clocks[slot, 0] += ((slot >= start) & (slot < stop)).astype(kg.i32)


@kg.kernel
def _write_settings(settings: kg.Tensor, *values: float) -> None:
    """Stores scalars into a vector. Unlike an upload, a captured function can replay that with other values."""
    (place,) = kg.axes(1)
    value: Any = 0.0
    for number, given in enumerate(values):
        value = kg.where(place == number, given, value)
    settings[place] = value


class _Slot:
    """A parameter and its state.

    The state is made with the optimiser. If the first step made it, as in PyTorch, every replay of that step would
    reset it.
    """

    def __init__(self, param: Array, state: dict[str, Array]) -> None:
        self.param, self.state = param, state
        self.flat = [array.ravel() for array in (param.detach(), *state.values())]
        """The parameter and its state as vectors, so that parameters of every rank share a compilation."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the views out, since a copy of a view would be a view no longer."""
        return _Slot, (self.param, self.state)


class Group(MutableMapping[str, Any]):
    """One of `param_groups`. A new value of an option goes to the device at once, so a captured step sees it too."""

    def __init__(self, owner: type[Optimizer], options: dict[str, Any]) -> None:
        params = options["params"]
        self._owner, self._options = owner, owner._checked(options)
        self.constants = self._constants_for(options)
        """The keyword arguments of the update kernel, which are fixed when it is compiled."""
        self.slots = [_Slot(param, owner._initial_state(param, options)) for param in params]
        device = params[0].device
        self.settings = kg.asarray(np.array(owner._settings(options), np.float32), device=device)
        """The numeric options, as the update kernel reads them from the device."""
        clocks = np.zeros((len(params), CLOCK_WORDS), np.uint32)
        if options["stochastic_rounding"]:
            clocks[:, 1:] = np.random.SeedSequence(next_stream()).generate_state(2 * len(params)).reshape(-1, 2)
        self.clocks = kg.asarray(clocks.view(np.int32), device=device)
        """A row for each slot: its step count, then its key for stochastic rounding."""

    def _constants_for(self, options: Options) -> dict[str, Any]:
        return self._owner._constants(options) | {"stochastic": bool(options["stochastic_rounding"])}

    def __getitem__(self, name: str) -> Any:
        note_access(self._options, name)
        return self._options[name]

    def __iter__(self) -> Iterator[str]:
        refreshed(lambda: tuple(self._options))  # A captured function is recorded again when an option is added.
        return iter(self._options)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self._options | {"params": f"{len(self.slots)} arrays"})

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "params":
            raise CallArgumentError("the parameters of a group are fixed", remedy="Use add_param_group.")
        self.set_options(self.checked_with({name: value}), assigned=[name])

    def __delitem__(self, name: str) -> None:
        raise CallArgumentError(f"the option {name} cannot be removed")

    def checked_with(self, changes: Options) -> dict[str, Any]:
        """Gives the options with these changes, and raises if those would need another kernel or state."""
        options = self._owner._checked(self._options | dict(changes))
        for name, value in self._constants_for(options).items():
            if value != self.constants[name]:
                message = f"{name} is {self.constants[name]!r} in this {self._owner.__name__}, and cannot be {value!r}"
                raise CallArgumentError(message, remedy="It decides the kernel and its state: make a new optimiser.")
        return options

    def set_options(self, options: dict[str, Any], assigned: Container[str] = ()) -> None:
        """Stores options that `checked_with` gave, and sends them to the device.

        A capture is told that the `assigned` ones were written, and that the others were read.
        """
        for name in options:
            note_access(self._options, name, name in assigned)
        # `x * 1.0` makes a float. Unlike float(), it leaves a captured function's scalar free to change.
        _write_settings(self.settings, *[x * 1.0 for x in self._owner._settings(options)])
        self._options.update(options)


class Optimizer:
    """The base of the optimisers, which has PyTorch's interface.

    `params` is the arrays to train, or dicts as in `add_param_group`. The state is f32, whatever the type of the
    parameters. With the option `stochastic_rounding`, a new f16 or bf16 parameter is rounded up or down at random, so
    that small updates count on average.
    """

    _numbers: ClassVar[tuple[str, ...]]
    """The options that are numbers, none of which may be negative."""

    def __init__(self, params: Parameters, **defaults: Any) -> None:
        if isinstance(params, Array | Mapping | set) or not isinstance(params, Iterable):
            raise CallArgumentError(f"params must be a sequence of arrays or of groups, not a {type(params).__name__}")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        """A dict of options for each group of parameters. Assign to one, as in `param_groups[0]["lr"] = 0.1`."""
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Options) -> None:
        """Adds `{"params": arrays}`, with any options that differ from the optimiser's own."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise CallArgumentError('a parameter group must be a dict with the key "params"')
        given = param_group["params"]
        params = (given,) if isinstance(given, Array) else tuple(given)
        if not params:
            raise CallArgumentError(f"{type(self).__name__} was given no parameters")
        seen = {slot.param._stored() for group in self.param_groups for slot in group.slots}
        for number, param in enumerate(params):
            if not isinstance(param, Array) or param.dtype.kind != "f":
                kind = f"an array of {param.dtype}" if isinstance(param, Array) else f"a {type(param).__name__}"
                remedy = "Make it with kg.asarray(x, requires_grad=True)."
                raise CallArgumentError(f"parameter {number} is {kind}, and not a kg.Array of floats", remedy=remedy)
            if param._is_detached or not param.is_leaf or _is_view(param):
                remedy = "Pass the array that was made with requires_grad=True."
                raise CallArgumentError(
                    f"parameter {number} is a view, or is computed from other arrays", remedy=remedy
                )
            if param._stored() in seen:
                raise CallArgumentError(f"parameter {number} is given twice")
            if param.device._context is not params[0].device._context:
                message = f"parameter {number} is on {param.device.name}, but the first on {params[0].device.name}"
                raise DeviceError(message, remedy="Give each device a group.")
            seen.add(param._stored())
        self.param_groups.append(Group(type(self), self.defaults | dict(param_group) | {"params": params}))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every parameter's gradient, or if `set_to_none` is false fills it with zeros."""
        for group in self._groups():
            for param in group["params"]:
                if param.grad is not None:
                    param.grad = None if set_to_none else ops.zeros_like(param.grad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, in place, and does not wait. Returns what `closure` does."""
        loss = closure() if closure else None
        groups = self._groups()
        gradients = [[slot.param.grad for slot in group.slots] for group in groups]
        if all(grad is None for grads in gradients for grad in grads):
            message = "no parameter has a gradient: call backward first, and make the optimiser after any Module.to"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        with kg.no_grad():
            for group, grads in zip(groups, gradients, strict=True):
                for start, stop in _runs([grad is not None for grad in grads]):
                    _tick(group.clocks, start, stop)
                for number, (slot, grad) in enumerate(zip(group.slots, grads, strict=True)):
                    if grad is not None and grad.size:
                        self._update(group.settings, group.clocks, number, grad.ravel(), *slot.flat, **group.constants)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, in PyTorch's layout.

        The arrays are the optimiser's own, so later steps change them.
        """
        state: dict[int, dict[str, Array]] = {}
        groups = []
        for group in self._groups():
            options = {name: peek(value) for name, value in group.items()}
            groups.append(options | {"params": list(range(len(state), len(state) + len(group.slots)))})
            for number in range(len(group.slots)):
                state[len(state)] = _state_of(group, number)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, here or in PyTorch. If that does not fit, nothing is changed."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise CallArgumentError('the state of an optimiser must be a dict with the keys "state" and "param_groups"')
        saved_groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in saved_groups]
        wanted = [len(group["params"]) for group in self._groups()]
        if sizes != wanted:
            raise ShapeError(f"the state has groups of {sizes} parameters, but the optimiser of {wanted}")
        options, copies = [], []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if lacking := [name for name in self._numbers if name not in saved]:
                raise ShapeError(f"the state is not that of {type(self).__name__}: it lacks {', '.join(lacking)}")
            options.append(group.checked_with({name: value for name, value in saved.items() if name != "params"}))
            for number, key in enumerate(saved["params"]):
                copies += self._state_copies(group, number, state_dict["state"].get(key), key)
        for group, checked in zip(self.param_groups, options, strict=True):
            group.set_options(checked)
        with kg.no_grad():
            for target, source in copies:
                target[...] = kg.asarray(source, target.dtype, target.device)

    def _groups(self) -> list[Group]:
        """Gives `param_groups`. A captured function is recorded again once a group is added, replaced or removed."""
        groups = self.param_groups
        if tracer.get():
            note_access(vars(self), "param_groups")
            for position in range(-1, len(groups)):  # The last place changes if the list grows.
                note_access(groups, position)
        return groups

    def _state_copies(self, group: Group, number: int, saved: Options | None, key: int) -> list[tuple[Array, Any]]:
        """Pairs each array of a parameter's state with the saved value to copy into it."""
        state = _state_of(group, number)
        if not saved:
            saved = self._initial_state(group.slots[number].param, group) | {"step": 0}
        # PyTorch's SGD keeps no count, and has a buffer only after its first step.
        saved = {"step": 1, "rounding_key": state.get("rounding_key"), **saved}
        for name, target in state.items():
            if saved.get(name) is None:
                raise ShapeError(f"the state of parameter {key} lacks {name}")
            if (shape := tuple(np.shape(saved[name]))) != target.shape:
                raise ShapeError(f"{name} of parameter {key} has the shape {shape}, and must have {target.shape}")
        return [(target, saved[name]) for name, target in state.items()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.param_groups})"

    @classmethod
    def _checked(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Gives `options` back, if each number among them is in its range."""
        for name in cls._numbers:
            value = options[name]
            most, limit = _UPPER_LIMITS.get(name, (math.inf, ""))
            if name == "betas" and not (isinstance(value, tuple | list) and len(value) == 2):
                raise CallArgumentError(f"betas must be two numbers, not {value!r}")
            for x in value if name == "betas" else [value]:
                if not isinstance(x, NUMBERS) or not 0 <= x <= most or x == math.inf:
                    raise CallArgumentError(f"{name} must be finite, at least 0{limit}, not {value!r}")
        return options

    @staticmethod
    def _settings(options: Options) -> tuple[float, ...]:
        """The numbers that the kernel reads from the device."""
        raise NotImplementedError

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        """The kernel's compile-time constants."""
        raise NotImplementedError

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        """A parameter's state before the first step, in the order in which the kernel takes it."""
        raise NotImplementedError

    _update: ClassVar[Callable[..., None]]
    """Updates one parameter: `_update(settings, clocks, slot, grad, param, *state, **constants)`.

    `slot` is the parameter's number in its group. `grad`, `param` and `state` are vectors.
    """


def state_arrays(param: Array, fill: float = 0.0, **wanted: bool) -> dict[str, Array]:
    """Makes an f32 array of the parameter's shape for each keyword that is true, under that name."""
    return {name: ops.full(param.shape, fill, kg.f32, device=param.device) for name in wanted if wanted[name]}


def _is_view(param: Array) -> bool:
    """Whether a parameter is only a part or a rearrangement of its storage."""
    layout, leaf = param._layout, param._stored().leaf
    return not layout.is_dense or layout.offset != 0 or (leaf is not None and leaf.layout.size != layout.size)


def _state_of(group: Group, number: int) -> dict[str, Array]:
    """The arrays of one parameter's state, under the names of a `state_dict`."""
    key = {"rounding_key": group.clocks[number, 1:]} if group["stochastic_rounding"] else {}
    return {"step": group.clocks[number, 0]} | group.slots[number].state | key


def _runs(flags: list[bool]) -> Iterator[tuple[int, int]]:
    """The start and the stop of each stretch of true flags."""
    edges = [n for n, (before, flag) in enumerate(itertools.pairwise([False, *flags, False])) if before != flag]
    return zip(edges[::2], edges[1::2], strict=True)

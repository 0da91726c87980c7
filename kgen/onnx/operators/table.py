"""The table of operators, and how an operator's function is called.

A function's positional parameters are the node's inputs, with None for one that is left out, and any parameter may be
an attribute of that name. So `Squeeze(x, axes=None)` serves both the opsets where `axes` is an attribute and those
where it is an input. These keywords are given to a function that has them:

opset    the model's version of the operator's domain
outputs  how many outputs the node has
on_host  whether the node runs on the host, for an operator whose inputs do not show that

A function gives a tensor, or a tuple of them. On the host, it may give `NotImplemented` to be run on the device.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kgen.arrays.conversion import Host

_GIVEN_KEYWORDS = ("opset", "outputs", "on_host")
_Function = TypeVar("_Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft."
"""What the names of ONNX Runtime's own operators start with."""


@dataclass(slots=True)
class Operator:
    """A function that computes an operator, and the form in which it takes its inputs. By default they are Arrays."""

    function: Callable[..., Any]
    settings: Collection[str] = ()
    """The inputs that it takes as Python numbers and lists, such as a shape."""
    numbers: Collection[str] = ()
    """The inputs that it takes as NumPy arrays if they are on the host and have one element."""
    anywhere: Collection[str] = ()
    """The inputs that it takes wherever they are."""
    runs_on_host: bool = False
    """Whether it also works if all its inputs are NumPy arrays. It then gives NumPy arrays."""
    is_generator: bool = False
    """Whether its result may be far larger than its inputs."""
    is_random: bool = False
    reads_back: bool = False
    """Whether the shape of its result depends on the data, so that it waits for the device."""
    takes_halves: bool = False
    """Whether it takes a weight that was narrowed to 16 bits as it is. Other operators are given that widened again."""
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """For some attributes, the only values that are supported."""
    refused: Collection[str] = ()
    """The optional inputs that are not supported."""
    most_outputs: int | None = 1
    """How many outputs it can give, or None for any number."""
    absent_outputs: Collection[int] = ()
    """The places of the optional outputs that are not supported."""
    oldest_opset: int = 0
    attributes_of: Callable[..., Any] | None = None
    """The function to which it passes its `**keywords`."""

    keywords: frozenset[str] = field(init=False)
    """The names of all its parameters."""
    parameters: frozenset[str] = field(init=False)
    """The names that a node may give it."""
    required: list[str] = field(init=False)
    _inputs: list[str] = field(init=False)
    _rest: str | None = field(init=False)

    def __post_init__(self) -> None:
        every = [each for each in inspect.signature(self.function).parameters.values() if each.kind != each.VAR_KEYWORD]
        if self.attributes_of:
            passed_on = inspect.signature(self.attributes_of).parameters.values()
            every += [each for each in passed_on if each.kind == each.KEYWORD_ONLY]
        self._rest = next((each.name for each in every if each.kind == each.VAR_POSITIONAL), None)
        self._inputs = [each.name for each in every if each.kind == each.POSITIONAL_OR_KEYWORD]
        self.keywords = frozenset(each.name for each in every)
        self.parameters = self.keywords.difference(_GIVEN_KEYWORDS, [self._rest])
        self.required = [each.name for each in every if each.default is each.empty and each.name in self.parameters]

    def input_name(self, place: int) -> str | None:
        """The parameter that takes the input at a place, or None if there are not that many."""
        return self._inputs[place] if place < len(self._inputs) else self._rest

    def is_setting(self, place: int) -> bool:
        return self.input_name(place) in self.settings

    def stays_on_host(self, place: int, tensor: Host) -> bool:
        """Whether a host tensor is passed as it is to a node that runs on the device."""
        name = self.input_name(place)
        return name in self.anywhere or (name in self.numbers and tensor.size == 1)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **options: Any) -> Callable[[_Function], _Function]:
    """Adds a function to the table, under `names` or else its own. `options` are fields of `Operator`."""

    def add(function: _Function) -> _Function:
        for name in names or [function.__name__]:
            OPERATORS[name] = Operator(function, **options)
        return function

    return add

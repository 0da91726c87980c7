"""Recurrent layers. The inputs of all steps go through their weights in one product, and a kernel loops over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import ShapeError
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, cast

Activation = Callable[[Any], Any]
Row = Callable[[kg.Value], kg.Value]
"""In a kernel: the element of a vector, for each of the batch, at a hidden unit."""
Gates = Callable[..., kg.Value]
"""In a kernel: a function of a gate's number and a hidden unit."""

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": ops.sigmoid, "Tanh": ops.tanh, "Relu": ops.relu}
_CHOICES = {"activations": _ACTIVATIONS, "direction": ("forward", "reverse", "bidirectional"), "input_forget": (0,)}


@dataclass(frozen=True)
class _Layer:
    """What a step of one direction does, apart from its weights."""

    cell: Callable[..., list[kg.Value]]
    """In a kernel: gives the new states at the unit `j`, as `cell(layer, given, recurred, peek, states, j)`.

    For a gate at a unit, `given` is the weighted input, `recurred` the weighted state, and `peek` the peephole's term.
    """
    activations: tuple[Activation, ...]
    clip: float | None

    def activated(self, number: int, x: kg.Value) -> Any:
        return self.activations[number](x if self.clip is None else kg.clip(x, -self.clip, self.clip))


def _plain_cell(layer: _Layer, given: Gates, recurred: Gates, _: Gates, states: list[Row], j: kg.Value) -> list[Any]:
    """The cell of a plain RNN."""
    return [layer.activated(0, given(0, j) + recurred(0, j, states[0]))]


def _gated_cell(resets_product: bool) -> Callable[..., list[Any]]:
    """Makes a GRU's cell. Its reset gate scales either the weighted state, or the state before it is weighted."""

    def cell(layer: _Layer, given: Gates, recurred: Gates, _: Gates, states: list[Row], j: kg.Value) -> list[Any]:
        (hidden,) = states

        def gate(number: int, unit: kg.Value) -> Any:
            return layer.activated(0, given(number, unit) + recurred(number, unit, hidden))

        if resets_product:
            carried = gate(1, j) * recurred(2, j, hidden)
        else:
            carried = recurred(2, j, lambda unit: gate(1, unit) * hidden(unit))
        update = gate(0, j)
        return [(1 - update) * layer.activated(1, given(2, j) + carried) + update * hidden(j)]

    return cell


_GATED_CELLS = _gated_cell(False), _gated_cell(True)


def _memory_cell(layer: _Layer, given: Gates, recurred: Gates, peek: Gates, states: list[Row], j: kg.Value) -> Any:
    """The cell of an LSTM. `write`, `show` and `keep` are its input, output and forget gates, in ONNX's order."""
    hidden, memory = states
    write, show, keep, candidate = [given(gate, j) + recurred(gate, j, hidden) for gate in range(4)]
    before = memory(j)
    kept = layer.activated(0, keep + peek(2, j, before)) * before
    now = kept + layer.activated(0, write + peek(0, j, before)) * layer.activated(1, candidate)
    # The memory is not clipped on its way out.
    return [layer.activated(0, show + peek(1, j, now)) * layer.activations[2](now), now]


def _advanced(
    weighted: kg.Tensor,
    weights: Sequence[Any],
    before: Callable[[int, kg.Value], kg.Value],
    count: int,
    place: tuple[Any, kg.Value, kg.Value],
    is_live: Any,
    layer: _Layer,
) -> list[Any]:
    """In a kernel: the `count` states after a step, at a `place` of time, batch and unit.

    `weights` are those of the hidden state, their bias and the peepholes. A sequence that has ended keeps its states.
    """
    (r, bias, peepholes), (time, b, j) = weights, place
    width = r.shape[1]

    def given(gate: int, unit: kg.Value) -> Any:
        return weighted[time, b, gate * width + unit].astype(kg.f32)

    def recurred(gate: int, unit: kg.Value, row: Row) -> Any:
        k = kg.arange(width)
        total = kg.sum(row(k) * r[gate * width + unit, k], over=k)
        return total if bias is None else total + bias[gate * width + unit]

    def peek(gate: int, unit: kg.Value, memory: kg.Value) -> Any:
        return 0.0 if peepholes is None else peepholes[gate * width + unit] * memory

    def row_of(state: int) -> Row:
        return lambda unit: before(state, unit)

    after = layer.cell(layer, given, recurred, peek, [row_of(state) for state in range(count)], j)
    return [kg.where(is_live, after[state], before(state, j)) for state in range(count)]


@kg.kernel
def _all_steps(
    weighted: kg.Tensor, first: kg.Tensor, lengths: Any, *weights: Any, layer: _Layer, count: int, backwards: bool
) -> kg.Tensor:
    """The `count` states before each step and after the last, in the order in which the steps are taken."""
    steps = weighted.shape[0]
    b, j = kg.axes(2)
    states = kg.empty((steps + 1, *first.shape), kg.f32)
    for state in range(count):
        states[0, state, b, j] = first[state, b, j]
    for step in range(steps):
        time = steps - 1 - step if backwards else step
        is_live = True if lengths is None else time < lengths[b]
        after = _advanced(weighted, weights, lambda s, k: states[step, s, b, k], count, (time, b, j), is_live, layer)  # noqa: B023
        for state in range(count):
            states[step + 1, state, b, j] = after[state]
    return states


@kg.kernel
def _one_step(weighted: kg.Tensor, states: kg.Tensor, is_live: Any, *weights: Any, layer: _Layer, count: int) -> Any:
    """The states after one step."""
    b, j = kg.axes(2)
    goes_on = True if is_live is None else is_live[b]
    after = _advanced(weighted, weights, lambda s, k: states[s, b, k], count, (0, b, j), goes_on, layer)
    return tuple([state.order(b, j) for state in after])


def _states(
    weighted: Tensor, first: Tensor, lengths: Tensor, weights: Sequence[Any], backwards: bool, layer: _Layer
) -> Any:
    """Gives what `_all_steps` does. No gradient flows through a kernel's loop, so Python loops where one is wanted."""
    count = first.shape[0]
    if not is_recorded([weighted, first, *weights]):
        return _all_steps(weighted, first, lengths, *weights, layer=layer, count=count, backwards=backwards)
    states = [first]
    times = range(weighted.shape[0])
    for time in reversed(times) if backwards else times:
        is_live = None if lengths is None else lengths > time
        after = _one_step(weighted[time : time + 1], states[-1], is_live, *weights, layer=layer, count=count)
        states.append(ops.stack(after))
    return ops.stack(states)


def _run(
    cell: Callable[..., list[Any]],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor, Tensor],
    lengths: Tensor,
    initial: Sequence[Tensor],
    activations: Sequence[str],
    clip: float | None,
    direction: str,
    layout: int,
) -> tuple[Any, ...]:
    """Runs a cell over time in each direction. Gives the hidden states of all steps, and then each last state.

    `weights` are those of the input, those of the hidden state, both their biases, and the peepholes. With `layout`
    set, the batch comes first in every tensor.
    """
    w, r, bias, peepholes = weights
    if layout:
        x, initial = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in initial]
    (steps, batch, _), (directions, rows, width) = x.shape, r.shape
    if w.shape[:2] != (directions, rows):
        raise ShapeError(f"the weights of the input have the shape {w.shape}, and those of the state {r.shape}")
    each = len(activations) // directions
    histories, finals = [], []
    for number in range(directions):
        layer = _Layer(cell, tuple(_ACTIVATIONS[name] for name in activations[number * each :][:each]), clip)
        weighted = ops.linear(x, w[number], None if bias is None else bias[number, :rows])
        own = r[number], None if bias is None else bias[number, rows:], None if peepholes is None else peepholes[number]
        first = [ops.zeros((batch, width)) if state is None else cast(state[number], kg.f32) for state in initial]
        backwards = number == 1 or direction == "reverse"
        states = _states(weighted, ops.stack(first), lengths, own, backwards, layer)
        history = ops.flip(states[1:, 0], 0) if backwards else states[1:, 0]
        if lengths is not None:  # Past its end, a sequence gives zeros.
            history = ops.where((ops.arange(steps)[:, None] < lengths)[..., None], history, 0)
        histories.append(history)
        finals.append(states[-1])
    every, lasts = ops.stack(histories, 1, dtype=x.dtype), ops.stack(finals, 1, dtype=x.dtype)
    if layout:
        every, lasts = every.transpose(2, 0, 1, 3), lasts.swapaxes(1, 2)
    return every, *(lasts[state] for state in range(len(initial)))


@operator(most_outputs=2, choices=_CHOICES)
def RNN(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    hidden: Tensor = None,
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Any:
    names = activations or ["Tanh"] * w.shape[0]
    return _run(_plain_cell, x, (w, r, bias, None), lengths, [hidden], names, clip, direction, layout)


@operator(most_outputs=2, choices=_CHOICES)
def GRU(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    hidden: Tensor = None,
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    cell, names = _GATED_CELLS[bool(linear_before_reset)], activations or ["Sigmoid", "Tanh"] * w.shape[0]
    return _run(cell, x, (w, r, bias, None), lengths, [hidden], names, clip, direction, layout)


@operator(most_outputs=3, choices=_CHOICES)
def LSTM(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    hidden: Tensor = None,
    memory: Tensor = None,
    peepholes: Tensor = None,
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * w.shape[0]
    return _run(_memory_cell, x, (w, r, bias, peepholes), lengths, [hidden, memory], names, clip, direction, layout)

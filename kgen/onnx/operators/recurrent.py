"""Recurrent layers. Python loops over time, and the inputs of all steps go through their weights in one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kgen import ops
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor

Activation = Callable[[Any], Any]
Cell = Callable[[int, Sequence[Activation], Any, list[Any]], list[Any]]
"""One step: from the direction's number, its activations, the weighted input and the states, to the new states."""

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": ops.sigmoid, "Tanh": ops.tanh, "Relu": ops.relu}
_CHOICES = {"activations": _ACTIVATIONS, "direction": ("forward", "reverse", "bidirectional"), "input_forget": (0,)}


def _gates(x: Tensor, count: int) -> list[Any]:
    """The equal parts of the last dimension."""
    width = x.shape[-1] // count
    return [x[..., gate * width : (gate + 1) * width] for gate in range(count)]


def _activations(names: Sequence[str], clip: float | None) -> list[Activation]:
    def clipped(activation: Activation) -> Activation:
        return activation if clip is None else lambda x: activation(ops.clip(x, -clip, clip))

    return [clipped(_ACTIVATIONS[name]) for name in names]


def _run(
    cell: Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    lengths: Tensor,
    initial: Sequence[Tensor],
    activations: Sequence[Activation],
    direction: str,
    layout: int,
) -> tuple[Any, ...]:
    """Runs a cell over time in each direction. Gives the hidden states of all steps, and then each last state.

    `weights` are those of the input, those of the hidden state, and both their biases. With `layout` set, the batch
    comes first in every tensor.
    """
    w, r, bias = weights
    if layout:
        x, initial = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in initial]
    (steps, batch, _), directions = x.shape, w.shape[0]
    each = len(activations) // directions
    histories, finals = [], []
    for number in range(directions):
        weighted = ops.linear(x, w[number], None if bias is None else _gates(bias[number], 2)[0])
        states = [ops.zeros((batch, r.shape[2]), x.dtype) if state is None else state[number] for state in initial]
        history = [None] * steps
        is_reversed = number == 1 or direction == "reverse"
        for step in reversed(range(steps)) if is_reversed else range(steps):
            new = cell(number, activations[number * each : (number + 1) * each], weighted[step], states)
            history[step] = new[0]
            if lengths is not None:  # Past its end, a sequence keeps its states and gives zeros.
                is_live = (lengths > step)[:, None]
                history[step] = ops.where(is_live, new[0], 0)
                new = [ops.where(is_live, now, before) for now, before in zip(new, states, strict=True)]
            states = new
        histories.append(ops.stack(history))
        finals.append(states)
    every, lasts = ops.stack(histories, 1), [ops.stack(list(states)) for states in zip(*finals, strict=True)]
    if layout:
        return every.transpose(2, 0, 1, 3), *(last.swapaxes(0, 1) for last in lasts)
    return every, *lasts


def _hidden_bias(bias: Tensor, number: int) -> Any:
    return None if bias is None else _gates(bias[number], 2)[1]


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
    def cell(number: int, functions: Sequence[Activation], weighted: Tensor, states: list[Any]) -> list[Any]:
        return [functions[0](weighted + ops.linear(states[0], r[number], _hidden_bias(bias, number)))]

    functions = _activations(activations or ["Tanh"] * w.shape[0], clip)
    return _run(cell, x, (w, r, bias), lengths, [hidden], functions, direction, layout)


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
    def cell(number: int, functions: Sequence[Activation], weighted: Tensor, states: list[Any]) -> list[Any]:
        (gate, squash), (state,), shift = functions, states, _hidden_bias(bias, number)
        x_update, x_reset, x_candidate = _gates(weighted, 3)
        h_update, h_reset, h_candidate = _gates(ops.linear(state, r[number], shift), 3)
        update, reset = gate(x_update + h_update), gate(x_reset + h_reset)
        if linear_before_reset:
            h_candidate = reset * h_candidate
        else:
            h_candidate = _gates(ops.linear(reset * state, r[number], shift), 3)[2]
        return [(1 - update) * squash(x_candidate + h_candidate) + update * state]

    functions = _activations(activations or ["Sigmoid", "Tanh"] * w.shape[0], clip)
    return _run(cell, x, (w, r, bias), lengths, [hidden], functions, direction, layout)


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

    def cell(number: int, functions: Sequence[Activation], weighted: Tensor, states: list[Any]) -> list[Any]:
        (gate, squash, _), (state, kept) = functions, states
        write, show, keep, candidate = _gates(weighted + ops.linear(state, r[number], _hidden_bias(bias, number)), 4)
        if peepholes is not None:
            peek_write, peek_show, peek_keep = _gates(peepholes[number], 3)
            write, keep = write + peek_write * kept, keep + peek_keep * kept
        kept = gate(keep) * kept + gate(write) * squash(candidate)
        if peepholes is not None:
            show = show + peek_show * kept
        # The memory is not clipped on its way out.
        return [gate(show) * _ACTIVATIONS[names[3 * number + 2]](kept), kept]

    return _run(cell, x, (w, r, bias), lengths, [hidden, memory], _activations(names, clip), direction, layout)

"""Branches, loops and sequences, all of which are Python's. A body is a function from its inputs to its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from kgen import ops
from kgen.errors import ShapeError
from kgen.onnx.operators.shapes import along, pieces
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, as_setting, on_device, only

Body = Callable[..., list[Any]]


@operator(settings=("condition",), most_outputs=None)
def If(condition: Any, *, then_branch: Body, else_branch: Body) -> Any:
    return tuple(then_branch() if only(condition) else else_branch())


def _stacked(rounds: list[list[Any]], count: int) -> list[Any]:
    """For each of the `count` values that every round gives, those of all rounds in one tensor."""
    if count and not rounds:
        raise ShapeError("it makes no rounds, so the shapes of its outputs are not known")
    return [ops.stack(on_device(list(values))) for values in zip(*rounds, strict=True)]


@operator(settings=("count", "condition"), anywhere=("initial",), most_outputs=None)
def Loop(count: Any = None, condition: Any = None, *initial: Any, body: Body, outputs: int) -> Any:
    carried, rounds = list(initial), []
    goes_on = condition is None or only(condition)
    for number in itertools.count() if count is None else range(only(count)):
        if not goes_on:
            break
        next_condition, *results = body(np.array(number), np.array(True), *carried)
        carried = results[: len(initial)]
        rounds.append(results[len(initial) :])
        goes_on = condition is None or only(as_setting(next_condition))
    return (*carried, *_stacked(rounds, outputs - len(initial)))


@operator(most_outputs=None, oldest_opset=9)
def Scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
    outputs: int,
) -> Any:
    carried, scanned = list(inputs[:-num_scan_inputs]), []
    for place, x in enumerate(inputs[-num_scan_inputs:]):
        x = ops.moveaxis(x, scan_input_axes[place] if scan_input_axes else 0, 0)
        scanned.append(ops.flip(x, 0) if scan_input_directions and scan_input_directions[place] else x)
    rounds = []
    for step in range(scanned[0].shape[0]):
        results = body(*carried, *(x[step] for x in scanned))
        rounds.append(results[len(carried) :])
        carried = results[: len(carried)]
    stacks = []
    for place, x in enumerate(_stacked(rounds, outputs - len(carried))):
        x = ops.flip(x, 0) if scan_output_directions and scan_output_directions[place] else x
        stacks.append(ops.moveaxis(x, 0, scan_output_axes[place] if scan_output_axes else 0))
    return (*carried, *stacks)


@operator()
def SequenceEmpty(*, dtype: int = 0) -> Any:
    return []


@operator()
def SequenceConstruct(*tensors: Tensor) -> Any:
    return list(tensors)


@operator()
def SequenceLength(sequence: list[Tensor]) -> Any:
    return len(sequence)


@operator(settings=("position",))
def SequenceAt(sequence: list[Tensor], position: Any) -> Any:
    """A copy of one tensor of a sequence, since a sequence may hold weights and inputs."""
    return sequence[only(position)].copy()


@operator(settings=("position",))
def SequenceInsert(sequence: list[Tensor], tensor: Tensor, position: Any = None) -> Any:
    place = len(sequence) if position is None else only(position)
    return [*sequence[:place], tensor, *sequence[place:]]


@operator(settings=("position",))
def SequenceErase(sequence: list[Tensor], position: Any = None) -> Any:
    rest = list(sequence)
    del rest[-1 if position is None else only(position)]
    return rest


@operator(settings=("split",))
def SplitToSequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if isinstance(split, list):
        return pieces(x, axis, split)
    if split is None and not keepdims:
        return [along(x, axis, place) for place in range(x.shape[axis])]
    size = split or 1
    return [along(x, axis, slice(start, start + size)) for start in range(0, x.shape[axis], size)]


@operator()
def ConcatFromSequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Any:
    return (ops.stack if new_axis else ops.concatenate)(sequence, axis)

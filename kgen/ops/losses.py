"""Losses, with PyTorch's arguments. Each is computed in f32, and rounded once to the type of its input."""

from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError
from kgen.ops.arguments import Data, integer, number, one_of, op, present, probability
from kgen.ops.broadcast_loads import broadcast_bits, load_broadcast, mutual_broadcast_bits
from kgen.ops.normalising import float_type, log_shares
from kgen.ops.reductions import per_count

_REDUCTIONS = ("mean", "sum", "none")


def _reduced(loss: kg.Value, axes: Sequence[kg.Value], reduction: str, dtype: Any) -> kg.Tensor:
    """In a kernel: the result of a loss, from its value at each point of `axes`."""
    if reduction == "none":
        return loss.astype(dtype).order(*axes)
    if reduction == "batchmean":
        return per_count(kg.sum(loss, over=axes), kg.sum(1, over=axes[:1])).astype(dtype).order()
    return (kg.mean if reduction == "mean" else kg.sum)(loss, over=axes).astype(dtype).order()


@kg.kernel
def _pointwise_loss(
    input: kg.Tensor,
    target: kg.Tensor,
    *settings: float,
    formula: Callable[..., kg.Value],
    reduction: str = "mean",
    input_bits: int = 0,
    target_bits: int = 0,
) -> kg.Tensor:
    """A loss that is `formula(input, target, *settings)` at each element."""
    axes = kg.axes(max(input.ndim, target.ndim))
    x, y = load_broadcast(input, axes, input_bits), load_broadcast(target, axes, target_bits)
    return _reduced(formula(x.astype(kg.f32), y.astype(kg.f32), *settings), axes, reduction, float_type((x * y).dtype))


def _loss_of_pairs(
    formula: Callable[..., kg.Value], input: Data, target: Data, reduction: str, *settings: float
) -> Any:
    """Runs `formula` over two arrays that broadcast against each other."""
    a, b = mutual_broadcast_bits(input.shape, target.shape)
    return _pointwise_loss(input, target, *settings, formula=formula, reduction=reduction, input_bits=a, target_bits=b)


def _squared(x: kg.Value, y: kg.Value) -> kg.Value:
    return (x - y) ** 2


@op("input", "target")
def mse_loss(input: Data, target: Data, reduction: str = "mean") -> Any:
    """The mean squared difference of `input` and `target`.

    `reduction` may also be "sum", or "none" for the loss of each element.
    """
    return _loss_of_pairs(_squared, input, target, one_of(reduction, "reduction", _REDUCTIONS))


def _huber(x: kg.Value, y: kg.Value, delta: float) -> kg.Value:
    gap = kg.abs(x - y)
    return kg.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


@op("input", "target")
def huber_loss(input: Data, target: Data, reduction: str = "mean", delta: float = 1.0) -> Any:
    """A loss that is half the squared difference up to `delta`, and linear beyond. `reduction` is as in `mse_loss`."""
    if not (delta := number(delta, "delta")) > 0:
        raise CallArgumentError(f"delta must be positive, not {delta}")
    return _loss_of_pairs(_huber, input, target, one_of(reduction, "reduction", _REDUCTIONS), delta)


def _divergence(x: kg.Value, y: kg.Value) -> kg.Value:
    # The logarithm never sees 0, so neither does its derivative.
    return kg.where(y == 0, 0.0, y * (kg.log(kg.where(y == 0, 1.0, y)) - x))


def _divergence_of_logs(x: kg.Value, y: kg.Value) -> kg.Value:
    return kg.where(y == -kg.inf, 0.0, kg.exp(y) * (y - x))


@op("input", "target")
def kl_div(input: Data, target: Data, reduction: str = "mean", log_target: bool = False) -> Any:
    """The Kullback-Leibler divergence, `target * (log(target) - input)`, which is 0 where the target is 0.

    `input` holds logarithms of probabilities, and with `log_target` so does `target`. `reduction` is as in `mse_loss`,
    or is "batchmean", which divides the sum by the first extent.
    """
    formula = _divergence_of_logs if log_target else _divergence
    return _loss_of_pairs(formula, input, target, one_of(reduction, "reduction", (*_REDUCTIONS, "batchmean")))


@kg.kernel
def _binary_cross_entropy(
    input: kg.Tensor,
    target: kg.Tensor,
    *weights: kg.Tensor,
    reduction: str = "mean",
    weight_bits: int | None = None,
    pos_weight_bits: int | None = None,
) -> kg.Tensor:
    """The kernel of the binary cross entropy.

    `weights` holds the weight and then the positive weight, each only if its broadcast bits are given.
    """
    assert input.shape == target.shape, f"input has the shape {input.shape}, but target {target.shape}"
    axes = kg.axes(input.ndim)
    x, y = input[*axes].astype(kg.f32), target[*axes].astype(kg.f32)
    positive = y if pos_weight_bits is None else y * load_broadcast(weights[-1], axes, pos_weight_bits)
    # One comparison picks every branch, so that the derivative is right at 0 too.
    tail = kg.log1p(kg.exp(kg.where(x < 0, x, -x)))
    loss = positive * (tail + kg.where(x < 0, -x, 0.0)) + (1 - y) * (tail + kg.where(x < 0, 0.0, x))
    if weight_bits is not None:
        loss *= load_broadcast(weights[0], axes, weight_bits)
    return _reduced(loss, axes, reduction, float_type(input.dtype))


@op("input", "target", "weight", "pos_weight")
def binary_cross_entropy_with_logits(
    input: Data, target: Data, weight: Data = None, reduction: str = "mean", pos_weight: Data = None
) -> Any:
    """The cross entropy of `sigmoid(input)` against the probabilities `target`, with no overflow at large logits.

    `weight` scales each element's loss, and `pos_weight` only its positive term. `reduction` is as in `mse_loss`.
    """
    return _binary_cross_entropy(
        input,
        target,
        *present(weight, pos_weight),
        reduction=one_of(reduction, "reduction", _REDUCTIONS),
        weight_bits=None if weight is None else broadcast_bits(weight.shape, input.shape, "weight"),
        pos_weight_bits=None if pos_weight is None else broadcast_bits(pos_weight.shape, input.shape, "pos_weight"),
    )


@kg.kernel
def _cross_entropy(
    input: kg.Tensor,
    target: kg.Tensor,
    ignore_index: int,
    smoothing: float,
    *weight: kg.Tensor,
    reduction: str = "mean",
    smooths: bool = False,
) -> kg.Tensor:
    """The kernel of the cross entropy. `smooths` says whether `smoothing` is above 0."""
    assert input.ndim, "input must be [classes] or [batch, classes, ...], not a single number"
    batch = kg.axes(1 if input.ndim > 1 else 0)
    c, *rest = kg.axes(input.ndim - len(batch))
    classes, samples, dtype = input.shape[len(batch)], (*batch, *rest), float_type(input.dtype)
    if weight:
        assert weight[0].shape == (classes,), f"weight must have the shape ({classes},), not {weight[0].shape}"
    log_share = log_shares(input[*batch, c, *rest], c)

    def surprise(label: kg.Value) -> kg.Value:
        value = -log_share(input[*batch, label, *rest])
        return value * weight[0][label] if weight else value

    if target.dtype.kind == "f":
        assert target.shape == input.shape, f"probabilities must have the shape {input.shape}, not {target.shape}"
        share = target[*batch, c, *rest].astype(kg.f32) * (1 - smoothing) + smoothing / classes
        return _reduced(kg.sum(kg.where(share == 0, 0.0, share * surprise(c)), over=c), samples, reduction, dtype)
    wanted = (*input.shape[: len(batch)], *input.shape[2:])
    assert target.dtype != kg.bool, "target must hold integer labels or float probabilities, not bools"
    assert target.shape == wanted, (
        f"labels for an input of {input.shape} must have the shape {wanted}, not {target.shape}"
    )
    given = target[*samples]
    is_counted = (given if given.dtype == kg.i64 else given.astype(kg.i32)) != ignore_index
    label = kg.where(is_counted, given, 0)
    loss = surprise(label)
    if smooths:
        loss = (1 - smoothing) * loss + smoothing * kg.mean(surprise(c), over=c)
    loss = kg.where(is_counted, loss, 0.0)
    if reduction != "mean":
        return _reduced(loss, samples, reduction, dtype)
    total = kg.sum(kg.where(is_counted, weight[0][label].astype(kg.f32) if weight else 1.0, 0.0), over=samples)
    mean = kg.sum(loss, over=samples) / total + kg.where(total == 0, kg.nan, 0.0)  # As in `per_count`.
    return mean.astype(dtype).order()


@op("input", "weight", indices=["target"])
def cross_entropy(
    input: Data,
    target: Data,
    weight: Data = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The cross entropy of logits `[batch, classes, ...]` against integer labels, or probabilities of that shape.

    `weight` has a factor for each class. Labels that equal `ignore_index` do not count. `label_smoothing` is the share
    of each target that is spread evenly over the classes. `reduction` is as in `mse_loss`.
    """
    smoothing = probability(label_smoothing, "label_smoothing")
    arguments = (input, target, integer(ignore_index, "ignore_index"), smoothing, *present(weight))
    return _cross_entropy(*arguments, reduction=one_of(reduction, "reduction", _REDUCTIONS), smooths=smoothing > 0)

"""SGD, RMSprop and Adagrad, with PyTorch's arguments and results."""

from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError
from kgen.optim.optimizer import Optimizer, Options, Parameters, state_arrays
from kgen.optim.terms import first_settings, gradient, step_of, store


@kg.kernel
def _sgd(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    *velocity: kg.Tensor,
    momentum: bool,
    nesterov: bool,
    maximize: bool,
    stochastic: bool,
) -> None:
    """One step of SGD. With `momentum`, `velocity` holds its buffer."""
    (i,) = kg.axes(1)
    lr, decay, retention, gain = first_settings(settings, 4)
    p = param[i].astype(kg.f32)
    g = gradient(grad, i, maximize) + decay * p
    if momentum:
        speed = kg.where(step_of(clocks, slot) == 1, g, retention * velocity[0][i] + gain * g)
        velocity[0][i] = speed
        g = g + retention * speed if nesterov else speed
    store(param, i, p - lr * g, clocks, slot, stochastic)


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if that is not 0. The options are PyTorch's."""

    _numbers = "lr", "momentum", "dampening", "weight_decay"
    _update = _sgd

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _settings(options: Options) -> tuple[float, ...]:
        return options["lr"], options["weight_decay"], options["momentum"], 1 - options["dampening"]

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise CallArgumentError("nesterov needs a momentum above 0, and no dampening")
        return {name: bool(options[name]) for name in ("momentum", "nesterov", "maximize")}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        return state_arrays(param, momentum_buffer=options["momentum"] > 0)


@kg.kernel
def _rmsprop(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    square_avg: kg.Tensor,
    *rest: kg.Tensor,
    momentum: bool,
    centered: bool,
    maximize: bool,
    stochastic: bool,
) -> None:
    """One step of RMSprop. `rest` holds the velocity if there is momentum, and then the mean gradient if `centered`."""
    (i,) = kg.axes(1)
    lr, decay, alpha, gain, eps, retention = first_settings(settings, 6)
    p = param[i].astype(kg.f32)
    g = gradient(grad, i, maximize) + decay * p
    variance = alpha * square_avg[i] + gain * g * g
    square_avg[i] = variance
    if centered:
        mean = rest[-1][i] + gain * (g - rest[-1][i])
        rest[-1][i] = mean
        # Rounding takes it below 0 when a gradient has long been constant.
        variance = kg.maximum(variance - mean * mean, 0.0)
    update = g / (kg.sqrt(variance) + eps)
    if momentum:
        update += retention * rest[0][i]
        rest[0][i] = update
    store(param, i, p - lr * update, clocks, slot, stochastic)


class RMSprop(Optimizer):
    """The RMSprop optimiser, which divides the gradient by its running root mean square.

    `alpha` is the decay of that mean. With `centered`, it divides by the running deviation instead. The options are
    PyTorch's.
    """

    _numbers = "lr", "alpha", "eps", "weight_decay", "momentum"
    _update = _rmsprop

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered,
            maximize=maximize, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _settings(options: Options) -> tuple[float, ...]:
        alpha = options["alpha"]
        return options["lr"], options["weight_decay"], alpha, 1 - alpha, options["eps"], options["momentum"]

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        return {name: bool(options[name]) for name in ("momentum", "centered", "maximize")}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        return state_arrays(
            param, square_avg=True, momentum_buffer=options["momentum"] > 0, grad_avg=options["centered"]
        )


@kg.kernel
def _adagrad(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    squares: kg.Tensor,
    *,
    maximize: bool,
    stochastic: bool,
) -> None:
    """One step of Adagrad."""
    (i,) = kg.axes(1)
    lr, decay, lr_decay, eps = first_settings(settings, 4)
    p = param[i].astype(kg.f32)
    g = gradient(grad, i, maximize) + decay * p
    total = squares[i] + g * g
    squares[i] = total
    rate = lr / (1 + (step_of(clocks, slot) - 1) * lr_decay)
    store(param, i, p - rate * g / (kg.sqrt(total) + eps), clocks, slot, stochastic)


class Adagrad(Optimizer):
    """The Adagrad optimiser, which divides the gradient by the root of the sum of its squares so far."""

    _numbers = "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"
    _update = _adagrad

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, maximize=maximize,
            initial_accumulator_value=initial_accumulator_value, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _settings(options: Options) -> tuple[float, ...]:
        return options["lr"], options["weight_decay"], options["lr_decay"], options["eps"]

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        return {"maximize": bool(options["maximize"])}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        return state_arrays(param, float(options["initial_accumulator_value"]), sum=True)

"""Adam and AdamW, with PyTorch's arguments and results, and LAMB."""

from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.optim.optimizer import Optimizer, Options, Parameters, state_arrays
from kgen.optim.terms import average_terms, bias_correction, first_settings, gradient, step_of, store


def _advance(
    settings: kg.Tensor, i: kg.Value, g: kg.Value, means: kg.Tensor, squares: kg.Tensor
) -> tuple[kg.Value, kg.Value]:
    """In a kernel: updates the running means of the gradient and of its square, and returns them."""
    _lr, _decay, _eps, gain1, _log_beta1, gain2 = first_settings(settings, 6)
    mean, square = means[i] + gain1 * (g - means[i]), squares[i] + gain2 * (g * g - squares[i])
    means[i], squares[i] = mean, square
    return mean, square


def _direction(settings: kg.Tensor, step: kg.Value, mean: kg.Value, square: kg.Value) -> kg.Value:
    """In a kernel: the corrected mean over the corrected root mean square."""
    _lr, _decay, eps, _gain1, log_beta1, _gain2, log_beta2 = first_settings(settings, 7)
    return (
        mean
        * (1 / bias_correction(log_beta1, step))
        / (kg.sqrt(square) * kg.rsqrt(bias_correction(log_beta2, step)) + eps)
    )


def _settings(options: Options) -> tuple[float, ...]:
    """The settings of Adam and LAMB, in the order in which their kernels read them."""
    beta1, beta2 = options["betas"]
    return options["lr"], options["weight_decay"], options["eps"], *average_terms(beta1), *average_terms(beta2)


@kg.kernel
def _adam(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    means: kg.Tensor,
    squares: kg.Tensor,
    *peaks: kg.Tensor,
    amsgrad: bool,
    decoupled_weight_decay: bool,
    maximize: bool,
    stochastic: bool,
) -> None:
    """One step of Adam. With `amsgrad`, `peaks` holds the greatest mean square so far."""
    (i,) = kg.axes(1)
    lr, decay = first_settings(settings, 2)
    p, g = param[i].astype(kg.f32), gradient(grad, i, maximize)
    mean, square = _advance(settings, i, g if decoupled_weight_decay else g + decay * p, means, squares)
    if amsgrad:
        square = kg.maximum(peaks[0][i], square)
        peaks[0][i] = square
    update = _direction(settings, step_of(clocks, slot), mean, square)
    store(param, i, p - lr * (update + decay * p if decoupled_weight_decay else update), clocks, slot, stochastic)


class Adam(Optimizer):
    """The Adam optimiser, which divides the running mean of the gradient by its running root mean square.

    `betas` are the decays of those two. The options are PyTorch's.
    """

    _numbers = "lr", "betas", "eps", "weight_decay"
    _update, _settings = _adam, staticmethod(_settings)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        return {name: bool(options[name]) for name in ("amsgrad", "decoupled_weight_decay", "maximize")}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        return state_arrays(param, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=options["amsgrad"])


class AdamW(Adam):
    """Adam, with the weight decay applied to the parameter and not to its gradient."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad,
            maximize=maximize, decoupled_weight_decay=True, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip


@kg.kernel
def _lamb_trust(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    means: kg.Tensor,
    squares: kg.Tensor,
    *,
    maximize: bool,
) -> kg.Tensor:
    """The first pass of LAMB: moves the averages, and returns the parameter's norm over the update's."""
    (i,) = kg.axes(1)
    p = param[i].astype(kg.f32)
    mean, square = _advance(settings, i, gradient(grad, i, maximize), means, squares)
    update = _direction(settings, step_of(clocks, slot), mean, square) + settings[1] * p
    size, length = kg.sqrt(kg.sum(p * p, over=i)), kg.sqrt(kg.sum(update * update, over=i))
    return kg.where((size > 0) & (length > 0), size / length, 1.0).order()


@kg.kernel
def _lamb(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    trust: kg.Tensor,
    param: kg.Tensor,
    means: kg.Tensor,
    squares: kg.Tensor,
    *,
    stochastic: bool,
) -> None:
    """The second pass of LAMB: applies the update, scaled by `trust`."""
    (i,) = kg.axes(1)
    lr, decay = first_settings(settings, 2)
    p = param[i].astype(kg.f32)
    update = _direction(settings, step_of(clocks, slot), means[i], squares[i]) + decay * p
    store(param, i, p - lr * trust[()] * update, clocks, slot, stochastic)


class LAMB(Optimizer):
    """The LAMB optimiser, which scales AdamW's update for each tensor to the norm of that tensor.

    Where either norm is 0, the update is not scaled.
    """

    _numbers = "lr", "betas", "eps", "weight_decay"
    _settings = staticmethod(_settings)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize,
            stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        return {"maximize": bool(options["maximize"])}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        return state_arrays(param, exp_avg=True, exp_avg_sq=True)

    @staticmethod
    def _update(
        settings: Array, clocks: Array, slot: int, grad: Array, *rest: Array, maximize: bool, stochastic: bool
    ) -> None:
        trust = _lamb_trust(settings, clocks, slot, grad, *rest, maximize=maximize)
        _lamb(settings, clocks, slot, trust, *rest, stochastic=stochastic)

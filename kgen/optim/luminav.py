"""LuminaV, the algorithm of the `luminamoon` package: a cautious step inside a trust region.

A step scales its update by two coefficients, for caution and for the radial bound, that the step before it left on
the device. So one pass both updates a tensor and takes the sums for the next step. `drift` is the mean of the
gradient less the momentum if the step is centred, and otherwise stays 0.
"""

from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError
from kgen.optim.optimizer import Optimizer, Options, Parameters, state_arrays
from kgen.optim.terms import average_terms, bias_correction, first_settings, step_of, store

# These are the package's own values, which the results must match.
_TEMPERATURE = 0.8
"""With two averages, divides the update before tanh limits it."""
_DEFECT_WEIGHT = 0.3
"""With one average, how much a gradient that departs from the momentum damps the update."""
_RADIUS = 0.05
"""The share of an element, or of the tensor's norm, that a step may move it by."""
_LEAST_ELEMENT = 0.01
"""The coordinate bound lets an element near 0 move as if it were this large."""
_LEAST_AGREEMENT = 0.5
"""Caution scales an update up by at most the inverse of this."""
_DUAL_GAIN, _TD_GAIN = 0.2, 0.05
"""How far each step moves the two coefficients towards its own, in either variant."""

_LARGEST_GRADIENT = 1e18
"""Its square is still finite."""
_LEAST_DIVISOR = 1e-12
"""Keeps the update finite where both the spread and `eps` are 0."""
_LINEAR_TANH = 1e-4
"""Below this, `tanh(x) / x` rounds to 1."""


def _finite(g: kg.Value) -> kg.Value:
    """In a kernel: a gradient in f32, with 0 for what is not finite."""
    return kg.where(kg.isfinite(g), kg.clip(g.astype(kg.f32), -_LARGEST_GRADIENT, _LARGEST_GRADIENT), 0.0)


def _proposal(
    settings: kg.Tensor, step: kg.Value, g: kg.Value, drift: kg.Value, old: list[kg.Value], cautious: bool
) -> tuple[kg.Value, kg.Value, list[kg.Value]]:
    """In a kernel: the unscaled update, whether it agrees with the gradient, and the new values of the averages."""
    _lr, _decay, eps, gain1, log_beta1, gain2, log_beta2, lookahead = first_settings(settings, 8)
    m = old[0]
    new, ahead = [m + gain1 * (g - m)], m + lookahead * (g - m)
    if len(old) == 1:
        defect = _DEFECT_WEIGHT * kg.abs(g - m - drift)
        update = ahead / ((1 - lookahead) * kg.abs(m) + lookahead * kg.abs(g) + defect + eps)
    else:
        new = [*new, old[1] + gain2 * ((g - new[0] - (1 - gain1) * drift) ** 2 - old[1])]
        spread = kg.sqrt(new[1]) * kg.rsqrt(bias_correction(log_beta2, step)) + eps
        update = kg.tanh(
            ahead / kg.maximum(_TEMPERATURE * bias_correction(log_beta1, step + 1) * spread, _LEAST_DIVISOR)
        )
    agrees = update * g > 0
    return kg.where(agrees, update, 0.0) if cautious else update, agrees, new


def _sums(update: kg.Value, agrees: kg.Value, p: kg.Value, over: kg.Value) -> list[kg.Value]:
    """In a kernel: how many elements agree with the gradient, and the squared norms of update and parameter."""
    return [kg.sum(x, over=over) for x in (agrees.astype(kg.f32), update * update, p * p)]


def _caution(agreeing: kg.Value, size: Any) -> kg.Value:
    """In a kernel: the factor that makes up for the elements of an update which caution drops."""
    return 1 / kg.clip(agreeing / size, _LEAST_AGREEMENT, 1.0)


def _bound(rate: kg.Value, update_squares: kg.Value, param_squares: kg.Value) -> kg.Value:
    """In a kernel: the factor that keeps the norm of a step within the radius."""
    reach = rate * kg.sqrt(update_squares) / (_RADIUS * kg.maximum(kg.sqrt(param_squares), 1.0))
    return kg.where(reach < _LINEAR_TANH, 1.0, kg.tanh(reach) / reach)


@kg.kernel
def _centre(grad: kg.Tensor, means: kg.Tensor, drift: kg.Tensor) -> None:
    """Sets `drift` to the mean of the gradient less the momentum."""
    (i,) = kg.axes(1)
    drift[0] = kg.mean(_finite(grad[i]) - means[i], over=i)


@kg.kernel
def _first_coefficients(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    caution: kg.Tensor,
    scale: kg.Tensor,
    drift: kg.Tensor,
    *,
    averages: int,
    cautious: bool,
    radial: bool,
) -> None:
    """Sets the two coefficients for the first step, from its own sums.

    The device decides which step that is: at any other, the loop has no rounds.
    """
    step, size, zero = step_of(clocks, slot), param.shape[0], kg.cast(0, kg.f32)
    totals = [zero, zero, zero]
    for i in kg.tiles(kg.where(step == 1, size, 0)):
        update, agrees, _ = _proposal(settings, step, _finite(grad.get(i)), drift[0], [zero] * averages, cautious)
        sums = _sums(update, agrees, param.get(i).astype(kg.f32), i)
        totals = [total + part for total, part in zip(totals, sums, strict=True)]
    gain = _caution(totals[0], size) if cautious else 1.0
    if cautious:
        kg.scatter(caution, (0,), gain, where=step == 1)
    if radial:
        kg.scatter(scale, (0,), _bound(settings[0] * gain, *totals[1:]), where=step == 1)


@kg.kernel
def _luminav(
    settings: kg.Tensor,
    clocks: kg.Tensor,
    slot: int,
    grad: kg.Tensor,
    param: kg.Tensor,
    caution: kg.Tensor,
    scale: kg.Tensor,
    drift: kg.Tensor,
    *averages: kg.Tensor,
    cautious: bool,
    bound: str | None,
    stochastic: bool,
) -> None:
    """One step, which also moves the two coefficients for the next."""
    (i,) = kg.axes(1)
    (lr, decay), step, p = first_settings(settings, 2), step_of(clocks, slot), param[i].astype(kg.f32)
    old = [average[i] for average in averages]
    update, agrees, new = _proposal(settings, step, _finite(grad[i]), drift[0], old, cautious)
    agreeing, update_squares, param_squares = _sums(update, agrees, p, i)
    change = lr * caution[0] * scale[0] * update
    if bound == "coordinate":
        room = _RADIUS * kg.sqrt(p * p + _LEAST_ELEMENT**2)
        change = room * kg.tanh(change / room)
    for average, value in zip(averages, new, strict=True):
        average[i] = value
    store(param, i, p - (lr * decay * p + change), clocks, slot, stochastic)
    gain = kg.where(step == 1, 0.0, _DUAL_GAIN if len(averages) == 2 else _TD_GAIN)
    if cautious:
        caution[0] = caution[0] + gain * (_caution(agreeing, param.shape[0]) - caution[0])
    if bound == "radial":
        scale[0] = scale[0] + gain * (_bound(lr * caution[0], update_squares, param_squares) - scale[0])


class LuminaV(Optimizer):
    """The optimiser of the `luminamoon` package, which takes a cautious step inside a trust region.

    `variant` is "dual", with two averages for each parameter, or "td", with one. `cautious` drops the elements of an
    update that oppose the gradient. `bound` limits a step by each element ("coordinate"), by the tensor's norm
    ("radial"), or not at all (None). A gradient element that is not finite counts as 0.
    """

    _numbers = "lr", "betas", "eps", "weight_decay"

    def __init__(
        self,
        params: Parameters,
        lr: float = 8e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.08,
        variant: str = "dual",
        cautious: bool = True,
        centered: bool = False,
        bound: str | None = "coordinate",
        *,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, variant=variant, cautious=cautious,
            centered=centered, bound=bound, stochastic_rounding=stochastic_rounding,
        )  # fmt: skip

    @staticmethod
    def _settings(options: Options) -> tuple[float, ...]:
        beta1, beta2 = options["betas"]
        averaging = *average_terms(beta1), *average_terms(beta2), 1 - beta1**2
        return options["lr"], options["weight_decay"], options["eps"], *averaging

    @staticmethod
    def _constants(options: Options) -> dict[str, Any]:
        for name, known in (("variant", ("dual", "td")), ("bound", ("coordinate", "radial", None))):
            if options[name] not in known:
                raise CallArgumentError(f"{name} must be one of {', '.join(map(repr, known))}, not {options[name]!r}")
        flags = {name: bool(options[name]) for name in ("cautious", "centered")}
        return flags | {name: options[name] for name in ("variant", "bound")}

    @staticmethod
    def _initial_state(param: Array, options: Options) -> dict[str, Array]:
        starts = {"caution": 1.0, "scale": 1.0, "drift": 0.0}
        small = {name: ops.full((), start, device=param.device) for name, start in starts.items()}
        return small | state_arrays(param, exp_avg=True, exp_avg_sq=options["variant"] == "dual")

    @staticmethod
    def _update(
        settings: Array,
        clocks: Array,
        slot: int,
        grad: Array,
        param: Array,
        caution: Array,
        scale: Array,
        drift: Array,
        *averages: Array,
        variant: str,
        cautious: bool,
        centered: bool,
        bound: str | None,
        stochastic: bool,
    ) -> None:
        shared = settings, clocks, slot, grad, param, caution, scale, drift
        # As in `luminamoon`, a lone element is not centred: that would leave nothing of it.
        if centered and param.size > 1:
            _centre(grad, averages[0], drift)
        if cautious or bound == "radial":
            _first_coefficients(*shared, averages=len(averages), cautious=cautious, radial=bound == "radial")
        _luminav(*shared, *averages, cautious=cautious, bound=bound, stochastic=stochastic)

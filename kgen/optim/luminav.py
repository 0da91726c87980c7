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
from kgen.optim.optimizer import Optimizer, Options, Parameters, moments
from kgen.optim.terms import average_terms, correction, step_of, store, unpacked

_TEMPERATURE, _DEFECT_WEIGHT, _RADIUS = 0.8, 0.3, 0.05


def _finite(g: kg.Value) -> kg.Value:
    # The limit keeps squares finite.
    return kg.where(kg.isfinite(g), kg.clip(g.astype(kg.f32), -1e18, 1e18), 0.0)


def _proposal(
    settings: kg.Tensor, step: kg.Value, g: kg.Value, drift: kg.Value, old: list[kg.Value], cautious: bool
) -> tuple[kg.Value, kg.Value, list[kg.Value]]:
    """The unscaled update, whether it agrees with the gradient, and the new values of the one or two averages."""
    _, _, eps, gain1, log_beta1, gain2, log_beta2, lookahead = unpacked(settings, 8)
    m = old[0]
    new, ahead = [m + gain1 * (g - m)], m + lookahead * (g - m)
    if len(old) == 1:
        defect = _DEFECT_WEIGHT * kg.abs(g - m - drift)
        update = ahead / ((1 - lookahead) * kg.abs(m) + lookahead * kg.abs(g) + defect + eps)
    else:
        new = [*new, old[1] + gain2 * ((g - new[0] - (1 - gain1) * drift) ** 2 - old[1])]
        spread = kg.sqrt(new[1]) * kg.rsqrt(correction(log_beta2, step)) + eps
        update = kg.tanh(ahead / kg.maximum(_TEMPERATURE * correction(log_beta1, step + 1) * spread, 1e-12))
    agrees = update * g > 0
    return kg.where(agrees, update, 0.0) if cautious else update, agrees, new


def _sums(update: kg.Value, agrees: kg.Value, p: kg.Value, over: kg.Value) -> list[kg.Value]:
    return [kg.sum(x, over=over) for x in (agrees.astype(kg.f32), update * update, p * p)]


def _caution(agreeing: kg.Value, size: Any) -> kg.Value:
    return 1 / kg.clip(agreeing / size, 0.5, 1.0)


def _bound(rate: kg.Value, update_squares: kg.Value, param_squares: kg.Value) -> kg.Value:
    reach = rate * kg.sqrt(update_squares) / (_RADIUS * kg.maximum(kg.sqrt(param_squares), 1.0))
    return kg.where(reach < 1e-4, 1.0, kg.tanh(reach) / reach)


@kg.kernel
def _centre(grad: kg.Tensor, means: kg.Tensor, drift: kg.Tensor) -> None:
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
    """The first step takes its own sums. The device decides which that is: at any other, the loop has no rounds."""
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
    (i,) = kg.axes(1)
    (lr, decay), step, p = unpacked(settings, 2), step_of(clocks, slot), param[i].astype(kg.f32)
    old = [average[i] for average in averages]
    update, agrees, new = _proposal(settings, step, _finite(grad[i]), drift[0], old, cautious)
    agreeing, update_squares, param_squares = _sums(update, agrees, p, i)
    change = lr * caution[0] * scale[0] * update
    if bound == "coordinate":
        room = _RADIUS * kg.sqrt(p * p + 1e-4)
        change = room * kg.tanh(change / room)
    for average, value in zip(averages, new, strict=True):
        average[i] = value
    store(param, i, p - (lr * decay * p + change), clocks, slot, stochastic)
    gain = kg.where(step == 1, 0.0, 0.2 if len(averages) == 2 else 0.05)
    if cautious:
        caution[0] = caution[0] + gain * (_caution(agreeing, param.shape[0]) - caution[0])
    if bound == "radial":
        scale[0] = scale[0] + gain * (_bound(lr * caution[0], update_squares, param_squares) - scale[0])


class LuminaV(Optimizer):
    """`variant` is "dual", with two averages a parameter, or "td", with one. `bound` is "coordinate", "radial" or None.

    A gradient element that is not finite counts as 0.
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
        return small | moments(param, exp_avg=True, exp_avg_sq=options["variant"] == "dual")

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

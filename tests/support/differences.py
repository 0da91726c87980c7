"""Holds a backward function to central differences of the oracle, and a device's gradients to the oracle's."""

import numpy as np

import kgen as kg
from kgen.ir.verify import verify_function

STEP = 2.0**-8


def _results(function, args):
    with kg.device("cpu"):
        results = function(*args)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    return [np.asarray(result).astype(np.float64) for result in results if result.dtype == np.float32]


def _is_float(arg):
    return isinstance(arg, np.ndarray) and arg.dtype == np.float32


def gradients(kernel, args, seeds, device):
    """For each f32 tensor among `args`, with a seed for each f32 result."""
    with device:
        given = [kg.asarray(x, requires_grad=_is_float(x)) if isinstance(x, np.ndarray) else x for x in args]
        results = kernel(*given)
        results = [r for r in (results if isinstance(results, tuple) else (results,)) if r.dtype == kg.f32]
        sum((result * kg.asarray(seed)).sum() for result, seed in zip(results, seeds, strict=True)).backward()
        found = [x.grad for x, host in zip(given, args, strict=True) if _is_float(host)]
    for backward in filter(None, kernel._traced_for(given, {}).backward_kernels.values()):
        verify_function(backward._traced.function)
    return [None if gradient is None else gradient.numpy() for gradient in found]


def check(kernel, args, draw, device=None):
    """Says whether some result was smooth and moved, so that the comparison could have failed."""
    floats = [n for n, arg in enumerate(args) if _is_float(arg)]
    direction = {n: draw.choice([-1.0, -0.5, 0.5, 1.0], args[n].shape) for n in floats}

    def at(steps):
        moved = {n: np.asarray(args[n] + steps * STEP * direction[n], np.float32) for n in floats}
        return _results(
            kernel, [moved.get(n, np.array(arg) if isinstance(arg, np.ndarray) else arg) for n, arg in enumerate(args)]
        )

    samples = [np.stack(values) for values in zip(*map(at, (-2, -1, 0, 1, 2, 0.37)), strict=True)]
    if not samples or not all(np.isfinite(values).all() for values in samples):
        return False
    seeds, expected, scale, noise = [], 0.0, 0.0, 0.0
    for values in samples:
        slope = (values[0] - 8 * values[1] + 8 * values[3] - values[4]) / (12 * STEP)
        rounding = 2.0**-22 * np.maximum(np.abs(values).max(0), 1) / STEP
        # A kink or a jump within reach shows in the third differences, and an even staircase between the steps.
        between = values[2] + 0.37 * STEP * slope + 0.37**2 / 2 * (values[1] - 2 * values[2] + values[3])
        roughness = np.abs([*np.diff(values[:5], 3, axis=0), values[5] - between]).max(0) / STEP
        seed = np.asarray(draw.standard_normal(slope.shape) * (roughness <= 1e-3 * np.abs(slope) + 4 * rounding))
        seeds.append(seed.astype(np.float32))
        expected += (seed * slope).sum()
        scale, noise = scale + ((seed * slope) ** 2).sum(), noise + ((seed * rounding) ** 2).sum()
    if not scale:
        return False
    found = gradients(kernel, args, seeds, kg.device("cpu"))
    derived = sum(
        (g.astype(np.float64) * direction[n]).sum() for n, g in zip(floats, found, strict=True) if g is not None
    )
    assert abs(derived - expected) <= 3e-3 * scale**0.5 + 8 * noise**0.5, f"{derived}, not {expected}"
    for got, want in zip(gradients(kernel, args, seeds, device), found, strict=True) if device else ():
        if want is not None:
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * max(np.abs(want).max(initial=0), 1))
    return scale > 1e4 * noise

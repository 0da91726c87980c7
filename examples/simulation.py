"""Kernels that step a system through time."""

import kgen as kg


@kg.kernel(signature="f32[H, W], f32, i32")
def diffuse(heat, rate, steps):
    """In place. Each round reads its neighbours' last values, so the plan repeats its dispatches."""
    y, x = kg.arange(heat.shape[0] - 2), kg.arange(heat.shape[1] - 2)
    for _ in range(steps):
        around = heat[y, x + 1] + heat[y + 2, x + 1] + heat[y + 1, x] + heat[y + 1, x + 2]
        heat[y + 1, x + 1] += rate * (around - 4 * heat[y + 1, x + 1])


@kg.kernel(signature="f32[N, 3], f32[N, 3], f32[N], f32")
def gravity_step(position, velocity, mass, dt, *, softening=0.01):
    """All pairs, in place. Every body sees the positions from before the step."""
    i, j, d, e = kg.axes(4)
    squared = kg.sum((position[j, e] - position[i, e]) ** 2, over=e) + softening
    velocity[i, d] += dt * kg.sum(mass[j] * kg.rsqrt(squared) ** 3 * (position[j, d] - position[i, d]), over=j)
    position[i, d] += dt * velocity[i, d]


@kg.kernel(signature="f32[W], f32[H], i32")
def mandelbrot(real, imaginary, most):
    """Each pixel loops until its own point escapes."""
    y, x = kg.axes(2)
    a, b, steps = 0.0, 0.0, 0
    while (a * a + b * b <= 4) & (steps < most):
        a, b = a * a - b * b + real[x], 2 * a * b + imaginary[y]
        steps += 1
    return steps.astype(kg.u16).order(y, x)

"""Kernels that step a system through time. `python examples/simulation.py` draws simulation.png."""

import numpy as np

import kgen as kg

SOFTENING = 0.01
"""Added to each squared distance, so that the force between two bodies stays finite as they meet."""


@kg.kernel(signature="f32[H, W], f32, i32")
def diffuse(heat, rate, steps):
    """In place. Each round reads its neighbours' last values, so the plan repeats its dispatches."""
    y, x = kg.arange(heat.shape[0] - 2), kg.arange(heat.shape[1] - 2)
    for _ in range(steps):
        around = heat[y, x + 1] + heat[y + 2, x + 1] + heat[y + 1, x] + heat[y + 1, x + 2]
        heat[y + 1, x + 1] += rate * (around - 4 * heat[y + 1, x + 1])


@kg.kernel(signature="f32[N, 3], f32[N, 3], f32[N], f32")
def gravity_step(position, velocity, mass, dt, *, softening=SOFTENING):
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


def heated_plate(size, steps):
    """The temperature of a plate with one hot edge and a hot square, after the heat has spread."""
    heat = np.zeros((size, size), np.float32)
    heat[-1] = heat[size // 4 : size // 2, size // 4 : size // 2] = 1
    diffuse(heat, 0.2, steps)
    return heat


def galaxy(count, steps):
    """The positions of stars that start as a straight bar, after they have orbited a heavy centre."""
    random = np.random.default_rng(0)
    along = random.uniform(0.3, 1, count) * random.choice([-1, 1], count)
    position = np.stack([along, random.normal(0, 0.03, count), np.zeros(count)], 1)
    circling = along * (along**2 + SOFTENING) ** -0.75  # the speed that keeps a star on its circle
    velocity = np.stack([np.zeros(count), circling, np.zeros(count)], 1)
    mass = np.full(count, 0.02 / count)
    position[0], velocity[0], mass[0] = 0, 0, 1
    position, velocity, mass = (kg.asarray(array, kg.f32) for array in (position, velocity, mass))
    for _ in range(steps):
        gravity_step(position, velocity, mass, 0.01)
    return position.numpy()


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained", subplot_kw={"xticks": [], "yticks": []})
    real, imaginary = np.linspace(-2, 0.6, 400, dtype=np.float32), np.linspace(-1.3, 1.3, 400, dtype=np.float32)
    panels[0].imshow(heated_plate(96, 200), cmap="inferno")
    panels[1].scatter(*galaxy(800, 130)[:, :2].T, s=2)
    panels[1].set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal")
    panels[2].imshow(np.log(mandelbrot(real, imaginary, 100) + 1.0), cmap="magma")
    for panel, title in zip(panels, ["diffuse", "gravity_step", "mandelbrot"], strict=True):
        panel.set_title(title)
    figure.savefig("simulation.png", dpi=80)

"""Engineering."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def domination_counts(costs):
    design, rival, goal = kg.axes(3)
    theirs, ours = costs[rival, goal], costs[design, goal]
    return kg.sum(kg.all(theirs <= ours, over=goal) & kg.any(theirs < ours, over=goal), over=rival).order(design)


@CASES.peer_of(
    "Pareto domination among designs",
    domination_counts,
    lambda n=20_000, goals=3: [f32(n, goals)],
    small={"n": 19, "goals": 3},
)
def _(costs):
    return ((costs <= costs[:, None]).all(2) & (costs < costs[:, None]).any(2)).sum(1, dtype=torch.int32)


@kg.kernel
def waiting_times(services, gaps):
    (queue,) = kg.axes(1)
    waits, wait = kg.empty(gaps.shape, kg.f32), 0.0
    for customer in range(gaps.shape[1]):
        wait = kg.maximum(wait + services[queue, customer] - gaps[queue, customer], 0)
        waits[queue, customer] = wait
    return waits


@CASES.peer_of(
    "waits in queues, by Lindley's recursion",
    waiting_times,
    lambda n=50_000, customers=500: [uniform(0.2, 1.7, n, customers), uniform(0, 2, n, customers)],
    small={"n": 3, "customers": 11},
)
def _(services, gaps):
    backlog = (services - gaps).cumsum(1)
    return backlog - backlog.cummin(1).values.clamp(max=0)


LAMINAR = 2300e-6
"""The most speed times diameter of a smooth flow. That is one product, so every device rounds it alike."""


@kg.kernel
def pressure_losses(speeds, diameters, roughness):
    """Water's loss for each metre of pipe. Turbulent flow takes Colebrook's friction factor."""
    hour, pipe = kg.axes(2)
    speed, diameter = speeds[hour, pipe], diameters[pipe]
    reynolds = kg.abs(speed) * diameter * 1e6
    if kg.abs(speed) * diameter < LAMINAR:
        loss = 0.032 * speed / diameter**2
    else:
        root = 7.0
        for _ in range(5):
            root = -2 * kg.log10(roughness[pipe] / (3.7 * diameter) + 2.51 * root / reynolds)
        loss = 500 * speed * kg.abs(speed) / (diameter * root**2)
    return loss.order(hour, pipe)


@CASES.peer_of(
    "friction in a city's water pipes",
    pressure_losses,
    lambda hours=168, pipes=180_001: [
        f32(hours, pipes, scale=0.3),
        uniform(0.05, 0.4, pipes),
        uniform(1e-5, 1e-3, pipes),
    ],
    small={"hours": 7, "pipes": 9},
)
def _(speeds, diameters, roughness):
    reynolds, root = speeds.abs() * diameters * 1e6, 7.0
    for _ in range(5):
        root = -2 * (roughness / (3.7 * diameters) + 2.51 * root / reynolds).log10()
    turbulent = 500 * speeds * speeds.abs() / (diameters * root**2)
    return torch.where(speeds.abs() * diameters < LAMINAR, 0.032 * speeds / diameters**2, turbulent)


@kg.kernel
def bus_powers(voltages, angles, ends, admittances):
    """The active and reactive power that leaves each bus along its lines, in each scenario."""
    scenario, line, end, part = kg.axes(4)
    here, there = ends[line, end], ends[line, 1 - end]
    g, b = admittances[line, 0], admittances[line, 1]
    own, both = voltages[scenario, here] ** 2, voltages[scenario, here] * voltages[scenario, there]
    turn = angles[scenario, here] - angles[scenario, there]
    active = g * own - both * (g * kg.cos(turn) + b * kg.sin(turn))
    reactive = -b * own - both * (g * kg.sin(turn) - b * kg.cos(turn))
    powers = kg.zeros((*voltages.shape, 2), kg.f32)
    powers[scenario, here, part] += kg.stack((active, reactive), part)
    return powers


def power_lines(buses: int) -> list:
    """Lines between buses whose numbers are close, and their admittances."""
    rng, lines = np.random.default_rng(0), buses * 7 // 4
    first = np.sort(rng.integers(0, buses, lines))
    return [np.stack((first, (first + rng.geometric(0.02, lines)) % buses), 1).astype(np.int32), f32(lines, 2)]


@CASES.peer_of(
    "power flows in an electric grid",
    bus_powers,
    lambda scenarios=600, buses=9241: [
        uniform(0.9, 1.1, scenarios, buses),
        f32(scenarios, buses, scale=0.3),
        *power_lines(buses),
    ],
    small={"scenarios": 3, "buses": 9},
)
def _(voltages, angles, ends, admittances):
    here, there, (g, b) = ends.flatten(), ends.flip(1).flatten(), admittances.repeat_interleave(2, 0).unbind(1)
    own, both = voltages[:, here] ** 2, voltages[:, here] * voltages[:, there]
    turn = angles[:, here] - angles[:, there]
    active = g * own - both * (g * turn.cos() + b * turn.sin())
    reactive = -b * own - both * (g * turn.sin() - b * turn.cos())
    return voltages.new_zeros(*voltages.shape, 2).index_add(1, here, torch.stack((active, reactive), 2))


@kg.kernel
def waked_speeds(places, directions):
    """The share of the wind that reaches each turbine, behind Gaussian wakes. Lengths are in rotors' diameters."""
    layout, wind, turbine, other = kg.axes(4)
    dx, dy = (places[layout, turbine, k] - places[layout, other, k] for k in range(2))
    cosine, sine = kg.cos(directions[wind]), kg.sin(directions[wind])
    behind, aside = dx * cosine + dy * sine, dy * cosine - dx * sine
    deficit = 0.0
    if behind > 0:
        width = 0.35 + 0.032 * behind
        deficit = (1 - kg.sqrt(1 - 0.1 / width**2)) * kg.exp(-0.5 * (aside / width) ** 2)
    return (1 - kg.sqrt(kg.sum(deficit**2, over=other))).order(layout, wind, turbine)


def wind_farms(layouts: int, turbines: int) -> np.ndarray:
    """Rows of nine, far enough apart that no wake reaches a turbine that stands abreast of its source."""
    grid = np.stack(np.divmod(np.arange(turbines), 9), 1).astype(np.float32)
    return 6 * grid + uniform(-1, 1, layouts, turbines, 2)


@CASES.peer_of(
    "wakes in a wind farm",
    waked_speeds,
    lambda layouts=128, winds=72, turbines=81: [wind_farms(layouts, turbines), uniform(0, 6.28, winds)],
    small={"layouts": 2, "winds": 5, "turbines": 11},
)
def _(places, directions):
    dx, dy = (places[:, None, :, None] - places[:, None, None]).unbind(4)
    cosine, sine = directions.cos()[:, None, None], directions.sin()[:, None, None]
    behind, aside = dx * cosine + dy * sine, dy * cosine - dx * sine
    width = 0.35 + 0.032 * behind
    deficit = torch.where(behind > 0, (1 - (1 - 0.1 / width**2).sqrt()) * (-0.5 * (aside / width) ** 2).exp(), 0)
    return 1 - deficit.square().sum(3).sqrt()

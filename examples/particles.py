"""Soft discs that fall and push each other apart. `python examples/particles.py` draws particles.png.

The unit square is cut into cells as wide as a disc, so a disc can touch only those in the nine cells around it.
"""

import numpy as np

import kgen as kg

STIFFNESS, DAMPING, GRAVITY = 20000.0, 4.0, 2.0


@kg.kernel(signature="f32[N, 2], f32[N, 2], i32, f32", fast_math=True)
def step(position, velocity, cells, dt):
    """Moves the discs on by `dt`, in place. Each is `1 / cells` wide."""
    i, d = kg.axes(2)
    x, y = kg.unstack(position[i, d], d)
    column, row = (kg.clip(int(part * cells), 0, cells - 1) for part in (x, y))
    # A cell holds a linked list. Each disc puts itself first, and keeps the one that was. Numbers start at 1.
    heads = kg.zeros((cells, cells), kg.i32)
    links = kg.atomic(heads, (row, column), i + 1, "set").order(i)
    push_x, push_y = 0.0, 0.0
    for cell in range(9):
        other = heads.get(row + cell // 3 - 1, column + cell % 3 - 1) - 1
        while other >= 0:
            dx, dy = x - position[other, 0], y - position[other, 1]
            squared = dx * dx + dy * dy
            if 0 < squared < 1 / (cells * cells):
                overlap = kg.rsqrt(squared) / cells - 1
                push_x, push_y = push_x + overlap * dx, push_y + overlap * dy
            other = links[other] - 1
    walls = kg.clip(position[i, d], 0, 1) - position[i, d]
    force = STIFFNESS * (kg.stack((push_x, push_y), d) + walls) - kg.stack((0.0, GRAVITY), d)
    moving = velocity[i, d] * (1 - DAMPING * dt) + force * dt
    velocity[i, d], position[i, d] = moving, position[i, d] + moving * dt


def step_in_numpy(position, velocity, cells, dt):
    """The positions and velocities after one step, from all pairs."""
    apart = position[:, None].astype(np.float64) - position
    distance = np.linalg.norm(apart, axis=-1, keepdims=True)
    overlap = np.maximum(1 / cells - distance, 0) / np.where(distance > 0, distance, np.inf)
    force = STIFFNESS * ((overlap * apart).sum(1) + position.clip(0, 1) - position) - [0, GRAVITY]
    moving = velocity * (1 - DAMPING * dt) + force * dt
    return position + moving * dt, moving


def block(cells):
    """Discs at rest, loosely packed into the left half of the square."""
    rows, columns = np.mgrid[: cells * 0.9, : cells * 0.5]
    position = np.stack([columns.ravel(), rows.ravel()], 1) + np.random.default_rng(0).uniform(0.3, 0.7, (rows.size, 2))
    return (position / cells).astype(np.float32), np.zeros((rows.size, 2), np.float32)


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    cells, dt = 50, 0.002
    position, velocity = map(kg.asarray, block(cells))
    figure, panels = plt.subplots(1, 3, figsize=(7.5, 2.6), layout="constrained")
    for panel in panels:
        _, wanted = step_in_numpy(position.numpy(), velocity.numpy(), cells, dt)
        step(position, velocity, cells, dt)
        print(f"a step's velocities differ from NumPy's by {abs(velocity.numpy() - wanted).max():.1e} at most")
        panel.scatter(*position.numpy().T, s=6, c=np.hypot(*velocity.numpy().T), vmin=0, vmax=0.6)
        panel.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect="equal")
        for _ in range(400):
            step(position, velocity, cells, dt)
    figure.savefig("particles.png", dpi=80)

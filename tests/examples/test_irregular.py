"""The examples with branches, local arrays and atomics, against their NumPy answers."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from examples import hash_join, particles, ray_tracer


def test_ray_tracer(device):
    boxes, spheres = ray_tracer.scene(6)
    hit, light = ray_tracer.trace(boxes, spheres, 24)
    assert_array_equal(hit, ray_tracer.trace_in_numpy(spheres, 24))
    assert 0.1 < (hit >= 0).mean() < 0.9
    assert np.all((light > 0) == (hit >= 0)) and light.max() < 1.001


def test_particles(device):
    position, velocity = particles.block(14)
    position *= 0.8
    for _ in range(2):
        wanted = particles.step_in_numpy(position, velocity, 14, 0.002)
        particles.step(position, velocity, 14, 0.002)
        assert_allclose([position, velocity], wanted, atol=1e-5)
    assert abs(velocity[:, 0]).max() > 0.1


def test_hash_join(device):
    keys, wanted = hash_join.tables(250, 700)
    pairs = hash_join.join(keys, wanted)
    assert len(pairs) > 100
    assert_array_equal(pairs[pairs[:, 0].argsort()], hash_join.join_in_numpy(keys, wanted))

"""A loop with stores leaves its results in tensors, which no pass may copy before that loop has run."""

import pytest

import kgen as kg
from tests.programs.devices import open_device
from tests.support.ways import Ways, whole


def multiplied(x, w, trail):
    k, m, batch, n = kg.axes(4)
    state = x[k, m, batch]
    for step in range(trail.shape[0]):
        state = state + step
        trail[step, k, m, batch] = state
    return kg.sum(state * w[batch, k, n], over=k).order(batch, m, n)


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
def test_a_result_is_not_repacked_for_a_product_before_its_loop():
    arguments = [whole(8, 9, 5), whole(5, 8, 9), whole(2, 8, 9, 5)]
    Ways(multiplied, arguments, open_device("width-4")).run_all(schedules=1)

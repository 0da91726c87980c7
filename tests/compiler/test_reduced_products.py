"""A reduction along one side of a product is split into windows, and still takes the product tile by tile."""

import pytest

import kgen as kg
from tests.programs.devices import TARGETS, open_device
from tests.support.plans import plan_of
from tests.support.ways import Ways, half


def best_match(queries, keys):
    i, j, k = kg.axes(3)
    return kg.argmax(kg.sum(queries[i, k] * keys[j, k], over=k), over=j).order(i)


def nearest(points, centres):
    i, j, k = kg.axes(3)
    return kg.argmin(kg.sum(abs(points[i, k] - centres[j, k]), over=k), over=j).order(i)


def best_and_its_score(queries, keys):
    i, j, k = kg.axes(3)
    score = kg.sum(queries[i, k] * keys[j, k], over=k)
    return kg.argmax(score, over=j).order(i), kg.max(score, over=j).order(i)


@pytest.mark.parametrize("kernel", [best_match, nearest, best_and_its_score])
@pytest.mark.parametrize("target", ["tensor-cores", "webgpu"])
def test_the_position_of_an_extreme_needs_no_stored_product(kernel, target):
    rows, columns = 4096, 100_001
    plan = plan_of(kernel, f"f16[{rows}, 128], f16[{columns}, 128]", TARGETS[target])
    assert sum(tensor.size.constant for tensor in plan.tensors) < rows * columns / 100


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("kernel", [best_match, nearest, best_and_its_score])
def test_every_way_finds_the_first_extreme(kernel):
    ways = Ways(kernel, [half(17, 16), half(300, 16)], open_device("small-tensor-cores"))
    ways.run_all(schedules=2)
    assert any("is split into parts" in each for each in ways.seen)

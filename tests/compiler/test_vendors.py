"""Other vendors' compilers, on a few of the kernels that `python -m benchmarks.vendors` shows them."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.kernels import layer_norm
from benchmarks.vendors.cases import QUICK, Case
from benchmarks.vendors.compilers import mesa_folder
from benchmarks.vendors.judging import Judge
from kgen import ops
from kgen.compiler.estimates.pressure import register_pressure
from kgen.ir.machine import NVIDIA
from kgen.ir.types import f32
from tests.support import judges
from tests.support.routes import Program

TIGHTEST = [
    ("vega", "wgsl"),
    ("xe", "native"),
    ("xe", "wgsl"),
    ("xe2", "native"),
    ("rdna3", "native"),
    ("a630", "native"),
]


@pytest.fixture
def mesa():
    judges.require("naga")
    if mesa_folder() is None:
        judges.unavailable("Mesa's compilers are not installed")


@pytest.mark.driver
@pytest.mark.parametrize(("card", "route"), TIGHTEST)
def test_no_shader_spills_or_starves_the_card_of_waves(mesa, card, route):
    with Judge(card, route) as judge:
        faults = [fault for case in QUICK for fault in judge.judge(case).faults]
    assert [fault for fault in faults if "to compile" not in fault] == []


@pytest.mark.driver
def test_a_product_for_another_machine_is_seen_to_spill(mesa):
    with Judge("xe", "native") as judge:
        judge.target = replace(judge.target, machine=NVIDIA)
        assert judge.judge(QUICK[0]).spills > 16


@pytest.mark.driver
def test_the_passes_over_a_long_row_are_not_unrolled_into_registers(mesa):
    with Judge("xe", "wgsl") as judge:
        assert judge.judge(Case("layer norm", layer_norm, "f16[1024, 40960]")).spills == 0


@pytest.mark.driver
def test_a_window_over_a_tensor_of_four_pages_does_not_spill(mesa):
    with Judge("xe", "wgsl") as judge:
        assert judge.judge(Case("max pool", lambda x: ops.max_pool2d(x, 3, 2, 1), "f32[128, 64, 112, 112]")).spills == 0


def test_pressure_counts_what_is_live_and_differs_among_threads():
    p = Program()
    data = p.buffer(np.zeros(64, np.float32), width=4)
    kept, scale = p.load(data, p.thread), p.const(2, f32)
    total = p.var(scale)
    with p.count(p.int(0), p.int(8)) as turn:
        # `kept` is used before the load, and stays live past it for the next round.
        p.set(total, p.op("mul", p.extract(kept, 0), scale))
        p.set(total, p.extract(p.load(data, turn), 1))
    p.store(p.output(8, np.float32), p.thread, p.get(total))
    assert register_pressure(p.finish()[0]) == 10  # Two vectors, the total and the thread's number.

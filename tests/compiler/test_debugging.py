"""Prints, asserts on data, and what a bad index tells."""

import numpy as np
import pytest

import kgen as kg
from tests.support.frontend_support import ints


def test_debug_print(anywhere, capsys):
    @kg.kernel
    def show(x, rounds):
        i, j = kg.axes(2)
        kg.debug_print("x", x[i, j], (i > 0, 7), where=j == 1)
        for t in range(rounds[i]):
            if t != 1:
                kg.debug_print(f"round {t} of {x[i, 0]:.2f}")
        kg.debug_print("done")

    show(np.float32([[1, 0.1], [3, -np.inf]]), ints(3, 1))
    assert capsys.readouterr().out.splitlines() == [
        "[i=0, j=1] x 0.1 (False, 7)",
        "[i=1, j=1] x -inf (True, 7)",
        "[i=0] round 0 of 1.00",
        "[i=0] round 2 of 1.00",
        "[i=1] round 0 of 3.00",
        "done",
    ]


def test_a_call_prints_a_limited_number_of_lines(anywhere, capsys):
    @kg.kernel
    def show(x):
        (i,) = kg.axes(1)
        kg.debug_print(x[i])

    show(kg.asarray(np.zeros(1500, np.uint8)))
    *lines, last = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == 1024 and last.startswith("... and 476 more")
    show(np.uint8([9]))
    assert capsys.readouterr().out == "[i=0] 9\n"


@pytest.mark.usefixtures("on_the_oracle")
def test_pythons_print_runs_at_compile_time(capsys):
    @kg.kernel
    def show(x):
        (i,) = kg.axes(1)
        print(f"{x.shape[0]} items", f"of {x[i]}" + "!")

    show(ints(1, 2)), show(ints(1, 2))
    assert capsys.readouterr().out == "2 items of <i32 value over (i)>!\n"


def test_an_assert_on_data(anywhere):
    @kg.kernel
    def roots(x, wanted):
        (i,) = kg.axes(1)
        assert kg.any(wanted[i], over=i), "nothing is wanted"
        if wanted[i]:
            assert x[i] >= 0, f"{x[i]} has no root"
            if x[i] > 99:
                raise ValueError("too large")
        return kg.sqrt(x[i]).order(i)

    x = np.float32([4, -1.5, 100])
    assert roots(x, np.bool_([1, 0, 0]))[0] == 2
    failures = {(0, 0, 0): "nothing is wanted\n", (1, 1, 0): "-1.5 has no root, at i=1", (0, 0, 1): "too large, at i=2"}
    for wanted, message in failures.items():
        with pytest.raises(kg.Error, match=message) as caught:
            roots(x, np.bool_(wanted))
        assert type(caught.value) is kg.Error and caught.value.at.file.endswith("test_debugging.py")


@pytest.mark.parametrize("stores", [False, True])
def test_a_bad_index_gives_itself_the_extent_and_the_position(anywhere, stores):
    @kg.kernel
    def access(table, ids, *, stores):
        r, c = kg.axes(2)
        if stores:
            table[1, ids[r, c]] = 1
        return 0 if stores else table[1, ids[r, c]].order(r, c)

    ids = np.zeros((30, 41), np.int32)
    ids[17, 38] = -12
    with pytest.raises(kg.BoundsError) as caught:
        access(np.ones((2, 5), np.int32), ids, stores=stores)
    assert caught.value.message == "index -12 is outside dimension 1 of table, whose extent is 5, at r=17, c=38"


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize("adds", [False, True])
def test_a_store_that_overflows_warns(adds):
    @kg.kernel
    def narrow(out, x, *, adds):
        (i,) = kg.axes(1)
        if adds and x[i] < 1e6:
            out[0] += x[i]
        elif x[i] != 1e6:
            out[i] = x[i]

    narrow(np.zeros(3, np.float16), np.float32([1, np.inf, 1e6]), adds=adds)
    with pytest.warns(kg.PrecisionWarning, match="too large for the f16 of out") as caught:
        narrow(np.zeros(2, np.float16), np.float32([4e4, 4e4] if adds else [1, 7e4]), adds=adds)
    assert caught[0].filename.endswith("test_debugging.py")


def test_reports_outlast_capture_and_export(anywhere, capsys, tmp_path):
    @kg.kernel(signature="i32[N]")
    def show(x):
        (i,) = kg.axes(1)
        kg.debug_print(x[i], where=i == 1)
        assert x[i] >= 0, f"{x[i]} is negative"

    runners = [kg.capture(lambda x: show(x + 0))]
    if anywhere.name.startswith("wgpu"):
        kg.compile(show).save(tmp_path)
        runners.append(kg.load_program(tmp_path / "show.json"))
    for run in runners:
        for number in range(3):
            run(kg.asarray(ints(0, number)))
            assert capsys.readouterr().out == f"[i=1] {number}\n"
        with pytest.raises(kg.Error, match="-7 is negative, at i=0"):
            run(kg.asarray(ints(-7, 0)))
        capsys.readouterr()

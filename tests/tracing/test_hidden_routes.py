"""State that a captured function reaches through an import, a module in a variable, a file, or code written in C."""

import functools
import gc
import importlib
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops

pytestmark = pytest.mark.usefixtures("on_the_oracle")

MODEL = """
def of_a_name(x):
    from .options import RATE
    return x * RATE

def of_a_module(x):
    from . import options
    return x * options.RATE

def of_the_package(x):
    import rated.options
    return x * rated.RATE
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "rated").mkdir()
    for name, text in {"__init__": "RATE = 1", "options": "RATE = 1", "model": MODEL}.items():
        (tmp_path / "rated" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    names = "rated", "rated.options", "rated.model"
    for name in names:
        importlib.import_module(name)
    yield sys.modules["rated"]
    for name in names:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["of_a_name", "of_a_module", "of_the_package"])
def test_an_import_inside_the_function(name, package):
    step = kg.capture(getattr(package.model, name))
    for rate in 2, 5:
        package.RATE = package.options.RATE = rate
        assert [step(ops.ones(1)).item() for _ in range(2)] == [rate] * 2
    assert step.cache_info() == (2, 2)


def imports_os():
    import os

    return float(os.environ["KGEN_TEST_RATE"])


@pytest.mark.parametrize("read", [imports_os, lambda system=os: float(system.environ["KGEN_TEST_RATE"])])
def test_the_state_of_a_library_that_a_variable_holds(read, monkeypatch):
    step = kg.capture(lambda x: x * read())
    for rate in 2, 5:
        monkeypatch.setenv("KGEN_TEST_RATE", str(rate))
        assert [step(ops.ones(1)).item() for _ in range(2)] == [rate] * 2
    assert step.cache_info() == (2, 2)


def imports_numpy():
    import numpy as np

    return np.random.rand()


@pytest.mark.parametrize("draw", [imports_numpy, lambda xp=np: xp.random.rand()])
def test_the_random_numbers_of_a_library_that_a_variable_holds(draw):
    step = kg.capture(lambda x: x * draw())
    with pytest.warns(RuntimeWarning, match="random.rand"):
        assert len({step(ops.ones(1)).item() for _ in range(4)}) == 4


def test_libraries_that_it_imports_do_not_keep_it_from_replaying():
    model = nn.Sequential(nn.Linear(2, 2))

    @kg.capture
    def step(x):
        import math
        import sys

        import numpy as np

        from kgen import ops

        print(end="", file=sys.stderr)
        return ops.relu(model(x)).sum() * math.sqrt(len(list(model.modules()))) * np.float32(2)

    assert len({step(ops.ones(2)).item() for _ in range(4)}) == 1
    assert step.cache_info().replays >= 2


def test_a_file_that_it_takes_lines_from(tmp_path):
    (tmp_path / "rates").write_text("1\n2\n3\n4\n5\n")
    with open(tmp_path / "rates") as lines, open(tmp_path / "log", "w") as log:
        step = kg.capture(lambda x: x * float(next(lines)))
        with pytest.warns(RuntimeWarning, match="it uses lines"):
            assert [step(ops.ones(1)).item() for _ in range(5)] == [1, 2, 3, 4, 5]
        logged = kg.capture(lambda x: print("ran", file=log) or x + 1)
        assert [logged(ops.ones(1)).item() for _ in range(3)] == [2] * 3
        assert logged.cache_info() == (2, 1)


def closure():
    rate = 2.0

    def change(new):
        nonlocal rate
        rate = new

    return lambda _: rate, change


@pytest.fixture
def freeze():
    yield gc.freeze
    gc.unfreeze()


WRAPPERS = {
    "cache": functools.lru_cache(0),
    "cached partial": lambda read: functools.lru_cache(0)(functools.partial(read)),
    "ufunc": lambda read: np.frompyfunc(read, 1, 1),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_closure_behind_c_code_beside_another_of_the_same_code(name, is_frozen, freeze):
    (read, change), (twin, _) = closure(), closure()
    read = WRAPPERS[name](read)
    step = kg.capture(lambda x: x * twin(0) * read(0))
    if is_frozen:
        freeze()
    for rate in 2.0, 5.0:
        change(rate)
        assert [step(ops.ones(1)).item() for _ in range(2)] == [2 * rate] * 2
    assert step.cache_info() == (2, 2)


def test_a_closure_that_only_a_search_finds(freeze):
    read, change = closure()
    with np.errstate(call=read):
        step = kg.capture(lambda x: x * np.geterrcall()(0))
        for rate in 2.0, 5.0:
            change(rate)
            assert [step(ops.ones(1)).item() for _ in range(2)] == [rate] * 2
        assert step.cache_info() == (2, 2)
        freeze()
        with pytest.warns(RuntimeWarning, match=r"closure\.<locals>\.<lambda>.*gc\.freeze"):
            for rate in 3.0, 4.0, 6.0:
                change(rate)
                assert step(ops.ones(1)).item() == rate


@pytest.mark.parametrize("size", [1, 128])
def test_a_bounded_cache_is_watched(size):
    options = SimpleNamespace(rate=2.0)
    table = functools.lru_cache(size)(lambda length: ops.ones(length) * options.rate)
    step = kg.capture(lambda x: x * table(1))
    assert [step(ops.ones(1)).item() for _ in range(4)] == [2] * 4
    options.rate = 5.0
    table(2), table(1)
    assert [step(ops.ones(1)).item() for _ in range(2)] == [table(1).item()] * 2
    options.rate = 7.0
    table.cache_clear()
    assert [step(ops.ones(1)).item() for _ in range(3)] == [7] * 3
    assert step.cache_info().replays == 4


def test_a_name_that_the_program_adds_to_the_builtins(monkeypatch):
    step = kg.capture(lambda x: x * ADDED_RATE)  # noqa: F821
    for rate in 2, 5:
        monkeypatch.setattr("builtins.ADDED_RATE", rate, raising=False)
        assert [step(ops.ones(1)).item() for _ in range(2)] == [rate] * 2
    assert step.cache_info() == (2, 2)

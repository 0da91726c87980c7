"""A bundle does in every call what its function would, or the function is refused. Either way its state is put back."""

import collections
import functools
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops, optim
from tests.support.devices import open_device

pytestmark = pytest.mark.usefixtures("on_the_oracle")

SIGNATURE = "f32[2, 4], i32"


def noise(seed):
    return np.random.default_rng(seed).standard_normal((2, 4), np.float32)


def fresh_state():
    ops.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    return SimpleNamespace(
        position=0,
        is_first=True,
        empty=None,
        rows=ops.zeros((16, 4)),
        items=[],
        stack=[1, 2, 3],
        table={},
        window=collections.deque([ops.zeros((2, 4))], maxlen=2),
        seen=set(),
        host=np.zeros(4, np.float32),
        ramp=functools.lru_cache(1)(lambda length: ops.arange(length).astype(kg.f32) / 2),
        model=model,
        optimizer=optim.SGD(model.parameters(), lr=0.125, momentum=0.5),
    )


def advances_a_position(state, x, n):
    state.rows[state.position : state.position + 2] = x
    state.position += x.shape[0]
    return state.rows.sum(0)


def grows_a_cache(state, x, n):
    state.empty = x if state.empty is None else ops.concatenate([state.empty, x])
    return state.empty.sum(0)


def grows_a_list(state, x, n):
    state.items.append(x * 2)
    return ops.concatenate(state.items).sum(0)


def pops_a_list(state, x, n):
    return x * state.stack.pop()


def adds_up_in_a_dict(state, x, n):
    state.table["total"] = state.table.get("total", 0) + x
    return state.table["total"]


def treats_the_first_call_apart(state, x, n):
    state.rows[:2] = x if state.is_first else state.rows[:2] / 2 + x
    state.is_first = False
    return state.rows.sum(0)


def makes_its_state_at_first_use(state, x, n):
    if state.empty is None:
        state.empty = ops.zeros((2, 4))
    state.empty += x
    return state.empty * 1


def keeps_its_first_argument(state, x, n):
    if state.empty is None:
        state.empty = x * 1
    return x - state.empty


def keeps_its_first_scalar(state, x, n):
    if state.empty is None:
        state.empty = n
    return x * (n - state.empty)


def slides_a_window(state, x, n):
    state.window.append(x)
    return state.window[0] + x


def remembers_in_a_set(state, x, n):
    scale = 2 if "ran" in state.seen else 3
    state.seen.add("ran")
    return x * scale


def counts_in_numpy(state, x, n):
    state.host[0] += 1
    return x * state.host


def warms_up(state, x, n):
    state.position = state.position + 1
    return x * 2 if state.position > 100 else x * 3


def counts_in_an_object_that_it_makes(state, x, n):
    state.empty = state.empty or SimpleNamespace(calls=0)
    state.empty.calls += 1
    return x * 2 if state.empty.calls > 100 else x * 3


def decays_its_learning_rate(state, x, n):
    state.optimizer.param_groups[0]["lr"] /= 2
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        advances_a_position,
        grows_a_cache,
        grows_a_list,
        pops_a_list,
        adds_up_in_a_dict,
        treats_the_first_call_apart,
        makes_its_state_at_first_use,
        keeps_its_first_argument,
        keeps_its_first_scalar,
        slides_a_window,
        remembers_in_a_set,
        counts_in_numpy,
        warms_up,
        counts_in_an_object_that_it_makes,
        decays_its_learning_rate,
    ],
)
def test_what_python_carries_from_call_to_call_is_refused(function):
    state, untouched = fresh_state(), fresh_state()
    with pytest.raises(kg.CompileError, match=r"differs from call to call: it (changes|keeps)"):
        kg.compile(functools.partial(function, state), SIGNATURE)
    for n in range(2):
        got, wanted = (function(each, kg.asarray(noise(n)), n) for each in (state, untouched))
        assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: 2 if random.random() < 0.999 else 3,
        lambda: lambda: np.random.rand(),
        lambda: np.random.default_rng(0).random,
        lambda: itertools.count(1).__next__,
        lambda: lambda: time.perf_counter_ns() / 1e9,
    ],
)
def test_what_draws_or_advances_on_the_host_is_refused(make):
    read = make()
    with pytest.raises(kg.CompileError, match="differs from call to call"):
        kg.compile(lambda x: x * read(), "f32[N]")


def makes_a_table_at_first_use(state, x, n):
    if state.empty is None:
        state.empty = ops.exp(ops.arange(4) / 4) + kg.asarray(np.float32([1, 2, 3, 4]))
    return x * state.empty + n


def grows_a_table_to_fit(state, x, n):
    if x.shape[0] > state.position:
        state.position, state.empty = x.shape[0], ops.arange(x.shape[0])[:, None] * 0.5
    return x + state.empty[: x.shape[0]]


def caches_a_table(state, x, n):
    return x * state.ramp(4)


def caches_work_on_its_weights(state, x, n):
    if "doubled" not in state.table:
        state.table["doubled"] = state.model[0].weight.detach() * 2
    return x @ state.table["doubled"]


def stores_before_it_reads(state, x, n):
    state.empty, state.position = ops.attention(x[None, None], x[None, None], x[None, None]), n
    state.rows[state.position] = x[0]
    return state.empty[0, 0] + state.rows.sum(0)


def logs(state, x, n):
    state.items.append((x * 2, time.perf_counter()))
    return x + 1


def trains(state, x, n):
    state.model.eval()
    state.optimizer.zero_grad()
    loss = (state.model(x) ** 2).mean()
    loss.backward()
    state.optimizer.step()
    return loss.detach()


def draws_from_a_seed(state, x, n):
    return x + np.random.default_rng(1).standard_normal(4, np.float32)


@pytest.mark.driver
@pytest.mark.parametrize(
    "function",
    [
        makes_a_table_at_first_use,
        grows_a_table_to_fit,
        caches_a_table,
        caches_work_on_its_weights,
        stores_before_it_reads,
        logs,
        trains,
        draws_from_a_seed,
    ],
)
def test_changes_that_no_later_call_can_tell_are_exported(function, tmp_path):
    state = fresh_state()
    files = kg.compile(functools.partial(function, state), "f32[B, 4], i32", "spirv", name="function").save(tmp_path)
    assert (state.empty, state.position, state.items, state.table) == (None, 0, [], {}) and state.model.training
    program = kg.load_program(files[-1], open_device("vulkan"))
    for n in range(1, 4):
        wanted = function(state, kg.asarray(noise(n)), n)
        np.testing.assert_allclose(program(noise(n), n), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2.0 if type(x.shape[0]) == type(1) else 3.0),  # noqa: E721, UP003
        lambda x: x * (2.0 if type(1) is type(x.shape[0]) else 3.0),  # noqa: UP003
        lambda x: x * (2.0 if int is type(x.shape[0]) else 3.0),
        lambda x: x * (2.0 if type(x.shape[0]).__name__ == "int" else 3.0),
    ],
)
def test_a_branch_on_the_type_of_a_named_extent_is_refused_however_it_is_spelled(function):
    with pytest.raises(kg.CompileError, match="isinstance"):
        kg.compile(function, "f32[N]")

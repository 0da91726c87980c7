"""The optimisers against PyTorch, `luminamoon` and their formulas, and the cost of a step."""

import copy

import numpy as np
import pytest

import kgen as kg
from kgen import ops, optim
from kgen.arrays.kernels import Kernel, last_plan
from kgen.optim import adam, descent, luminav, optimizer
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support import peers
from tests.support.devices import GPUS, open_device
from tests.support.spread import spread

SHAPES = [(37, 12), (5,), ()]
STEPS = 12
CLOSE = {"rtol": 1e-5, "atol": 2e-6}


def normal(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]


def parameters(hosts, dtype=None):
    return [kg.asarray(host, dtype, requires_grad=True) for host in hosts]


def gradients(step, shapes=SHAPES):
    """The second parameter sits out two steps, so its count falls behind."""
    grads = [0.3 + g for g in normal(100 + step, shapes)]
    return [None if n == 1 and step in (0, 4) else np.asarray(g, np.float32) for n, g in enumerate(grads)]


def run(stepper, params, steps, convert=kg.asarray):
    for step in steps:
        for param, grad in zip(params, gradients(step, [tuple(p.shape) for p in params]), strict=True):
            param.grad = None if grad is None else convert(grad)
        if step == 6:
            stepper.param_groups[0]["lr"] *= 0.5
        stepper.step()


def run_ours(name, options, shapes=SHAPES, steps=STEPS):
    params = parameters(normal(0, shapes))
    stepper = getattr(optim, name)(params, **options)
    run(stepper, params, range(steps))
    return [p.numpy() for p in params], stepper


def run_peer(kind, options, shapes=SHAPES, steps=STEPS):
    torch = peers.torch()
    params = [torch.nn.Parameter(torch.tensor(host)) for host in normal(0, shapes)]
    stepper = kind(params, **options)
    run(stepper, params, range(steps), torch.tensor)
    return [p.detach().numpy() for p in params], stepper


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, **CLOSE)


def on_oracle_and_a_gpu(cases):
    return [(case, "cpu", None) for case in cases] + spread(cases, GPUS)


LIKE_PYTORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "weight_decay": 0.1, "amsgrad": True, "eps": 0.01}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.7, "centered": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


@pytest.mark.parametrize(("case", "api", "profile"), on_oracle_and_a_gpu(LIKE_PYTORCH), ids=str)
def test_steps_and_state_are_pytorchs(case, api, profile):
    name, options = case
    wanted, peer = run_peer(getattr(peers.torch().optim, name), options)
    with open_device(api, profile):
        got, stepper = run_ours(name, options)
    assert_close(got, wanted)
    state = stepper.state_dict()["state"]
    for number, theirs in peer.state_dict()["state"].items():
        assert_close([state[number][key].numpy() for key in theirs], theirs.values())


@pytest.mark.parametrize(("name", "options"), [LIKE_PYTORCH[n] for n in (1, 5, 7)], ids=str)
def test_a_run_that_pytorch_began_goes_on(name, options):
    kind = getattr(peers.torch().optim, name)
    hosts, peer = run_peer(kind, options, steps=7)
    with kg.device("cpu"):
        params = parameters(hosts)
        stepper = getattr(optim, name)(params, **options)
        stepper.load_state_dict(peer.state_dict())
        run(stepper, params, range(7, STEPS))
    assert_close([p.numpy() for p in params], run_peer(kind, options)[0])


LUMINAV = [
    {"lr": 0.02, "variant": variant, "cautious": cautious, "centered": centered, "bound": bound}
    for variant in ("dual", "td")
    for cautious, centered in ((True, False), (True, True), (False, False))
    for bound in ("coordinate", "radial", None)
]


@pytest.mark.parametrize(
    ("options", "api", "profile"), [(o, "cpu", None) for o in [{}, *LUMINAV]] + spread(LUMINAV[::4], GPUS), ids=str
)
def test_luminav_is_luminamoons(options, api, profile):
    peers.torch()
    full = {"variant": "dual", "cautious": True, "centered": False, "bound": "coordinate"} | options
    theirs = {
        "buffer": 2 if full["variant"] == "dual" else 1,
        "cautious": full["cautious"],
        "centered_defect": full["centered"],
        "bound": full["bound"] is not None,
        "bound_type": full["bound"] or "coordinate",
    } | ({"lr": options["lr"]} if options else {})
    shapes = [(37, 12), (5,), (1,)]
    wanted, _ = run_peer(peers.require("luminamoon").LuminaV, theirs, shapes)
    with open_device(api, profile):
        assert_close(run_ours("LuminaV", options, shapes)[0], wanted)


def test_luminav_takes_a_gradient_that_is_not_finite_for_zero(plain_gpu):
    results = []
    for grad in ([np.nan, np.inf, -np.inf, 1, -2], [0, 0, 0, 1, -2]):
        (param,) = parameters(normal(0, [(5,)]))
        stepper = optim.LuminaV([param], lr=0.02)
        for _ in range(2):
            param.grad = kg.asarray(np.float32(grad))
            stepper.step()
        results.append(param.numpy())
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("zero", "api", "profile"), on_oracle_and_a_gpu([False, True]))
def test_lamb_follows_its_formulas(zero, api, profile):
    shapes = [(300, 101), (5,)]
    starts = [host * (not zero) for host in normal(0, shapes)]
    wanted = []
    for n, p in enumerate(starts):
        p, m, v, t = p.astype(float), 0, 0, 0
        for step in range(STEPS):
            if (g := gradients(step, shapes)[n]) is not None:
                t, m, v = t + 1, 0.9 * m + 0.1 * g.astype(float), 0.999 * v + 0.001 * g.astype(float) ** 2
                update = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.1 * p
                trust = np.linalg.norm(p) / np.linalg.norm(update) if p.any() else 1
                p = p - (0.05 if step < 6 else 0.025) * trust * update
        wanted.append(p)
    with open_device(api, profile):
        params = parameters(starts)
        run(optim.LAMB(params, lr=0.05, weight_decay=0.1), params, range(STEPS))
    assert_close([p.numpy() for p in params], wanted)


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "LuminaV"])
def test_an_empty_parameter_and_a_transposed_gradient(name):
    with kg.device("cpu"):
        wanted, _ = run_ours(name, {"lr": 0.02}, SHAPES[:1])
        param, empty = parameters([normal(0)[0], np.zeros((0, 3), np.float32)])
        empty.grad = empty.detach()
        run(getattr(optim, name)([empty, param], lr=0.02), [param], range(STEPS), lambda g: kg.asarray(g.T.copy()).T)
    assert_close([param.numpy()], wanted)


def test_a_deep_copy_steps_its_own_parameters():
    with kg.device("cpu"):
        (param,) = parameters([np.ones((2, 1), np.float32)])
        twin, stepper = copy.deepcopy((param, optim.SGD([param], lr=0.5, momentum=0.5)))
        with pytest.warns(RuntimeWarning, match="no parameter has a gradient"):
            stepper.step()
        twin.sum().backward()
        stepper.step()
    assert (twin.tolist(), param.tolist()) == ([[0.5]] * 2, [[1]] * 2)
    assert stepper.state_dict()["state"][0]["momentum_buffer"].tolist() == [[1]] * 2


def test_groups_have_their_own_options():
    with kg.device("cpu"):
        a, b, c = parameters([np.ones(2, np.float32)] * 3)
        stepper = optim.SGD([{"params": [a]}, {"params": b, "lr": 0.5}], lr=0.25)
        stepper.add_param_group({"params": [c], "maximize": True})
        assert stepper.step(lambda: (a + b + c).sum().backward() or 7) == 7
        assert [p.tolist()[0] for p in (a, b, c)] == [0.75, 0.5, 1.25]
        stepper.zero_grad(set_to_none=False)
        assert a.grad.tolist() == [0, 0]
        stepper.zero_grad()
        assert a.grad is None


@pytest.mark.parametrize(
    ("case", "api", "profile"),
    on_oracle_and_a_gpu([("bf16", 1.0, 2**-7), ("f16", -1.0, 2**-10), ("f16", 2**-20, 2**-24)]),
)
def test_stochastic_rounding_keeps_small_updates_on_average(case, api, profile):
    dtype, start, unit = case
    nudge, size, results = np.sign(start) * unit / 8, 4001, []
    with open_device(api, profile):
        for stochastic, seed in ((False, 0), (True, 0), (True, 0), (True, 1)):
            ops.random.seed(seed)
            params = parameters([np.full(size, start, np.float32)] * 2, dtype)
            stepper = optim.SGD(params, lr=abs(nudge), stochastic_rounding=stochastic)
            for param in params:
                param.grad = kg.asarray(np.full(size, -np.sign(start)), dtype)
            stepper.step()
            stepper.step()
            results.append(np.array([(p.numpy().astype(float) - start) / (8 * nudge) for p in params]))
    nearest, first, again, other = results
    assert not nearest.any()
    # Two independent draws, each of which rounds up one time in eight.
    assert set(first.ravel()) == {0, 1, 2}
    assert abs(first.mean() - 1 / 4) < 5 * np.sqrt(2 * 7 / 64 / first.size)
    assert abs((first == 2).mean() - 1 / 64) < 5 * np.sqrt(1 / 64 / first.size)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*first)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_stochastic_rounding_leaves_what_is_exact_or_not_finite(dtype):
    values = np.tile(np.float32([0, 1, -3, 2**-24, 2**-14, 65280, np.nan]), 50)
    with kg.device("cpu"):
        (param,) = parameters([values], dtype)
        param.grad = kg.asarray(np.zeros_like(values), dtype)
        optim.Adam([param], stochastic_rounding=True).step()
    np.testing.assert_array_equal(param.numpy().astype(np.float32), values)


def kernels():
    return [x for module in (adam, descent, luminav, optimizer) for x in vars(module).values() if isinstance(x, Kernel)]


@pytest.mark.parametrize(
    ("name", "options", "passes"),
    [
        ("SGD", {"momentum": 0.9}, 1),
        ("AdamW", {"amsgrad": True}, 1),
        ("RMSprop", {"momentum": 0.9, "centered": True}, 1),
        ("Adagrad", {}, 1),
        ("LAMB", {}, 2),
        ("LuminaV", {"bound": "radial"}, 1),
        ("LuminaV", {"variant": "td", "centered": True}, 2),
    ],
    ids=str,
)
def test_a_step_is_so_many_vector_passes_and_neither_reads_back_nor_recompiles(name, options, passes, monkeypatch):
    backend = SimulatorBackend(tensor_core_target())
    for kernel in kernels():
        kernel.cache_clear()
        kernel._last_call = None
    with from_backend(backend):
        (param,) = parameters(normal(0, [(256, 512)]))
        param.grad = kg.asarray(normal(1, [(256, 512)])[0])
        stepper = getattr(optim, name)([param], **options)
        stepper.param_groups[0]["lr"] = 0.1
        stepper.step()
        compiled = [kernel.cache_info().misses for kernel in kernels()]
        for method in ("read", "write", "synchronize"):
            monkeypatch.setattr(backend, method, None)
        stepper.param_groups[0].update(lr=1, weight_decay=0.5)
        stepper.step()
    assert [kernel.cache_info().misses for kernel in kernels()] == compiled
    dispatches = [d for kernel in kernels() if (plan := last_plan(kernel)) for d in plan.dispatches()]
    # LuminaV's first coefficients are launched at each step, but their loop has rounds only at the first.
    large = [d for d in dispatches if d.grid[0].evaluate({}) > 1 and "_first_coefficients" not in d.shader.name]
    assert len(large) == passes
    for dispatch in large:
        widths = [x.width for x in dispatch.shader.buffers if x.name in ("param", "grad", "means", "averages0")]
        assert widths
        assert set(widths) == {4}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.Adam([]), "no parameters"),
        (lambda p: optim.Adam(p), "sequence of arrays"),
        (lambda p: optim.Adam([p, p]), "given twice"),
        (lambda p: optim.Adam([np.ones(3)]), "parameter 0 is a ndarray"),
        (lambda p: optim.Adam([kg.asarray([1, 2])]), "an array of i32"),
        (lambda p: optim.Adam([p * 2]), "computed from"),
        (lambda p: optim.Adam([p[:2]]), "is a view"),
        (lambda p: optim.Adam([p], lr=-1), "lr must be"),
        (lambda p: optim.Adam([p], lr=float("nan")), "lr must be"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), "below 1"),
        (lambda p: optim.Adam([p], betas=0.9), "two numbers"),
        (lambda p: optim.SGD([p], nesterov=True), "needs a momentum"),
        (lambda p: optim.LuminaV([p], bound="box"), "bound must be one of"),
        (lambda p: optim.SGD([p]).param_groups[0].update(momentum=0.9), "new optimiser"),
        (lambda p: optim.SGD([p]).load_state_dict(optim.Adam([p]).state_dict()), "not that of SGD"),
        (lambda p: optim.Adam([p]).load_state_dict(optim.Adam([p, ops.ones(3)]).state_dict()), r"groups of \[2\]"),
        (lambda p: optim.Adam([p]).load_state_dict(optim.Adam([ops.ones(2)]).state_dict()), r"the shape \(2,\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with kg.device("cpu"), pytest.raises(kg.ShapeError, match=message):
        make(parameters([np.ones(3, np.float32)])[0])

"""A bundle treats a `.grad` as its function would from call to call, or the function is refused."""

import functools

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops, optim
from tests.support.devices import open_device

pytestmark = pytest.mark.usefixtures("on_the_oracle")


class Trainer:
    """A layer and its optimiser, with one method for each way to order the parts of a training step."""

    def __init__(self):
        ops.random.seed(0)
        self.layer = nn.Linear(4, 4)
        self.total = ops.zeros(())
        self.cube = kg.asarray(np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 2, 4), requires_grad=True)
        self.optimizer = optim.SGD([*self.layer.parameters(), self.cube], lr=0.125, momentum=0.5)

    def backward(self, x):
        loss = (self.layer(x) ** 2).mean()
        loss.backward()
        return loss.detach()

    def returns_the_gradient(self, x):
        self.backward(x)
        return self.layer.weight.grad

    def never_clears(self, x):
        loss = self.backward(x)
        self.optimizer.step()
        return loss

    def clears_first(self, x):
        self.optimizer.zero_grad()
        return self.never_clears(x)

    def clears_last(self, x):
        loss = self.never_clears(x)
        self.optimizer.zero_grad()
        return loss

    def replaces_by_zeros_first(self, x):
        self.optimizer.zero_grad(set_to_none=False)
        return self.never_clears(x)

    def replaces_by_zeros_last(self, x):
        loss = self.never_clears(x)
        self.optimizer.zero_grad(set_to_none=False)
        return loss

    def permutes_the_weight(self, x):
        self.optimizer.zero_grad(set_to_none=False)
        loss = ((x @ self.cube.transpose(2, 0, 1).reshape(4, 4)) ** 2).mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def sums_into_a_kept_array(self, x):
        self.total += x.sum()
        loss = self.replaces_by_zeros_first(x * self.total)
        self.total[...] = 0
        return loss

    def fills(self, x, *, rows=..., value=0):
        loss = self.never_clears(x)
        self.layer.weight.grad[rows] = value
        self.layer.bias.grad[...] = 0
        return loss

    def fills_one_row(self, x):
        return self.fills(x, rows=0)

    def fills_with_ones(self, x):
        return self.fills(x, value=1)

    def fills_one_element_first(self, x):
        if self.layer.bias.grad is not None:
            self.layer.bias.grad[0] = 0
        self.layer.weight.grad = None
        return self.clears_last(x)

    def steps_a_call_late(self, x):
        if self.layer.weight.grad is not None:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return self.backward(x)

    def branches(self, x):
        scale = 2 if self.layer.weight.grad is None else 3
        return self.backward(x) * scale

    def branches_then_zeroes(self, x):
        scale = 2 if self.layer.weight.grad is None else 3
        return self.replaces_by_zeros_first(x) * scale


def batch(seed):
    return kg.asarray(np.random.default_rng(seed).standard_normal((2, 4), np.float32))


def bound(method, has_gradients):
    trainer = Trainer()
    if has_gradients:
        trainer.backward(batch(0))
    return trainer, functools.partial(method, trainer)


@pytest.mark.parametrize(
    "method, has_gradients",
    [
        (Trainer.returns_the_gradient, False),
        (Trainer.never_clears, False),
        (Trainer.clears_last, True),
        (Trainer.replaces_by_zeros_last, True),
        (Trainer.fills_one_row, False),
        (Trainer.fills_with_ones, False),
        (Trainer.fills_one_element_first, True),
        (Trainer.steps_a_call_late, False),
        (Trainer.steps_a_call_late, True),
    ],
)
def test_a_gradient_that_python_would_carry_over_is_refused(method, has_gradients):
    trainer, function = bound(method, has_gradients)
    gradient = trainer.layer.weight.grad
    with pytest.raises(kg.CompileError, match=r"an earlier call left in .*layer\.(weight|bias)\.grad\s+Call zero_grad"):
        kg.compile(function, "f32[B, 4]")
    assert trainer.layer.weight.grad is gradient


@pytest.mark.parametrize("method", [Trainer.branches, Trainer.branches_then_zeroes])
def test_a_branch_on_whether_there_is_a_gradient_is_refused(method):
    with pytest.raises(kg.CompileError, match="differs from call to call: it changes an array's grad"):
        kg.compile(bound(method, False)[1], "f32[B, 4]")


def added_to_zeros(x):
    total = ops.zeros(x.shape)
    total += x
    return total


@pytest.mark.parametrize(
    "later",
    [
        lambda x: x.T.copy(),
        lambda x: x[:, ::-1].copy(),
        lambda x: x.astype(kg.i32).astype(kg.f32),
        lambda x: x.astype(kg.f16).astype(kg.f32),
        lambda x: added_to_zeros(x.T),
    ],
)
def test_a_copy_that_moves_or_rounds_elements_is_not_taken_for_its_source(later):
    trainer = Trainer()

    def step(x):
        return trainer.replaces_by_zeros_first(x.copy() if trainer.layer.weight.grad is None else later(x))

    with pytest.raises(kg.CompileError, match="differs from call to call"):
        kg.compile(step, "f32[4, 4]")


def test_a_gradient_that_is_added_up_by_hand_on_an_untracked_array_is_refused():
    weight = ops.ones(4)

    def add_up(x):
        weight.grad = x * 1 if weight.grad is None else weight.grad + x
        return weight.grad

    with pytest.raises(kg.CompileError, match=r"an earlier call left in weight\.grad"):
        kg.compile(add_up, "f32[4]")
    assert weight.grad is None


@pytest.mark.driver
@pytest.mark.parametrize(
    "method, has_gradients",
    [
        (Trainer.backward, False),
        (Trainer.returns_the_gradient, True),
        (Trainer.never_clears, True),
        (Trainer.clears_first, False),
        (Trainer.clears_first, True),
        (Trainer.clears_last, False),
        (Trainer.replaces_by_zeros_first, False),
        (Trainer.replaces_by_zeros_first, True),
        (Trainer.replaces_by_zeros_last, False),
        (Trainer.permutes_the_weight, False),
        (Trainer.sums_into_a_kept_array, False),
        (Trainer.fills, False),
        (Trainer.fills_one_row, True),
    ],
)
def test_a_gradient_that_is_cleared_unused_or_updated_in_place_is_exported(method, has_gradients, tmp_path):
    _, function = bound(method, has_gradients)
    files = kg.compile(function, "f32[B, 4]", "spirv", name="step").save(tmp_path)
    program = kg.load_program(files[-1], open_device("vulkan"))
    for n in range(1, 4):
        np.testing.assert_allclose(program(batch(n).numpy()), function(batch(n)), rtol=1e-4, atol=1e-5)

"""ONNX's node tests, whose answers nobody here wrote, for every operator that an op corresponds to."""

import functools
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import kgen as kg
from tests.support.devices import GPUS, open_device
from tests.support.onnx_adapter import OPERATORS, TYPES, LeftOut, unless
from tests.support.spread import THOROUGH, spread

NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}
"""These store f32 rounding noise where the answer is 0, so that even ONNX's reference fails them in float64."""


@functools.cache
def cases():
    """By operator. An expanded case is the same data run through other operators."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    found = {name: [] for name in OPERATORS}
    for case in every:
        node, *others = case.model.graph.node
        if not others and "_expanded" not in case.name and node.op_type in found:
            found[node.op_type].append(case)
    return found


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def narrowed(array):
    """int64 stands for i32, as it does in any call."""
    unless(isinstance(array, np.ndarray | np.generic) and array.dtype.name in TYPES, "a type that kgen lacks")
    if array.dtype != np.int64:
        return array
    unless(np.array_equal(array.astype(np.int32), array), "an int64 beyond 32 bits")
    return array.astype(np.int32)


def exact_outputs(case):
    ((inputs, (stored,)),) = case.data_sets
    wide = [np.float64(x) if x.dtype.kind == "f" else x for x in inputs]
    feeds = dict(zip([x.name for x in case.model.graph.input], wide, strict=True))
    (exact,) = ReferenceEvaluator(case.model).run(None, feeds)
    assert not np.allclose(exact, stored, case.rtol, case.atol)
    return [exact.astype(stored.dtype)]


def check(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    outputs = exact_outputs(case) if case.name in NOISY else outputs
    inputs, outputs = ([narrowed(plain(x)) for x in arrays] for arrays in (inputs, outputs))
    given = dict(zip([x.name for x in case.model.graph.input], map(kg.asarray, inputs), strict=True))
    attributes = {a.name: plain(onnx.helper.get_attribute_value(a)) for a in node.attribute}
    unless(node.op_type != "Attention" or len(node.output) < 4, "attention's score matrix as a result")
    results = OPERATORS[node.op_type](*map(given.get, node.input), **attributes)
    results = results if isinstance(results, tuple) else (results,)
    for place, expected in zip([n for n, name in enumerate(node.output) if name], outputs, strict=True):
        got = results[place].numpy()
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, expected, err_msg=case.name)
        else:
            # ONNX's own runner uses these tolerances.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol, case.atol, err_msg=case.name)


def outcome(case):
    try:
        check(case)
    except LeftOut as reason:
        return str(reason)
    return "passed against ONNX's reference in float64" if case.name in NOISY else "passed"


@functools.cache
def outcomes_on_the_oracle(operator):
    with open_device("cpu"):
        return [outcome(case) for case in cases()[operator]]


@pytest.mark.parametrize("operator", OPERATORS)
def test_on_the_oracle(operator):
    assert "passed" in outcomes_on_the_oracle(operator)


@pytest.mark.parametrize(("operator", "api", "profile"), spread(OPERATORS, GPUS))
def test_on_a_gpu(operator, api, profile):
    outcomes = zip(cases()[operator], outcomes_on_the_oracle(operator), strict=True)
    kept = [case for case, found in outcomes if found.startswith("passed")]
    with open_device(api, profile):
        for case in kept if THOROUGH else [kept[len(kept) // 2]]:
            check(case)


def test_the_docs_give_the_counts():
    text = (Path(__file__).parents[2] / "docs" / "ops-networks.md").read_text(encoding="utf-8")
    section = text.partition("## ONNX")[2]
    stated = {reason: int(count) for count, reason in re.findall(r"^\| (\d+) \| (.+) \|$", section, re.MULTILINE)}
    assert stated == Counter(found for operator in OPERATORS for found in outcomes_on_the_oracle(operator))
    assert f"{len(OPERATORS)} operators" in section

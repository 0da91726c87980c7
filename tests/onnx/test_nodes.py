"""ONNX's node tests, whose answers nobody here wrote, through `kg.load_onnx`."""

import functools
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import kgen as kg
from kgen.onnx.operators import OPERATORS
from tests.support import peers
from tests.support.devices import GPUS, open_device
from tests.support.spread import THOROUGH, spread

DOCS = Path(__file__).parents[2] / "docs" / "onnx.md"

NOISY = re.compile(r"test_dft_inverse(_opset19)?$")
"""These store f32 rounding noise where the answer is 0, so that even ONNX's reference fails them in float64."""
UNREACHABLE = re.compile(r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?$")
"""These write the operator out in a form that cannot give the stored answer, in ONNX's reference either."""
ROUNDED = "test_attention_4d_causal_fp16_expanded"
"""This stores an answer for which every step was rounded to f16. kgen's attention rounds once."""
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""This counts the part of a last window that hangs over the padding. ONNX Runtime and PyTorch do not."""
NEEDS_FLOAT64 = "test_log1p_near_negative_one_float64"
RANDOM = re.compile(r"test_(bernoulli|training_dropout(_default)?(_mask)?$)")
"""These store the draws of NumPy's own generator."""


@functools.cache
def cases():
    """Every case, by the operator that it is written for. An expanded one has that operator's definition instead."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    by_name, found = {case.name: case for case in every}, defaultdict(list)
    for case in every:
        plain = by_name.get(case.name.partition("_expanded")[0], case)
        found[plain.model.graph.node[-1].op_type].append(case)
    return found


def as_numpy(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def reference_outputs(case):
    """The answer of ONNX's reference, for a case whose stored answer it does not give."""
    ((inputs, (stored,)),) = case.data_sets
    if NOISY.match(case.name):
        inputs = [np.float64(x) if x.dtype.kind == "f" else x for x in inputs]
    feeds = dict(zip([x.name for x in case.model.graph.input], inputs, strict=True))
    (answer,) = ReferenceEvaluator(case.model).run(None, feeds)
    assert not np.allclose(answer, stored, case.rtol, case.atol)
    return [answer.astype(stored.dtype)]


def exact_attention(case):
    """The answer of ONNX's reference for the operator itself, in float64."""
    ((inputs, _),) = case.data_sets
    plain = next(other for other in cases()["Attention"] if f"{other.name}_expanded" == case.name)
    return ReferenceEvaluator(plain.model).run(None, dict(zip("QKV", map(np.float64, inputs), strict=True)))


def refusal(error):
    """Words for why a case was refused. Any other error fails the test."""
    reasons = {
        "the operator ": "an operator that kgen lacks",
        "the type |a type |four-bit": "a type that kgen lacks",
        "does not support": "an option that kgen lacks",
        "has opset": "an opset before 7",
        "does not fit (the 32 bits|i32|u32)": "an integer beyond 32 bits",
    }
    for pattern, reason in reasons.items():
        if re.search(pattern, error.message):
            return f"refused: {reason}"
    raise error


def assert_agrees(case, results, outputs):
    for got, expected in zip(results, outputs, strict=True):
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, expected, err_msg=case.name)
        else:
            # ONNX's own runner uses these tolerances.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol, case.atol, err_msg=case.name)


def outcome(case):
    """Words for how a case went, as the docs count them. A wrong answer fails the test."""
    ((inputs, outputs),) = case.data_sets
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.onnx").write_bytes(case.model.SerializeToString())
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                model = kg.load_onnx(Path(folder, "case.onnx"))
            results = model(*map(as_numpy, inputs))
        except kg.Error as error:
            return refusal(error)
    results, outputs = results if isinstance(results, tuple) else (results,), list(map(as_numpy, outputs))
    for got, info, expected in zip(results, model.outputs, outputs, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, info.dtype), case.name
    if RANDOM.match(case.name):
        return "ran, but the stored answer is NumPy's random numbers"
    if case.name == NEEDS_FLOAT64:
        assert [each.category for each in warned] == [kg.PrecisionWarning]
        return "wrong, after a warning at loading: it needs float64"
    if case.name == ROUNDED:
        assert_agrees(case, results, exact_attention(case))
        return "passed against ONNX's reference in float64; the stored answer rounds each step to f16"
    if case.name == DISPUTED:
        assert_agrees(case, results, peers.onnx_runtime(case.model)(x=inputs[0]))
        return "passed against ONNX Runtime, which fails the stored answer too"
    if NOISY.match(case.name) or UNREACHABLE.match(case.name):
        assert_agrees(case, results, reference_outputs(case))
        return "passed against ONNX's reference, which fails the stored answer too"
    assert_agrees(case, results, outputs)
    return "passed"


@functools.cache
def outcomes_on_the_oracle(operator):
    with open_device("cpu"):
        return [outcome(case) for case in cases()[operator]]


def test_the_docs_give_the_counts():
    page = DOCS.with_name("test-suite.md").read_text(encoding="utf-8")
    stated = re.findall(r"^\| ([\d,]+) \| ([^|]+) \|$", page, re.MULTILINE)
    found = Counter(each for operator in list(cases()) for each in outcomes_on_the_oracle(operator))
    assert {reason: int(count.replace(",", "")) for count, reason in stated} == found


def test_the_docs_list_the_operators():
    section = DOCS.read_text(encoding="utf-8").partition("## Operators")[2].partition("\n## ")[0]
    listed = set(" ".join(re.findall(r"^\|.*\| `(.*)` \|$", section, re.MULTILINE)).split())
    assert listed == {name.rpartition(".")[2] for name in OPERATORS if not name.startswith("kgen.")}


# These have no node tests, or none from opset 7 on with tensors alone.
WITH_CASES = [name for name in OPERATORS if not re.search(r"\.|^Random|Sequence|^Simplified|^Not$", name)]
WITH_CASES.append("ReverseSequence")


@pytest.mark.parametrize(("operator", "api", "profile"), spread(WITH_CASES, GPUS))
def test_on_a_gpu(operator, api, profile):
    outcomes = zip(cases()[operator], outcomes_on_the_oracle(operator), strict=True)
    kept = [case for case, found in outcomes if found == "passed" and "_expanded" not in case.name]
    assert kept
    with open_device(api, profile):
        for case in kept if THOROUGH else [kept[len(kept) // 2]]:
            assert outcome(case) == "passed"

"""The mutations of tools/mutate.py still name code and tests that exist. Running them takes too long for the suite."""

import pytest

from tools.mutate import MUTATIONS, ROOT


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_a_mutation_finds_its_code_and_its_tests(mutation):
    assert (ROOT / "kgen" / mutation.file).read_text(encoding="utf-8").count(mutation.old) == 1
    for test in mutation.tests:
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name}" in (ROOT / file).read_text(encoding="utf-8")

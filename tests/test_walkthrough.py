"""The dumps in docs/walkthrough.md are what the compiler gives today."""

import pytest

from tools import walkthrough

PAGE = walkthrough.PAGE.read_text(encoding="utf-8")


def test_the_dumps_are_current():
    hint = "Run `python tools/walkthrough.py`, and check that the prose around each changed dump still holds."
    assert walkthrough.refreshed(PAGE).splitlines() == PAGE.splitlines(), hint


def test_an_outdated_dump_is_replaced():
    outdated = PAGE.replace("length=4096", "length=2048")
    assert outdated != PAGE and "length=2048" not in walkthrough.refreshed(outdated)


def test_a_pass_that_the_page_leaves_out_is_named():
    with pytest.raises(ValueError, match=r"needs a section for each of \['after split_long'\]"):
        walkthrough.refreshed(PAGE.replace("<!-- dump: after split_long -->", ""))

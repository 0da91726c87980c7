"""Checks a kernel on random shapes, data, chunk sizes and schedules. `check` needs Hypothesis."""

from kgen.testing.comparison import Mismatch, compare
from kgen.testing.data import sample
from kgen.testing.search import Report, check

__all__ = ["Mismatch", "Report", "check", "compare", "sample"]

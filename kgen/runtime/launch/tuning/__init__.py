"""Finds the fastest of the scheduler's candidates for a call, and remembers it."""

BUDGET_SECONDS = 20.0
"""For one kernel and one class of shapes."""

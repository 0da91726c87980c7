"""Remembers the fastest schedules of a call, which `arrays/tuning` finds, and compiles with them."""

BUDGET_SECONDS = 20.0
"""How long a search takes by default, for one kernel and one class of shapes."""

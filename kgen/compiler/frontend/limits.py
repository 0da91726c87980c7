"""How large a kernel may be. Each limit is far above real use, and exists so that a runaway is refused quickly."""

MAX_RANK = 16
MAX_AXES = 32
"""The axes of one value, and of one call of `kg.axes`."""
MAX_LOOP_DEPTH = 8
MAX_CALL_DEPTH = 48
MAX_UNROLL = 4096
"""Rounds of one compile-time loop, and items of one compile-time sequence."""
MAX_STEPS = 200_000
"""Operations, inlined calls and unrolled rounds, all together."""
MAX_TEXT = 2**14
"""The characters of a string, and the elements of a NumPy array, that are made at compile time."""
MAX_PYTHON_LINES = 2_000_000
"""The lines that Python itself may run for a kernel, as in a constructor or a library's function."""

SHORT_RANGE = 8
"""A range with literal bounds and at most this many rounds is always unrolled."""

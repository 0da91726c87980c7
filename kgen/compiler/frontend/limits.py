"""How large a kernel may be. Each limit is far above real use, and exists so that a runaway is refused quickly."""

MAX_RANK = 16
MAX_AXES = 32
"""Of one value, and of one call of `kg.axes`."""
MAX_LOOP_DEPTH = 8
MAX_CALL_DEPTH = 48
MAX_UNROLL = 4096
"""Rounds of one compile-time loop, and items of one compile-time sequence."""
MAX_STEPS = 200_000
"""Operations, inlined calls and unrolled rounds, all together."""

SHORT_RANGE = 8
"""A range with literal bounds and at most this many rounds is always unrolled."""

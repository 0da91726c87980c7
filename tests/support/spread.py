"""Compiling on a software driver is slow, so by default each case meets only some of the configurations."""

import os

THOROUGH = os.environ.get("KGEN_THOROUGH") == "1"


def spread(cases, configurations, each=1):
    """Parameters (case, *configuration): `each` for a case, dealt out in turn, or all of them with KGEN_THOROUGH=1."""
    count = len(configurations)
    return [
        (case, *configurations[(number + turn * (1 if THOROUGH else count // each)) % count])
        for number, case in enumerate(cases)
        for turn in range(count if THOROUGH else each)
    ]

"""Runs random programs against the oracle, and prints those that disagree.

Program N is the same on every run with the same devices. `--seed N --count 1 --show` prints it, with any traceback.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import random
import signal
import sys
import traceback
from pathlib import Path

from tests.programs import scalars
from tests.programs.control import generate
from tests.programs.devices import expand, open_device
from tests.programs.running import Refused, disagreement

_MOST_SECONDS = 30


def _give_up(*_):
    raise TimeoutError(f"it took more than {_MOST_SECONDS} s of CPU time")


def run(options, seed):
    """The verdict on one program, and what to print."""
    names = expand(options.device)
    name = names[seed % len(names)]
    device = open_device(name)
    draw = random.Random(seed)
    source = scalars.generate(draw) if options.scalars else generate(draw, "i64" in device.features)
    source = options.file.read_text() if options.file else source
    if options.show:
        print(source, flush=True)
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        wrong = (scalars.disagreement if options.scalars else disagreement)(source, device, seed)
    except Refused as refusal:
        return "refused", f"program {seed} on {name} is refused: {refusal}" * options.show
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        brief = f"{type(error).__name__} in {place}: {str(error).partition(chr(10))[0][:200]}"
        wrong = traceback.format_exc() if options.show else brief
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return ("disagree", f"program {seed} on {name}: {wrong}") if wrong else ("agree", "")


def main():
    parser = argparse.ArgumentParser("python -m tests.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="simulator", help="taken in turn, such as vulkan,wgpu/webgpu,simulator")
    parser.add_argument("--show", action="store_true", help="print each program, and whole tracebacks")
    parser.add_argument("--file", type=Path, help="run this program, as --show printed it, in place of a random one")
    parser.add_argument("--scalars", action="store_true", help="compare dense control flow with Python's own")
    options = parser.parse_args()
    # A worker finds the function by its module's name, which here is __main__.
    from tests.programs.__main__ import run

    seeds, counts = range(options.seed, options.seed + options.count), collections.Counter()
    # A run that is stopped still gives its count.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pool = multiprocessing.get_context("spawn").Pool(options.jobs) if options.jobs > 1 else None
    with pool or contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
        for verdict, text in (pool.imap_unordered if pool else map)(functools.partial(run, options), seeds):
            counts[verdict] += 1
            if text:
                print(text, flush=True)
    print(f"{counts['agree']} agree, {counts['disagree']} disagree, {counts['refused']} are past a documented limit")
    return bool(counts["disagree"]) or counts.total() < options.count


if __name__ == "__main__":
    sys.exit(main())

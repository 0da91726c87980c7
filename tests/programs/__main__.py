"""Runs random programs against the oracle, and prints those that disagree.

Program N is the same on every run with the same devices. `--seed N --count 1 --show` prints it, with any traceback.
"""

import argparse
import collections
import functools
import gc
import multiprocessing
import multiprocessing.connection
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from tests.programs import control, gradients, running, scalars
from tests.programs.devices import expand, open_device

_KINDS = {"general": 0.8, "scalars": 0.1, "gradients": 0.1}
"""The share of each kind of program."""
_MOST_SECONDS = 180
"""For one program, before it is taken to hang. The simulator has needed 35 s for one with 32,768 points."""
_YOUNG_OBJECTS = 100_000
"""Python looks for cycles after so many allocations. The default of 700 suits programs that make fewer nodes."""


def run(options, seed):
    """The verdict on one program, and what to print."""
    names = expand(options.device)
    name, draw = names[seed % len(names)], random.Random(seed)
    device = open_device(name)
    kind = options.kind or random.Random(f"kind {seed}").choices([*_KINDS], [*_KINDS.values()])[0]
    if kind == "general":
        source = control.generate(draw, "i64" in device.features)
        disagreement = functools.partial(running.disagreement, each_pass=options.show)
    else:
        module = scalars if kind == "scalars" else gradients
        source, disagreement = module.generate(draw), module.disagreement
    source = options.file.read_text() if options.file else source
    if options.show:
        print(source, flush=True)
    try:
        wrong = disagreement(source, device, seed)
    except running.Refused as refusal:
        return "refused", f"program {seed} on {name} is refused: {refusal}" * options.show
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        brief = f"{type(error).__name__} in {place}: {str(error).partition(chr(10))[0][:200]}"
        wrong = traceback.format_exc() if options.show else brief
    return ("disagree", f"program {seed} on {name}: {wrong}") if wrong else ("agree", "")


def serve(options, pipe):
    """Answers each seed that comes through a pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    while True:
        pipe.send(run(options, pipe.recv()))


class Worker:
    """A process that runs one program at a time. A crash or a hang in it costs only that program."""

    def __init__(self, options):
        # A process finds the function by its module's name, which here is __main__.
        from tests.programs.__main__ import serve

        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(options, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def start(self, seed):
        self.seed, self.deadline = seed, time.monotonic() + _MOST_SECONDS
        self.pipe.send(seed)

    def verdict(self):
        """What `run` gave. If the process has crashed or is out of time, that counts as a disagreement."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            reason = f"it took more than {_MOST_SECONDS} s"
        except (EOFError, ConnectionError):
            reason = "its process crashed"
        return "disagree", f"program {self.seed}: {reason}"

    def stop(self):
        self._process.kill()
        self._process.join()


def verdicts(options):
    """Yields each seed with its verdict and text, as they finish, until the programs or the seconds run out."""
    seeds, end = iter(range(options.seed, options.seed + options.count)), time.monotonic() + options.seconds
    workers = [Worker(options) for _ in range(min(options.jobs, options.count))]
    try:
        for worker in workers:
            worker.start(next(seeds))
        while workers and time.monotonic() < end:
            ready = multiprocessing.connection.wait([worker.pipe for worker in workers], timeout=1)
            for worker in [each for each in workers if each.pipe in ready or time.monotonic() > each.deadline]:
                verdict, text = worker.verdict()
                yield worker.seed, verdict, text
                seed = next(seeds, None)
                # A program that went wrong may have lost the device, or left its flag raised.
                if seed is None or verdict == "disagree":
                    worker.stop()
                    workers.remove(worker)
                    if seed is None:
                        continue
                    workers.append(worker := Worker(options))
                worker.start(seed)
    finally:
        for worker in workers:
            worker.stop()


def main():
    parser = argparse.ArgumentParser("python -m tests.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long, and give the tally")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="simulator", help="taken in turn, such as vulkan,wgpu/webgpu,simulator")
    parser.add_argument("--kind", choices=_KINDS, help="draw only programs of this kind")
    parser.add_argument("--show", action="store_true", help="print each program, and whole tracebacks")
    parser.add_argument("--file", type=Path, help="run this program, as --show printed it, in place of a random one")
    options = parser.parse_args()
    found = collections.defaultdict(list)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for seed, verdict, text in verdicts(options):
            found[verdict].append(seed)
            if text:
                print(text, flush=True)
    except KeyboardInterrupt:
        pass  # A run that is stopped still gives its tally.
    agree, disagree, refused = (len(found[verdict]) for verdict in ("agree", "disagree", "refused"))
    print(f"{agree} agree, {disagree} disagree, {refused} are past a documented limit")
    if disagree:
        print("These disagree:", *sorted(found["disagree"]))
    if is_cut := agree + disagree + refused < options.count:
        last = max((seed for seeds in found.values() for seed in seeds), default=options.seed - 1)
        print(f"It was stopped early. To go on, use --seed {last + 1}")
    return bool(disagree) or is_cut


if __name__ == "__main__":
    sys.exit(main())

"""What one process does with its cases: it compiles and checks each, waits for the others, and times it in its turn."""

import argparse
import contextlib
import functools
import gc
import json
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import kgen as kg
from benchmarks import measure
from benchmarks.case import Case
from benchmarks.tables import CASES, TABLES

Row = dict[str, Any]
_MOST_IDLE_BYTES = 3 << 30
"""The memory that PyTorch may keep for reuse in each process. Some eager peers leave tens of GB behind."""


class Turns(NamedTuple):
    """Shares out the cases, and keeps the GPU quiet while one process times."""

    barrier: Any
    lock: Any
    taken: Any
    """How many cases have been taken."""


class _Timing(NamedTuple):
    """A call to time, what waits for it, and where its seconds go."""

    call: Callable[[], object]
    wait: Callable[[], object]
    record: Row


_turns: Turns


def start_worker(turns: Turns) -> None:
    global _turns
    _turns = turns
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    measure.prepare_peer()


def run(names: list[str], options: argparse.Namespace) -> list[Row]:
    """The rows of the cases that this process takes. In each round, it takes cases for as long as any are left."""
    rows = []
    for first in range(0, len(names), options.round):
        torch.compiler.reset()
        timings: list[tuple[Row, list[_Timing]]] = []
        while (number := _take(min(first + options.round, len(names)))) is not None:
            timings.append(_prepared(names[number], options))
        if _turns.barrier.wait() == 0:
            measure.wake()
        _turns.barrier.wait()
        with _turns.lock:
            _take_turn(timings, options.warm_up)
        _turns.barrier.wait()
        rows += [row for row, _ in timings]
        timings.clear()
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def _take(end: int) -> int | None:
    """The number of the next case that no process has taken, or None if that would be `end`."""
    with _turns.taken.get_lock():
        number: int = _turns.taken.value
        _turns.taken.value = min(number + 1, end)
    return number if number < end else None


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """Puts any exception in a case's row. If it ended the process, the others would wait for that one for ever."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row["failure"] = str(error).partition("\n")[0]


def _take_turn(cases: list[tuple[Row, list[_Timing]]], warm_up: float) -> None:
    """Times the calls of some cases, and prints each row as it is done."""
    for row, timings in cases:
        with _noting_failure(row):
            for timing in timings:
                timing.record["seconds"] = measure.seconds(timing.call, timing.wait, warm_up)
        print(json.dumps(row), file=sys.stderr)
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()
            measure.wake()  # Memory is slow for a moment after much of it is freed.


def _prepared(name: str, options: argparse.Namespace) -> tuple[Row, list[_Timing]]:
    """Compiles and checks a case, and gives its row and its calls. If it fails, its row says so."""
    row: Row = {"name": name, "table": next(table for table, cases in TABLES.items() if CASES[name] in cases)}
    start, timings = time.monotonic(), []
    with _noting_failure(row):
        timings = _prepare(CASES[name], row, options)
    torch.cuda.empty_cache()
    # A round waits for its slowest case, which is then the one that has not said this.
    print(f"{name} is ready after {time.monotonic() - start:.0f} s", file=sys.stderr)
    return row, timings


def _prepare(case: Case, row: Row, options: argparse.Namespace) -> list[_Timing]:
    row.update(unit=case.unit, amount=case.amount, targets=case.targets, peers={})
    hosted = case.inputs()
    inputs = [torch.from_numpy(x).cuda() for x in hosted]
    given = case.peer_arguments(*inputs) if case.peer_arguments else inputs
    answer = case.answer(*(x.double() for x in inputs)) if case.answer else case.peer(*given)
    peers = {"eager": case.peer} | ({} if options.eager else {"compiled": torch.compile(case.peer, dynamic=False)})
    timings = []
    for label, peer in peers.items():
        peer(*given)
        timings.append(
            _Timing(functools.partial(peer, *given), torch.cuda.synchronize, row["peers"].setdefault(label, {}))
        )
    torch.cuda.synchronize()
    routes = options.routes.split(",")
    for route in filter(case.runs_on, routes):
        device = kg.device(route)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", kg.PerformanceWarning)
            os.environ["KGEN_TUNING"] = str(Path(folder, "tuning.json"))
            calls = _calls(case, hosted, device, is_last=route == routes[-1], tuning=options.tune)
            row[route] = {"extra_bytes": _extra_bytes(device, calls["op"])}
            for label, call in calls.items():
                row[route][label] = {"error": measure.error(call(), answer, is_exact=bool(case.answer))}
                timings.append(_Timing(call, device.synchronize, row[route][label]))
        row[route]["warned"] = any(each.category is kg.PerformanceWarning for each in caught)
    return timings


def _calls(
    case: Case, hosted: list[np.ndarray], device: kg.Device, is_last: bool, tuning: float
) -> dict[str, Callable[[], Any]]:
    """The op, and its formula in each way that it is timed. Only the last route has more than one of those."""
    arrays = [kg.asarray(x, device=device) for x in hosted]
    if case.earlier_call:
        case.op(*case.earlier_call(*arrays))
    calls: dict[str, Callable[[], Any]] = {"op": functools.partial(launched, case.op, *arrays)}
    ways: dict[str, dict[str, Any]] = {"literal": {"shapes": "literal"}}
    if is_last:
        ways |= {"uniform": {"shapes": "uniform"}} | ({"tuned": {"tune": tuning}} if tuning else {})
    for label, settings in ways.items() if case.formula else ():
        calls[label] = functools.partial(kg.kernel(case.formula, **settings), *arrays, **case.constants)
    return calls


def launched(op: Callable[..., Any], *arrays: kg.Array) -> Any:
    """Calls an op, and launches it even if it is pointwise, which would wait until something needs it."""
    result = op(*arrays)
    kg.eval(*(result if isinstance(result, tuple) else [result]))
    return result


def _extra_bytes(device: kg.Device, call: Callable[[], Any]) -> int:
    """The device memory that one call takes beyond its inputs: its results, and all scratch."""
    pool = device._context.pool
    pool._release(pool.held_bytes)
    before = pool.held_bytes
    call()
    return pool.held_bytes - before

"""Compiles a captured graph, and falls back on plainer forms of it where that fails."""

from __future__ import annotations

import functools

from kgen.arrays.storage import Storage
from kgen.compiler.graph import optimise
from kgen.errors import Error, InternalError, PerformanceWarning
from kgen.ir.graph import Buffer, Call, Graph
from kgen.ir.target import PROFILES
from kgen.source import is_library_file, located, warn
from kgen.tracing.executor import Executor, Workspace
from kgen.tracing.stages import Values


def compile_graph(
    graph: Graph, storages: dict[Buffer, Storage], workspace: Workspace, values: Values
) -> tuple[Executor, Error | None]:
    """Gives an executor for a graph, and the error that the function's plain call would raise, if any.

    It tries the optimised graph, and then the graph as it was recorded. If a call of that cannot be compiled, the
    executor runs the calls before it, as the plain function would have before it raised.
    """

    def unoptimised(calls: list[Call]) -> Executor:
        return Executor(Graph(calls), storages, workspace, values, bakes_sizes=True)

    planner, target = workspace.planner, workspace.device._target or PROFILES["vulkan1.3"]
    planner.start_recording()
    try:
        optimised = optimise(graph, target, functools.partial(planner.estimate, values=values))
        return Executor(optimised, storages, workspace, values, bakes_sizes=False), None
    except Error as error:
        cause = error
    try:
        executor = Executor(graph, storages, workspace, values, bakes_sizes=True)
    except Error as error:
        failure = error
    else:
        if isinstance(cause, InternalError):
            message = f"the calls of a captured function run one by one, since to fuse them failed: {cause}"
            warn(message, PerformanceWarning)
        return executor, None
    # Bisect: the first `good` calls compile, and the first `bad` do not.
    good, bad = 0, len(graph.calls)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            unoptimised(graph.calls[:middle])
            good = middle
        except Error as error:
            bad, failure = middle, error
    if failure.at is None or is_library_file(failure.at.file):
        failure.message, failure.at = f"{graph.calls[good].sources[-1]}: {failure.message}", None
    return unoptimised(graph.calls[:good]), located(failure)

"""Shows that the tests can fail: breaks a temporary copy of kgen in one way at a time, and runs them on it.

python tools/mutate.py [WORD ...]    only the mutations whose names hold one of the words
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMPILER_TESTS = ("tests/compiler/test_programs_aimed.py", "tests/compiler/test_regressions.py")


class Mutation(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    tests: tuple[str, ...] = COMPILER_TESTS


def _in_simulator(file: str, test: str) -> tuple[str, ...]:
    """One test of the compiler that takes the fixture `anywhere`."""
    return (f"tests/compiler/test_{file}.py::test_{test}[simulator]",)


MUTATIONS = [
    Mutation(
        "no barrier before an exchange is read",
        "compiler/lowering/workgroup.py",
        "item)\n                self.barrier()",
        "item)",
    ),
    Mutation(
        "no barrier before shared memory is reused",
        "compiler/lowering/workgroup.py",
        "if self._has_phase or self._loops:",
        "if False:",
    ),
    Mutation(
        "no barrier between slabs",
        "compiler/lowering/slabs.py",
        "workgroup.barrier()\n                self._write(frames)",
        "pass\n                self._write(frames)",
    ),
    Mutation(
        "no barrier before a store in place",
        "compiler/lowering/statements.py",
        "            context.workgroup.barrier(storage=to_storage)\n    for write",
        "            pass\n    for write",
    ),
    Mutation(
        "no tail mask in reductions",
        "compiler/lowering/reductions.py",
        "context.present(context.dims.of(over), dims, frame)",
        "context.present((), dims, frame)",
    ),
    Mutation(
        "no tail mask in products",
        "compiler/lowering/slabs.py",
        "guards = self._context.present(self._over,",
        "guards = self._context.present((),",
    ),
    Mutation("rows of a slab end apart", "compiler/lowering/slabs.py", "if stretch.diverges:", "if False:"),
    Mutation("no causal mask", "compiler/lowering/context.py", "if tile.stretch.loose and", "if False and"),
    Mutation(
        "the identity of a float max is finite",
        "compiler/planning/identities.py",
        "(-math.inf, math.inf)",
        "(-3e38, math.inf)",
    ),
    Mutation(
        "argmax ties go to the last",
        "compiler/numerics/ranking.py",
        "(position < rival_position)",
        "(rival_position < position)",
    ),
    Mutation(
        "a scan swaps its operands",
        "compiler/lowering/scans.py",
        "self.combine(earlier, state), state",
        "self.combine(state, earlier), state",
    ),
    Mutation(
        "a split scan carries its own window",
        "compiler/planning/split_long.py",
        "[previous if a is part else a for a in axes]",
        "axes",
    ),
    Mutation(
        "a store in place never races",
        "compiler/planning/form_stages.py",
        "same = position(load) == position(store) and",
        "same =",
    ),
    Mutation(
        "a load moves past a store",
        "compiler/planning/form_stages.py",
        "last = min(last, steps.index(step))",
        "pass",
    ),
    Mutation(
        "a conditional store is forwarded",
        "compiler/planning/forward_stores.py",
        "return unconditional and",
        "return",
    ),
    Mutation(
        "duplicate positions need no atomics",
        "compiler/planning/accumulation.py",
        "if is_injective(node) and (",
        "if (",
    ),
    Mutation(
        "every loop stays in one dispatch",
        "compiler/planning/ownership.py",
        "return len(modes) == 1 and not",
        "return not",
    ),
    Mutation(
        "an index may equal its extent",
        "compiler/planning/check_bounds.py",
        "at_most(high, extent - 1)",
        "at_most(high, extent)",
    ),
    Mutation(
        "a folded grid runs its spare workgroups",
        "compiler/lowering/grid.py",
        "if self.sides[0] * self.sides[1] != self.groups:",
        "if False:",
    ),
    Mutation(
        "a page ends one item late",
        "compiler/lowering/buffers.py",
        "self._index.less(first - 1, item)",
        "self._index.less(first, item)",
    ),
    Mutation(
        "a huge divisor is not scaled",
        "compiler/numerics/__init__.py",
        "floats.divide(*terms) if self._guarded else ",
        "",
        ("tests/compiler/test_numerics.py",),
    ),
    Mutation(
        "a streamed operand's partner keeps its order",
        "compiler/lowering/matrices.py",
        "PackedPanel(context, unit, operand, *orders, is_left)",
        "PackedPanel(context, unit, operand, orders[0], Permutation(range(bits_for(slab))), is_left)",
        ("tests/compiler/test_products.py",),
    ),
    Mutation(
        "whole words are stored at any address",
        "compiler/lowering/writes.py",
        "addresses[::count])), count - 1)",
        "addresses[::count])), 0)",
        ("tests/compiler/test_products.py",),
    ),
    Mutation(
        "the cache key lacks divisibility",
        "runtime/launch/facts.py",
        "(name, fact.low, fact.high, fact.multiple) for",
        "(name, fact.low, fact.high, 1) for",
        (COMPILER_TESTS[0], "tests/runtime/test_cache.py"),
    ),
    Mutation(
        "the cache key lacks a constant's type",
        "arrays/kernels.py",
        "(name, kind, value) if",
        "(name, value) if",
        ("tests/runtime/test_cache.py",),
    ),
    Mutation(
        "a masked load is checked everywhere",
        "compiler/lowering/accesses.py",
        "frame, _live(context, where, dims, frame), in_range)",
        "frame, _live(context, None, dims, frame), in_range)",
        _in_simulator("control_flow", "an_arm_that_is_not_taken_has_no_effect"),
    ),
    Mutation(
        "a branch skips the check of an earlier load",
        "compiler/lowering/arms.py",
        'if node.op == "load" and "fault" in node.attrs:',
        "if False:",
        _in_simulator("control_flow", "a_branch_skips_no_check"),
    ),
    Mutation(
        "a branch needs all of a thread's registers",
        "compiler/lowering/branches.py",
        'join("or", (context.index.holds((*present, test))',
        'join("and", (context.index.holds((*present, test))',
        _in_simulator("control_flow", "a_branch_skips_no_check"),
    ),
    Mutation(
        "an else is taken for its if",
        "compiler/lowering/arms.py",
        "Condition(node, not holds) for",
        "Condition(node, holds) for",
        ("tests/compiler/test_control_flow.py::test_random_control_flow_means_what_it_does_in_python",),
    ),
    Mutation(
        "a masked load reads the entries of other rows",
        "compiler/lowering/accesses.py",
        "if where and all(any(axis in",
        "if False and all(any(axis in",
        _in_simulator("loops_on_data", "ragged_rows_write_their_own_entries"),
    ),
    Mutation(
        "elements that meet go at their own pace",
        "compiler/planning/ownership.py",
        'return apart | (axes & own_entries(loop).get(accesses[0].attrs["tensor"], frozenset()))',
        "return axes",
        (
            "tests/compiler/test_loops_on_data.py::test_a_loop_that_no_device_can_run_is_refused_with_a_remedy_that_works",
        ),
    ),
    Mutation(
        "a while overwrites what it has yet to read",
        "compiler/planning/ownership.py",
        "for each in _read_by(node) & written)]",
        "for each in ())]",
        _in_simulator("loops_on_data", "a_while_reads_a_row_before_it_stores"),
    ),
    Mutation(
        "the counter of an atomic is never filled",
        "ir/tensor.py",
        ' or bool(node.attrs.get("fetches"))',
        "",
        _in_simulator("atomics", "a_counter_hands_out_each_slot_once"),
    ),
    Mutation(
        "a failed swap is not tried again",
        "compiler/lowering/turns.py",
        'emitter.op("ne", old, expected))',
        "emitter.const(True, boolean))",
        ("tests/compiler/test_atomics.py::test_a_hash_table_takes_each_key_once[simulator-int32]",),
    ),
    Mutation(
        "what a branch knows outlasts it",
        "compiler/lowering/folding.py",
        "inside = dict(known)",
        "inside = known",
        ("tests/compiler/test_control_flow.py::test_random_control_flow_means_what_it_does_in_python",),
    ),
    Mutation(
        "a variable outlives a loop that may have no round",
        "compiler/frontend/loop_builder.py",
        "len(numbers) == 2 and (numbers[1] - numbers[0]) * step > 0",
        "True",
        ("tests/compiler/test_loops_on_data.py::test_what_a_loop_may_never_assign_does_not_outlive_it",),
    ),
    Mutation(
        "prints run past their room",
        "compiler/lowering/reports.py",
        'emitter.op("lt", line, room)',
        'emitter.op("lt", line, 2 * room)',
        _in_simulator("debugging", "a_call_prints_a_limited_number_of_lines"),
    ),
]


def first_failure(copy: Path, tests: tuple[str, ...]) -> str | None:
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rf", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    failed = re.search(r"^FAILED (.+?)(?: - .*)?$", run.stdout, re.MULTILINE)
    if run.returncode and not failed:
        sys.exit(f"the tests could not run:\n{run.stdout}{run.stderr}")
    return failed and failed[1]


def main(words: list[str]) -> int:
    chosen = [m for m in MUTATIONS if not words or any(word in m.name for word in words)]
    if not chosen:
        sys.exit(f"no mutation has any of {words} in its name")
    caught = 0
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        for folder in "kgen", "tests", "examples":
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "target"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if failure := first_failure(copy, tuple(dict.fromkeys(test for m in chosen for test in m.tests))):
            sys.exit(f"{failure} fails before anything is broken")
        for mutation in chosen:
            path = copy / "kgen" / mutation.file
            text = path.read_text(encoding="utf-8")
            if text.count(mutation.old) != 1:
                print(f"STALE     {mutation.name}: its text is not in {mutation.file} just once")
                continue
            # Python trusts its bytecode for a file of the same size that was changed in the same second.
            shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
            path.write_text(text.replace(mutation.old, mutation.new), encoding="utf-8")
            failure = first_failure(copy, mutation.tests)
            path.write_text(text, encoding="utf-8")
            shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
            caught += bool(failure)
            print(f"caught    {mutation.name}: {failure}" if failure else f"SURVIVED  {mutation.name}", flush=True)
    print(f"{caught} of {len(chosen)} mutations were caught")
    return caught < len(chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

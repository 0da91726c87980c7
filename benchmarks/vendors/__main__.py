"""Prints what other vendors' compilers make of the benchmark's kernels, and fails if any misses the targets.

python -m benchmarks.vendors [--cards arc,rdna3] [--routes native] [--quick | --formulas] [WORD ...]
"""

import argparse
import sys

from benchmarks.vendors.cases import CASES, QUICK, formula_cases
from benchmarks.vendors.compilers import CARDS, mesa_folder
from benchmarks.vendors.judging import ROUTES, Judge


def _names(text: str, known: list[str]) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]} is none of {', '.join(known)}")
    return names


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="compile only the cases whose names have one of these")
    parser.add_argument("--cards", type=lambda text: _names(text, list(CARDS)), default=list(CARDS))
    parser.add_argument("--routes", type=lambda text: _names(text, list(ROUTES)), default=list(ROUTES))
    parser.add_argument("--quick", action="store_true", help="compile only the few cases that the tests do")
    parser.add_argument("--formulas", action="store_true", help="compile the natural formulas in their place")
    options = parser.parse_args()
    if mesa_folder() is None:
        parser.error("Mesa's compilers are missing: run `benchmarks/vendors/install FOLDER`, and set KGEN_MESA to it")
    table = formula_cases() if options.formulas else QUICK if options.quick else CASES
    cases = [case for case in table if any(word in case.name for word in options.words or [""])]
    misses = 0
    for card in options.cards:
        for route in options.routes:
            with Judge(card, route) as judge:
                print(f"\n{f'{card}, {route}, for {judge.target.machine.name}':42}seconds  registers  spills  waves")
                for case in cases:
                    seconds, registers, spills, waves, faults = judge.judge(case)
                    figures = f"{seconds:7.1f}  {registers or '':>9}  {spills:6}  {waves or '':>5}"
                    print(f"  {case.name:40}{figures}  {'; '.join(faults)}".rstrip(), flush=True)
                    misses += bool(faults)
    print(f"\n{misses} of {len(options.cards) * len(options.routes) * len(cases)} miss the targets")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())

"""Compares seeded random Python programs with CPython: `python -m conformance.python_programs`."""

import argparse
import sys

from conformance.seeds import run_seeds
from tests.helpers import python_programs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", default="eager")
    options = parser.parse_args()
    graphs, failures = run_seeds(
        lambda seed: python_programs.check(seed, options.backend), options.first, options.count
    )
    print(f"Python programs: {options.count} run, {graphs} graphs compiled, {failures} differ from CPython")
    return int(failures > 0 or not graphs)


if __name__ == "__main__":
    sys.exit(main())

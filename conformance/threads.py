"""Runs seeded random programs on shared objects in several threads: `python -m conformance.threads`."""

import argparse
import sys

from conformance.seeds import run_seeds
from tests.helpers import thread_programs


def check(seed):
    return thread_programs.check(seed, thread_programs.in_turns) + thread_programs.check(seed, thread_programs.at_once)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    graphs, failures = run_seeds(check, options.first, options.count)
    print(f"Threads: {options.count} run, {graphs} graphs compiled, {failures} lose or repeat an update")
    return int(failures > 0 or not graphs)


if __name__ == "__main__":
    sys.exit(main())

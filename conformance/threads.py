"""Runs seeded random programs on shared objects in several threads: `python -m conformance.threads`."""

import argparse
import os
import sys

import torch

from tests.helpers import thread_programs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    os.environ["FRAMEJIT_STRICT"] = "1"
    torch.set_num_threads(1)
    failures = graphs = 0
    for seed in range(options.first, options.first + options.count):
        try:
            graphs += thread_programs.check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error).splitlines()[0][:300]}", flush=True)
    print(f"Threads: {options.count} run, {graphs} graphs compiled, {failures} lose or repeat an update")
    return int(failures > 0 or not graphs)


if __name__ == "__main__":
    sys.exit(main())

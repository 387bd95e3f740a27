"""Runs seeded random programs on shared objects in several threads: `python -m conformance.threads`."""

import sys

from conformance.seeds import parser_for, sweep
from tests.helpers import thread_programs


def check(seed):
    thread_programs.check(seed, thread_programs.in_turns)
    thread_programs.check(seed, thread_programs.at_once)


def main():
    return sweep(parser_for(__doc__, 2000).parse_args(), check, thread_programs.program)


if __name__ == "__main__":
    sys.exit(main())

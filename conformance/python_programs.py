"""Compares seeded random Python programs with CPython: `python -m conformance.python_programs`."""

import sys

from conformance.seeds import parser_for, sweep
from tests.helpers import python_programs


def main():
    options = parser_for(__doc__, 5000, backend="eager").parse_args()
    return sweep(options, lambda seed: {"with a graph": python_programs.check(seed, options.backend) > 0})


if __name__ == "__main__":
    sys.exit(main())

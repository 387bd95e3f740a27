"""Measures the error of each generated elementary function against a wider format."""

import argparse
import sys

import torch

from tests.helpers.ulps import BINARY, UNARY, generated, samples, worst_error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000, help="random arguments of each kind")
    count = parser.parse_args().samples
    failures = 0
    print(f"{'function':10}{'float32':>10}{'float64':>10}{'allowed':>10}")
    for name, (_, allowed) in {**UNARY, **BINARY}.items():
        operands = 1 + (name in BINARY)
        errors = []
        for dtype in (torch.float32, torch.float64):
            inputs = samples(dtype, count, operands)
            errors.append(worst_error(name, generated(name, dtype, operands)(*inputs), inputs))
        failed = [f"FAILED at {where}" for error, where in errors if error > allowed]
        failures += len(failed)
        print(f"{name:10}{errors[0][0]:10.2f}{errors[1][0]:10.2f}{allowed:10}", *failed)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

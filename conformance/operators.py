"""PyTorch's OpInfo operators, jitted against eager on each CPU dtype: values, dtypes, strides and errors.

Run as `python -m conformance.operators [--only NAME ...] [--every N] [--samples N] [--dtypes NAME ...]`.
"""

import argparse
import os
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only

import framejit
from framejit.support.errors import InternalError

DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCES |= {torch.complex128: TOLERANCES[torch.float64], torch.complex64: TOLERANCES[torch.float32]}
HALVES = (torch.float16, torch.bfloat16)
# Their results are whatever the memory held.
UNDEFINED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}


def outcome(function, sample):
    """The call's results, or the type of what it raised."""
    torch.manual_seed(0)
    try:
        return tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    except InternalError:
        raise
    except Exception as error:
        return type(error)


def assert_same(actual, expected, name, precision):
    """Errors are measured against the largest result, as those of sums must be."""
    if not isinstance(expected, torch.Tensor):
        assert actual == expected or (actual != actual and expected != expected), f"{actual} instead of {expected}"
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype} {actual.shape}"
    if expected.layout == torch.strided and expected.numel():
        strides = zip(expected.shape, actual.stride(), expected.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in strides), f"{actual.stride()} instead of {expected.stride()}"
    if name not in UNDEFINED:
        tolerance, scale = 0, 0
        if expected.dtype in TOLERANCES and expected.numel() and expected.layout == torch.strided:
            tolerance = max(TOLERANCES[expected.dtype], precision)
            scale = max(float(expected.abs().double().nan_to_num(0, 0, 0).median()), 1)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def in_float64(value):
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def is_more_exact(actual, expected, exact):
    """Where eager itself adds up in half precision, its result can be further from the truth than the tolerance."""
    is_alike = (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    return is_alike and (actual - exact).abs().max() < (expected - exact).abs().max() < float("inf")


def check(op, sample, dtype, dynamic):
    """Raises on a difference. Returns whether the operator became generated code alone."""

    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    framejit.reset()
    jitted = framejit.jit(call, dynamic=dynamic)
    actual, expected = outcome(jitted, sample), outcome(call, sample)
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual} instead of {expected}"
        return False
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        try:
            assert_same(*pair, op.name, TOLERANCES.get(dtype, 0))
        except AssertionError:
            if dtype not in HALVES or not is_more_exact(*pair, outcome(call, sample.transform(in_float64))[place]):
                raise
            print(f"nearer to float64 than eager: {op.full_name} {dtype}")
    stats = framejit.stats(jitted)
    return stats.kernels > 0 and not stats.fallbacks


def spread(samples, count, turn):
    samples = list(samples)
    step = -(-len(samples) // count) or 1
    return samples[turn % step :: step]


def cases(op, dtypes, count, thorough):
    """Samples in each dtype, the same in dtypes that eager rejects, and the operator's known errors."""
    for turn, dtype in enumerate(dtypes):
        if dtype in op.supported_dtypes("cpu"):
            samples = (op.reference_inputs if thorough else op.sample_inputs)("cpu", dtype)
            for number, sample in enumerate(spread(samples, count, turn)):
                strided = number % 2 and "strided" not in op.name and "sparse" not in op.name
                yield dtype, sample.noncontiguous() if strided else sample
        elif torch.float32 in op.supported_dtypes("cpu"):
            for sample in spread(op.sample_inputs("cpu", torch.float32), 1, turn):
                sample.input, sample.args = tree_map_only(
                    torch.Tensor,
                    lambda x, dtype=dtype: x.to(dtype) if x.dtype == torch.float32 else x,
                    (sample.input, sample.args),
                )
                yield dtype, sample
    if op.error_inputs_func:
        yield from ((None, error.sample_input) for error in op.error_inputs("cpu"))


def start(parser):
    """Reads the command line. Gives the options, and the operators that they choose."""
    parser.add_argument("--only", nargs="+", help="operators, by OpInfo's names")
    parser.add_argument("--every", type=int, default=1, help="take every nth operator")
    parser.add_argument("--first", type=int, default=0, help="the number of the first operator")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    options = parser.parse_args()
    os.environ["FRAMEJIT_STRICT"] = "1"
    warnings.simplefilter("ignore")
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    chosen = [op for op in common_methods_invocations.op_db if not options.only or op.name in options.only]
    return options, chosen[options.first :: options.every]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4, help="for each operator and dtype")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--reference", action="store_true", help="draw from OpInfo's longer lists of samples")
    options, chosen = start(parser)
    dtypes = [getattr(torch, name) for name in options.dtypes]
    totals, generated, wrong = Counter(), set(), set()
    for op in chosen:
        torch.manual_seed(0)
        for dtype, sample in cases(op, dtypes, options.samples, options.reference):
            totals["samples" if dtype else "error inputs"] += 1
            try:
                if check(op, sample, dtype, options.dynamic):
                    generated.add(op.full_name)
            except Exception as error:
                wrong.add(op.full_name)
                print(f"wrong: {op.full_name} {dtype}: {error!r:.300} for {sample.summary():.300}", flush=True)
    print(f"{len(chosen) - len(wrong)} of {len(chosen)} operators match eager on {dict(totals)}")
    print(f"{len(generated)} operators become generated code; wrong: {sorted(wrong) or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())

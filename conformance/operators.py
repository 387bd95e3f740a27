"""PyTorch's OpInfo operators, jitted against eager on each CPU dtype: values, dtypes, strides and errors.

A sample that ran in CPython agrees with eager by construction, so it is counted apart and proves nothing.
Run as `python -m conformance.operators [--only NAME ...] [--every N] [--samples N] [--dtypes NAME ...] [--list]`.
"""

import argparse
import os
import sys
import warnings
from collections import Counter, defaultdict

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only

import framejit
from framejit.aten import pipeline
from framejit.support.errors import InternalError
from tests.helpers import tolerances

DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
TOLERANCES = tolerances.TOLERANCES | dict.fromkeys(
    (torch.float64, torch.complex128), 1e-9
)  # for ill-conditioned samples
HALVES = (torch.float16, torch.bfloat16)
# Their results are whatever the memory held.
UNDEFINED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}

GENERATED, SOMETIMES, CALLS_ATEN = "generated code alone", "generated on some samples only", "ATen calls in one graph"
NO_KERNEL, NO_GRAPH = "one graph with nothing to compute", "traced whole with no graph, as it runs no operator"
PARTLY, BROKEN, REFUSED, WRONG = "a break on some samples", "a break", "refused by eager too", "WRONG"
ONE_GRAPH = (GENERATED, SOMETIMES, CALLS_ATEN, NO_KERNEL)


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
    """Raises on a difference. Returns how the sample ran, and the reasons why it was not generated code."""

    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    framejit.reset()
    jitted = framejit.jit(call, dynamic=dynamic)
    actual, expected = outcome(jitted, sample), outcome(call, sample)
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual} instead of {expected}"
        return REFUSED, []
    if any(result is NotImplemented for result in expected):  # a reflected operator's way to refuse
        assert actual == expected
        return REFUSED, []
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        try:
            assert_same(*pair, op.name, TOLERANCES.get(dtype, 0))
        except AssertionError:
            if dtype not in HALVES or not is_more_exact(*pair, outcome(call, sample.transform(in_float64))[place]):
                raise
            print(f"nearer to float64 than eager: {op.full_name} {dtype}")
    stats, report = framejit.stats(jitted), framejit.report(jitted)
    if stats.breaks or stats.graphs > 1:
        return BROKEN, sorted({cause.kind for cause in report.breaks})
    if stats.fallbacks:
        return CALLS_ATEN, sorted({name for graph in report.graphs for name in graph.fallbacks})
    return GENERATED if stats.kernels else NO_KERNEL if stats.graphs else NO_GRAPH, []


def verdict(ways):
    """What can be said of an operator, from the ways in which its samples ran."""
    if BROKEN in ways:
        return PARTLY if ways & {GENERATED, CALLS_ATEN, NO_KERNEL} else BROKEN
    if CALLS_ATEN in ways:
        return SOMETIMES if GENERATED in ways else CALLS_ATEN
    return next((way for way in (GENERATED, NO_KERNEL, NO_GRAPH) if way in ways), REFUSED)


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
    pipeline.MOST_EAGER_OPERATORS = 0  # or single operators with gradients would be left to eager
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    chosen = [op for op in common_methods_invocations.op_db if not options.only or op.name in options.only]
    return options, chosen[options.first :: options.every]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4, help="for each operator and dtype")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--reference", action="store_true", help="draw from OpInfo's longer lists of samples")
    parser.add_argument("--list", action="store_true", help="name each operator that breaks or calls ATen, and why")
    options, chosen = start(parser)
    dtypes = [getattr(torch, name) for name in options.dtypes]
    samples, operators = Counter(), Counter()
    for op in chosen:
        torch.manual_seed(0)
        ways, reasons = Counter(), defaultdict(set)
        for dtype, sample in cases(op, dtypes, options.samples, options.reference):
            try:
                way, why = check(op, sample, dtype, options.dynamic)
            except Exception as error:
                way, why = WRONG, []
                print(f"wrong: {op.full_name} {dtype}: {error!r:.300} for {sample.summary():.300}", flush=True)
            ways[way] += 1
            reasons[way].update(why)
        samples += ways
        operators[found := WRONG if ways[WRONG] else verdict(set(ways))] += 1
        if options.list and (why := reasons[BROKEN] or reasons[CALLS_ATEN]):
            print(f"{op.full_name}: {found}: {' '.join(sorted(why))}", flush=True)
    print(f"{samples.total()} samples: {dict(samples.most_common())}")
    print(f"{len(chosen)} operators: {dict(operators.most_common())}")
    whole = sum(operators[way] for way in ONE_GRAPH)
    runnable = max(len(chosen) - operators[REFUSED], 1)
    print(
        f"{whole} of the {runnable} that eager runs ({whole / runnable:.1%}) are one graph that matches on all samples"
    )
    return bool(operators[WRONG])


if __name__ == "__main__":
    sys.exit(main())

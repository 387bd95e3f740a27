"""Each OpInfo operator after an in-place write, on data and numbers that it may refuse.

The write must happen once, and the call must raise what eager raises. Where eager's result is finite, so must ours be.
Run as `python -m conformance.bad_data [--only NAME ...] [--every N] [--samples N]`.
"""

import argparse
import itertools
import math
import sys
from collections import Counter

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import framejit
from conformance.operators import UNDEFINED, spread, start
from framejit.support.errors import InternalError

BAD_FLOATS = (
    *(lambda x, fill=fill: torch.full_like(x, fill) for fill in (math.nan, math.inf, 0, -2)),
    *(lambda x, scale=scale: x * scale for scale in (1e17, 1e36)),
)
BAD_INTEGERS = [lambda x, fill=fill: torch.full_like(x, fill) for fill in (0, 100, -100)]
BAD_MASKS = (torch.ones_like, torch.zeros_like)
BAD_NUMBERS = {float: (0.0, -1.5, 7.5, math.nan, math.inf, 1e300), int: (0, -1, -7, 40)}
# Eager itself reads or writes out of bounds, or never returns, if their data is bad. So do the polynomials.
UNCHECKED = {
    *("_segment_reduce", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate", "linalg.ldl_solve"),
    "nn.functional.ctc_loss",
}


def outcome(function, arguments):
    """How often it wrote, and its results with their gradients or the type of what it raised."""
    count = torch.zeros(())
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
    torch.manual_seed(0)
    try:
        results = tree_leaves(function(count, *leaves))
        if roots := [x for x in results if getattr(x, "requires_grad", False)]:
            sources = [x for x in leaves if getattr(x, "requires_grad", False)]
            torch.autograd.grad(roots, sources, [*map(torch.ones_like, roots)], allow_unused=True)
    except InternalError:
        raise
    except Exception as error:
        results = type(error)
    return int(count), results


def spoiled(value):
    if not torch.is_tensor(value):
        return BAD_NUMBERS.get(type(value), ())
    if value.layout is not torch.strided:
        return ()
    changes = BAD_FLOATS if value.is_floating_point() else BAD_MASKS if value.dtype == torch.bool else BAD_INTEGERS
    return [change(value.detach()).requires_grad_(value.requires_grad) for change in changes]


def variations(arguments, numbers):
    """Each argument spoiled in turn. A number first takes another value, which makes it an input of the graph."""
    for place, value in enumerate(arguments):
        if torch.is_tensor(value) != numbers:
            nearby = [value * 0.75 + 0.01 if type(value) is float else value + 1] if type(value) in BAD_NUMBERS else []
            for other in (*nearby, *spoiled(value)):
                yield [*arguments[:place], other, *arguments[place + 1 :]]


def assert_as_finite(actual, expected):
    for ours, eagers in zip(actual, expected, strict=True):
        if torch.is_tensor(eagers) and eagers.layout is torch.strided:
            assert ours.shape == eagers.shape, f"{ours.shape} instead of {eagers.shape}"
            assert (ours.isfinite() | ~eagers.isfinite()).all(), "not finite where eager is"


def check(op, sample, numbers=False):
    """Raises on a difference. Counts the calls that eager refused, and the graphs."""
    arguments, nesting = tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(count, *leaves):
        count.add_(1)
        first, args, kwargs = rebuild(leaves)
        return op.op(first, *args, **kwargs)

    rebuild = builder(tree_unflatten(range(len(arguments)), nesting))
    framejit.reset()
    jitted, totals = framejit.jit(call), Counter()
    for given in itertools.chain([arguments], variations(arguments, numbers)):
        (writes, actual), (_, expected) = outcome(jitted, given), outcome(call, given)
        where = f"for {[x.flatten()[:2].tolist() if torch.is_tensor(x) and not x.is_sparse else x for x in given]}"
        assert writes == 1, f"{writes} writes {where}"
        if isinstance(actual, type) or isinstance(expected, type):
            assert actual is expected, f"{actual!r:.60} instead of {expected!r:.60} {where}"
            totals["refused"] += 1
        elif op.name not in UNDEFINED:
            try:
                assert_as_finite(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"{error} {where}") from None
        totals["calls"] += 1
    return totals + Counter(graphs=framejit.stats(jitted).graphs)


def builder(places):
    """A function that nests leaves as their places are nested, in Python that is plain enough to trace."""
    if isinstance(places, int):
        return lambda leaves: leaves[places]
    if isinstance(places, dict):
        named = {name: builder(part) for name, part in places.items()}
        return lambda leaves: {name: build(leaves) for name, build in named.items()}
    kind, parts = type(places), [builder(part) for part in places]
    return lambda leaves: kind([build(leaves) for build in parts])


def samples_of(op, count):
    torch.manual_seed(0)
    supported = op.supported_dtypes("cpu")
    for dtype in (torch.float32, torch.int64):
        if dtype in supported and op.name not in UNCHECKED and "polynomial" not in op.name and "sparse" not in op.name:
            has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = op.sample_inputs("cpu", dtype, requires_grad=has_gradients and dtype.is_floating_point)
            yield from spread(samples, count if dtype.is_floating_point else 1, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="for each operator")
    parser.add_argument("--numbers", action="store_true", help="spoil the Python numbers instead of the tensors")
    options, chosen = start(parser)
    totals, wrong = Counter(), set()
    for op in chosen:
        for sample in samples_of(op, options.samples):
            try:
                totals += check(op, sample, options.numbers)
            except Exception as error:
                wrong.add(op.full_name)
                print(f"wrong: {op.full_name}: {error!r:.400}", flush=True)
    print(f"{len(chosen) - len(wrong)} of {len(chosen)} operators agree with eager: {dict(totals)}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())

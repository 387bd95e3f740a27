"""Times each OpInfo operator that becomes generated code against ATen, alone.

A sample is taken as it is (small) and tiled to about a million elements (large). The large one is also transposed, and
reduced along its first and last dim. It fails if a large case stays below `--least` times ATen's speed.
Run as `python -m conformance.speed [--only NAME ...] [--every N] [--dtypes NAME ...] [--threads N]`.
"""

import argparse
import itertools
import math
import statistics
import sys
import time

import torch
from torch.testing._internal.opinfo.core import ReductionOpInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import framejit
from conformance.operators import UNDEFINED, start

ELEMENTS = 1 << 20
MOST_ELEMENTS = 1 << 23  # in all the arguments
SLOWEST = 0.25  # seconds
TOO_SLOW = {"nn.functional.linear_cross_entropy"}  # tiled, a call takes minutes
SECONDS, FEWEST_CALLS = 0.005, 3  # for each contender and attempt


def tensors(arguments):
    return [x for x in tree_leaves(arguments) if torch.is_tensor(x)]


def tiled(arguments, factor_of):
    """Floats get a little noise, or sorting and branching would meet only repeats."""

    def tile(x):
        large = x.repeat([factor_of(dim, size) for dim, size in enumerate(x.shape)]) if x.dim() else x
        return large * (1 - 0.01 * torch.rand_like(large)) if x.is_floating_point() else large

    counts = (x.numel() * math.prod(itertools.starmap(factor_of, enumerate(x.shape))) for x in tensors(arguments))
    return tree_map_only(torch.Tensor, tile, arguments) if sum(counts) <= MOST_ELEMENTS else None


def enlargements(arguments):
    """All dims grow; or only the first, where the operator refuses that or a second image holds its weights."""
    shape, *others = (x.shape for x in tensors(arguments))
    growth = ELEMENTS / math.prod(shape)
    each = round(growth ** (1 / max(sum(size > 1 for size in shape), 1)))
    if len(shape) < 3 or all(other == shape or len(other) != len(shape) for other in others):
        yield tiled(arguments, lambda dim, size: each if size > 1 else 1)
    yield tiled(arguments, lambda dim, size: round(growth) if (dim, (size,)) == (0, shape[:1]) else 1)


def seconds_of(function, arguments):
    first, args, kwargs = arguments
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter  # that one suits a busy machine
    began = clock()
    function(first, *args, **kwargs)
    return clock() - began


def is_bounded(function, arguments):
    """Some results, as that of `diag_embed`, would not fit in memory."""
    first, args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
    try:
        return sum(x.numel() for x in tensors(function(first, *args, **kwargs))) <= MOST_ELEMENTS
    except RuntimeError:  # it needs data
        return True


def works(function, arguments):
    try:
        return arguments is not None and is_bounded(function, arguments) and seconds_of(function, arguments) < SLOWEST
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return False


def transposed(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def cases(op, dtype):
    torch.manual_seed(0)
    samples = [(sample.input, sample.args, sample.kwargs) for sample in op.sample_inputs("cpu", dtype)]
    usable = [s for s in samples if tensors(s) and all(x.numel() and x.layout is torch.strided for x in tensors(s))]
    usable.sort(key=lambda sample: (tensors(sample)[0].dim() < 2, -min(tensors(sample)[0].shape, default=0)))
    for small in usable[:3]:
        if large := next((large for large in enlargements(small) if works(op.op, large)), None):
            yield "small", small
            yield "large", large
            if tensors(large)[0].dim() > 1 and works(op.op, turned := tree_map_only(torch.Tensor, transposed, large)):
                yield "transposed", turned
            if isinstance(op, ReductionOpInfo) or "dim" in small[2]:
                along = {f"dim {dim}": (*large[:2], {**large[2], "dim": dim}) for dim in (0, -1)}
                yield from ((name, case) for name, case in along.items() if works(op.op, case))
            return


def speedup(ours, theirs, arguments):
    """The contenders take turns, and each one's best time counts."""
    best, spent, calls = [math.inf, math.inf], 0, 0
    while spent < 2 * SECONDS or calls < FEWEST_CALLS:
        times = [seconds_of(function, arguments) for function in (ours, theirs)]
        best, spent, calls = [*map(min, best, times)], spent + sum(times), calls + 1
    return best[1] / best[0], best[1]


def measure(op, arguments, least):
    """The speed as a multiple of ATen's, and ATen's time; or None if it is not generated code alone."""

    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    framejit.reset()
    jitted = framejit.jit(call, dynamic=False)
    seconds_of(jitted, arguments)
    stats = framejit.stats(jitted)
    if stats.breaks or stats.fallbacks or not stats.kernels:
        return None
    for _ in range(3):
        if (found := speedup(jitted, call, arguments))[0] >= least:
            break
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=("float32", "float64"))
    parser.add_argument("--least", type=float, default=0.9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--list", action="store_true", help="print every case")
    options, chosen = start(parser)
    torch.set_num_threads(options.threads)
    small, large, timed, slow = [], [], set(), set()
    for op in (op for op in chosen if op.name not in UNDEFINED | TOO_SLOW):
        for dtype in (getattr(torch, name) for name in options.dtypes):
            for name, arguments in cases(op, dtype) if dtype in op.supported_dtypes("cpu") else ():
                if (found := measure(op, arguments, 0 if name == "small" else options.least)) is None:
                    break
                (small if name == "small" else large).append(found[0])
                timed.add(op.full_name)
                if is_slow := name != "small" and found[0] < options.least:
                    slow.add(op.full_name)
                if is_slow or options.list:
                    sizes = [tuple(x.shape) for x in tensors(arguments)]
                    text = f"{op.full_name} {dtype} {name} {sizes}: {found[0]:.2f} of ATen's {found[1] * 1e6:.0f} us"
                    print("slow:" if is_slow else "     ", text, flush=True)
    for name, ratios in (("small", small), ("large", large)):
        if ratios:
            below = sum(ratio < options.least for ratio in ratios)
            mean = statistics.geometric_mean(ratios)
            print(f"{len(ratios)} {name} cases: {mean:.2f} times ATen; {below} below {options.least}")
    print(f"{len(timed)} operators timed; slow: {sorted(slow) or 'none'}")
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main())

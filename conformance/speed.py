"""Times each OpInfo operator that becomes generated code against ATen, alone.

A sample is taken as it is (small) and tiled to about a million elements (large). The large one is also transposed, and
reduced along its first and last dim. Noise only ever adds time, so each contender's best time counts. A large case
below `--least` times ATen's speed is timed for longer, and again at the end. The sweep fails if it is still below.
Run as `python -m conformance.speed [--only NAME ...] [--every N] [--dtypes NAME ...] [--threads N]`.
"""

import argparse
import ctypes
import functools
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
# Tiled, a call of the first takes minutes, and the offsets of the second are out of order.
NOT_TILED = {"nn.functional.linear_cross_entropy", "nn.functional.embedding_bag"}
SECONDS, SECONDS_IN_DOUBT, FEWEST_CALLS = 0.004, 0.3, 3
PREEMPTED = 0.001  # seconds: a call that waited less than this is timed by the wall clock
CLEAR_WIN = 1.5  # times `--least`, which two calls are enough to show
TRIM_THRESHOLD, MMAP_MAX = -1, -4  # glibc's options


def tensors(arguments):
    return [x for x in tree_leaves(arguments) if torch.is_tensor(x)]


@functools.cache
def noise(dtype):
    return 1 - 0.01 * torch.rand(MOST_ELEMENTS, dtype=dtype, generator=torch.Generator().manual_seed(0))


def tiled(arguments, factor_of):
    """Floats get a little noise, or sorting and branching would meet only repeats."""

    def tile(x):
        large = x.repeat([factor_of(dim, size) for dim, size in enumerate(x.shape)]) if x.dim() else x
        return large * noise(large.dtype)[: large.numel()].view(large.shape) if x.is_floating_point() else large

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
    wall, processor = time.perf_counter(), time.thread_time()
    function(first, *args, **kwargs)
    processor, wall = time.thread_time() - processor, time.perf_counter() - wall
    # One thread's own time leaves out other processes, but in a virtual machine it sometimes stands still.
    return processor if torch.get_num_threads() == 1 and 0 < processor < wall - PREEMPTED else wall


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


def small_cases(op, dtype):
    torch.manual_seed(0)
    samples = [(sample.input, sample.args, sample.kwargs) for sample in op.sample_inputs("cpu", dtype)]
    usable = [s for s in samples if tensors(s) and all(x.numel() and x.layout is torch.strided for x in tensors(s))]
    usable.sort(key=lambda sample: (tensors(sample)[0].dim() < 2, -min(tensors(sample)[0].shape, default=0)))
    return usable[:3]


def large_cases(op, small):
    if large := next((large for large in enlargements(small) if works(op.op, large)), None):
        yield "large", large
        if tensors(large)[0].dim() > 1 and works(op.op, turned := tree_map_only(torch.Tensor, transposed, large)):
            yield "transposed", turned
        if isinstance(op, ReductionOpInfo) or "dim" in small[2]:
            along = {f"dim {dim}": (*large[:2], {**large[2], "dim": dim}) for dim in (0, -1)}
            yield from ((name, case) for name, case in along.items() if works(op.op, case))


class Race:
    """One call of an operator, jitted and in eager."""

    def __init__(self, op, name, arguments):
        def call(*args, **kwargs):
            return op.op(*args, **kwargs)

        self.name, self.arguments = f"{op.full_name} {tensors(arguments)[0].dtype} {name}", arguments
        self.contenders, self.best = (framejit.jit(call, dynamic=False), call), [math.inf, math.inf]

    def is_generated(self):
        framejit.reset()
        seconds_of(self.contenders[0], self.arguments)
        stats = framejit.stats(self.contenders[0])
        return stats.kernels and not (stats.breaks or stats.fallbacks)

    @property
    def ratio(self):
        return self.best[1] / self.best[0]

    def run(self, least):
        """The contenders take turns."""
        spent = 0
        for calls in itertools.count(1):
            times = [seconds_of(function, self.arguments) for function in self.contenders]
            self.best, spent = [*map(min, self.best, times)], spent + sum(times)
            fewest = 2 if self.ratio > CLEAR_WIN * least else FEWEST_CALLS
            if calls >= fewest and spent > (SECONDS if self.ratio >= least else SECONDS_IN_DOUBT):
                return self

    def __str__(self):
        sizes = [tuple(x.shape) for x in tensors(self.arguments)]
        return f"{self.name} {sizes}: {self.ratio:.2f} of ATen's {self.best[1] * 1e6:.0f} us"


def races(op, dtype, least):
    """Those of the first sample that can be enlarged, each with its kind."""
    for small in small_cases(op, dtype):
        if not works(op.op, small):
            continue
        if not (first := Race(op, "small", small)).is_generated():
            return
        first.run(0)
        cases = list(large_cases(op, small))
        for race in (Race(op, *case) for case in cases):
            if race.is_generated():
                yield "large", race.run(least)
        if cases:
            yield "small", first
            return


def keep_freed_memory():
    """Or the C library would hand pages back to the system, and only one contender would pay to get them again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(TRIM_THRESHOLD, 1 << 30)
        mallopt(MMAP_MAX, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=("float32", "float64"))
    parser.add_argument("--least", type=float, default=0.9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--list", action="store_true", help="print every case")
    options, chosen = start(parser)
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    ratios, timed, doubtful = {"small": [], "large": []}, set(), []
    for op, dtype in itertools.product(chosen, (getattr(torch, name) for name in options.dtypes)):
        if op.name in UNDEFINED | NOT_TILED or dtype not in op.supported_dtypes("cpu"):
            continue
        for kind, race in races(op, dtype, options.least):
            timed.add(op.full_name)
            if options.list:
                print(race, flush=True)
            if kind == "large" and race.ratio < options.least:
                doubtful.append(race)
            else:
                ratios[kind].append(race.ratio)
    for race in doubtful:
        assert race.is_generated()
        ratios["large"].append(race.run(options.least).ratio)
        if race.ratio < options.least:
            print("slow:", race, flush=True)
    for kind, found in ratios.items():
        if found:
            mean, below = statistics.geometric_mean(found), sum(ratio < options.least for ratio in found)
            print(f"{len(found)} {kind} cases: {mean:.2f} times ATen; {below} below {options.least}")
    print(f"{len(timed)} operators timed")
    return any(race.ratio < options.least for race in doubtful)


if __name__ == "__main__":
    sys.exit(main())

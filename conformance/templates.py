"""Random products, convolutions, windows and attention against eager, with inaccessible pages beside every input.

python -m conformance.templates [--cases N] [--seed S]; FRAMEJIT_CPU_ISA picks another vector width.
"""

import ctypes
import math
import mmap
import os
import random
import sys

import torch
import torch.nn.functional as F

os.environ["FRAMEJIT_STRICT"] = "1"

import framejit
from conformance.seeds import parser_for, sweep
from framejit.aten import pipeline
from tests.helpers.tolerances import TOLERANCES

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(rng, sizes, dtype, order=None):
    """A random tensor that starts or ends at an inaccessible page. `order` lists its dims from the outermost."""
    count, page = math.prod(sizes), mmap.PAGESIZE
    length = -(-count * dtype.itemsize // page) * page
    memory = mmap.mmap(-1, length + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + length):
        _protect(fence, page, 0)
    offset = page + rng.choice([0, length - count * dtype.itemsize])
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).copy_(torch.randn(count))
    order = list(order or range(len(sizes)))
    return flat.view([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(sizes))])


def size(rng, most):
    return int(math.exp(rng.uniform(0, math.log(most + 1))))


def product(rng, dtype):
    batch, rows, columns = rng.choice([1, 1, 3]), size(rng, 400), size(rng, 1500)
    depth = size(rng, min(12000, 3_000_000 // (batch * max(rows, columns))))
    left, right = (
        fenced(rng, sizes, dtype, rng.choice([(0, 1, 2), (0, 2, 1), (0, 2, 1), (1, 2, 0)]))
        for sizes in ((batch, rows, depth), (batch, depth, columns))
    )
    return (lambda bias, a, b: torch.baddbmm(bias, a, b)), [fenced(rng, (columns,), dtype), left, right], {}


def convolution(rng, dtype):
    axes, groups = rng.choice([1, 2, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 5])
    channels, filters, taps = size(rng, 40), size(rng, 40), [size(rng, 5) for _ in range(axes)]
    stride, dilation = ([rng.choice(choices) for _ in taps] for choices in ([1, 1, 1, 2, 2, 3], [1, 1, 1, 2]))
    if rng.random() < 0.25:
        axes, groups, channels, filters = 2, 1, 16 * size(rng, 10), 15 + size(rng, 60)
        taps, stride, dilation = [3, 3], [1, 1], [1, 1]
    elif rng.random() < 0.2:
        channels, filters = rng.sample([size(rng, 4), size(rng, 300)], 2)
    elif rng.random() < 0.2:
        groups, channels, filters = size(rng, 20) + rng.choice([0, 16]), 1, rng.choice([1, 1, 2])
    elif rng.random() < 0.2:
        channels, taps[-1], stride[-1] = size(rng, 9), size(rng, 40), size(rng, 6)
    pixels = [(n - 1) * gap + size(rng, (3000, 60, 9)[axes - 1]) for n, gap in zip(taps, dilation, strict=True)]
    transposed, order = rng.random() < 0.3, rng.choice([None, None, (0, *range(2, axes + 2), 1)])
    padding = [rng.randrange(n // 2 + 1 if transposed else n + 1) * (n > 2 or not transposed) for n in taps]
    weight = (groups * channels, filters, *taps) if transposed else (groups * filters, channels, *taps)
    tensors = [fenced(rng, sizes, dtype, order) for sizes in ((size(rng, 4), groups * channels, *pixels), weight)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    convolve = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    return (lambda x, w: convolve(x, w, **options)), tensors, {"transposed": transposed, **options}


def window(rng, dtype):
    """Pooling, padding and resizing."""
    taps = [size(rng, 4) for _ in range(2)]
    sizes = (size(rng, 3), size(rng, 20), *(2 * n + size(rng, 30) for n in taps))
    pooling = {"kernel_size": taps, "stride": [size(rng, 3) for _ in taps], "ceil_mode": rng.random() < 0.5}
    pooling["padding"] = [rng.randint(0, n // 2) for n in taps]
    depths = {"kernel_size": min(size(rng, 3), sizes[1]), "stride": size(rng, 2), "padding": 0}
    volume = pooling | {name: [depth, *pooling[name]] for name, depth in depths.items()}
    resizing = rng.choice([{"size": (size(rng, 70), size(rng, 70))}, {"scale_factor": rng.choice([0.5, 1.7, 2, 3, 4])}])
    edges = {"pad": [rng.randint(-1, 2) for _ in range(4)], "mode": rng.choice(["constant", "reflect", "replicate"])}
    function, options = rng.choice(
        [
            (F.max_pool2d, pooling | {"dilation": size(rng, 2)}),
            (F.avg_pool2d, pooling | {"count_include_pad": rng.random() < 0.5}),
            (F.max_pool3d, volume),
            (F.avg_pool3d if dtype.itemsize > 2 else F.max_pool3d, volume),
            (
                F.unfold,
                {name: pooling[name] for name in ("kernel_size", "stride", "padding")} | {"dilation": size(rng, 2)},
            ),
            (F.pad, edges),
            (F.interpolate, resizing),
            (F.interpolate, resizing | {"mode": "bilinear", "align_corners": rng.random() < 0.5}),
        ]
    )
    tensor = fenced(rng, sizes, dtype, None if "3d" in function.__name__ else rng.choice([None, (0, 2, 3, 1)]))
    return (lambda x: function(x, **options) * 2), [tensor], {"function": function.__name__, **options}


def attention(rng, dtype):
    batch, heads, group = size(rng, 2), size(rng, 3), size(rng, 3)
    queries, keys, width = size(rng, 250), size(rng, 500), size(rng, 130)
    order = rng.choice([None, (0, 2, 1, 3)])
    tensors = [
        fenced(rng, (batch, *sizes, width), dtype, order)
        for sizes in ((heads * group, queries), (heads, keys), (heads, keys))
    ]
    kind = rng.choice(["none", "causal", "band", "random"])
    band = (torch.arange(queries)[:, None] - torch.arange(keys)).abs() < size(rng, 100)
    mask = {"band": band, "random": torch.rand(batch, 1, queries, keys) < 0.5}.get(kind)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    return attend, tensors, {"mask": kind}


def results(function, tensors, trains, kind):
    leaves = [tensor.detach().requires_grad_(trains) for tensor in tensors]
    output = function(*leaves)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    if kind is window:  # in eager, the strides of these gradients follow those of the one that comes in
        upstream = torch.empty_like(output).copy_(upstream)
    return [output, *(torch.autograd.grad(output, leaves, upstream) if trains else ())]


def matches(actual, expected, exact):
    """Values are compared with double precision, and layouts with eager."""
    bound = TOLERANCES[actual.dtype] * max(float(exact.detach().abs().max()), 1)
    strides = [[step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (actual, expected)]
    return actual.dtype == expected.dtype and strides[0] == strides[1] and bool((actual - exact).abs().max() <= bound)


def check(seed):
    rng, kind = random.Random(seed), (product, convolution, attention, window)[seed % 4]
    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    dtype = rng.choice([torch.float32] * 5 + [torch.float64, torch.float32, torch.bfloat16, torch.float16])
    (function, tensors, details), trains = kind(rng, dtype), rng.random() < (0.6 if kind is convolution else 0.3)
    jitted = framejit.jit(function, fullgraph=True, dynamic=rng.random() < 0.2)
    actual, expected = (results(contender, tensors, trains, kind) for contender in (jitted, function))
    exact = results(function, [tensor.double() for tensor in tensors], trains, kind)
    layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
    assert all(map(matches, actual, expected, exact)), f"{kind.__name__} {dtype} {layouts} {details}"
    return {"with no call of ATen": int(framejit.stats(jitted).fallbacks == 0)}


def main():
    pipeline.MOST_EAGER_OPERATORS = 0  # or small cases with gradients would be left to eager
    return sweep(parser_for(__doc__, 1200).parse_args(), check)


if __name__ == "__main__":
    sys.exit(main())

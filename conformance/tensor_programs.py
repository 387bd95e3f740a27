"""Seeded random tensor programs, jitted against eager: broadcasts, views, in-place writes, odd sizes, NaN, infinity.

Run as `python -m conformance.tensor_programs [--count N] [--first SEED] [--dynamic]`.
"""

import math
import random
import sys
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import framejit
from conformance.seeds import parser_for, sweep

SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 17, 33, 64)
DTYPES = (torch.float32,) * 6 + (torch.float64, torch.int64, torch.int32, torch.bfloat16, torch.float16, torch.bool)
MOST_ELEMENTS = 60_000

# In these, {x} and {y} are tensors, {d} and {e} dims of x, {n} a position along d, {i} indices along d, {c} a number.
VIEWS = """
    {x}.transpose({d}, {e}); {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.flatten({d})
    {x}.select({d}, {n}); {x}.narrow({d}, 0, {n}); {x}.narrow({d}, {n}, 1); {x}[{n}:]; {x}[..., ::2]; {x}[..., 1:]
    {x}.reshape(-1); {x}.reshape(-1, {x}.shape[0]); {x}.unflatten({d}, (2, -1)); {x}.unflatten({d}, (-1, 3))
    {x}.diagonal(0, {d}, {e}); {x}.chunk(2, {d})[-1]; {x}.unbind({d})[{n}]; {x}.unfold({d}, 2, 2); {x}.contiguous()
    {x}.unsqueeze({d}).expand(*{x}.shape[:{d}], 3, *{x}.shape[{d}:]).clone()
"""
# They pass a rounding error on without magnifying it.
STABLE = """
    {x} + {y}; {x} - {y}; {x} * {c}; {x} + {c}; -{x}; {x}.abs(); {x}.relu(); torch.maximum({x}, {y}); {x}.clone()
    {x} + {x}.transpose({d}, {e}); {x} - {x}.amax({d}, keepdim=True); {x}.amin({d}); {x}.max(); {x}.clamp(-1, 2)
    {x}.flip({d}); {x}.roll({n}, {d}); {x}.tril({n} - 1); {x}.repeat_interleave(2, {d}); F.pad({x}, (1, 2), value={c})
    torch.cat([{x}, {y}], {d}); torch.cat([-{x}.narrow({d}, 0, {n}), {x}], {d}); torch.stack([{x}, {y}, {x}], {d})
    {x}.index_select({d}, {i}); {x}[{i}]; {x}.index_fill({d}, {i}, {c}); {x}.repeat(2, *[1] * ({x}.dim() - 1), 2)
    {x} + torch.arange({x}.shape[-1]); F.max_pool2d({x}, 3, 2, 1); {x}.slice_scatter({x}.flip({d}), {d})
"""
# Given exact operands they are exact, but a rounding error in an operand could change the result altogether.
JUMPY = """
    {x} * {y}; {x} / {y}; {x} > {y}; {x} == {c}; torch.where({x} > 0, {x}, {y}); {x}.masked_fill({y} < 1, {c})
    {x}.floor(); {x}.sign(); {x}.argmax({d}); {x}.argmin(); {x}.max({d}).indices; {x}.isnan(); ({x} > 0).sum({d})
    {x}.half(); {x}.bfloat16(); {x}.float(); {x}.double(); {x}.bool(); {x}.any({d}); ({x} < 1).cumsum({d}); {x} // 2
    {x}.gather({d}, {x}.argmax({d}, keepdim=True)); {x}.scatter({d}, {x}.argmin({d}, keepdim=True), {c}); {x} % 3
    {x}.sort({d}, stable=True).indices; {x}[{x} > 0].clone(); F.max_pool2d({x}, 2, return_indices=True)[1]
"""
ROUNDING = """
    {x}.sum({d}); {x}.sum(); {x}.sum(({d}, {e}), keepdim=True); {x}.mean({d}); {x}.cumsum({d}); {x}.tanh()
    {x}.sigmoid(); {x}.softmax({d}); {x} - {x}.mean({d}, keepdim=True); {x}.sum(0) + {y}; F.avg_pool2d({x}, 2, 1, 1)
    {x}.index_add({d}, {i}, {x}.index_select({d}, {i}))
"""
ROUNDING_OF_EXACT = """
    {x}.var({d}, correction=0); {x}.log_softmax({d}); F.layer_norm({x}, {x}.shape[{d}:], eps=0.1); F.silu({x})
    {x}.norm(dim={d}); {x} * ({x} * {x} + 1).mean(-1, keepdim=True).rsqrt()
    {x}.nan_to_num(0, 1, 1) @ {x}.isnan().mT.float(); {x} @ {x}.mT; F.linear({x}, {y}) + 1; {x}.mT @ {y}
"""
WRITES = """
    {x}.add_({y}.clone()); {x}.mul_({c}); {x}.copy_({y}.clone()); {x}.sub_({x}.flip({d})); {x}.zero_(); {x}.neg_()
    {x}.select({d}, {n}).fill_({c}); {x}[{n}] = {c}; {x}[1:] = {x}[:-1].clone(); {x}[0] += {x}[-1] * 2; {x}[{i}] = {c}
    {x}.index_fill_({d}, {i}, {c}); {x}.narrow({d}, {n}, 1).copy_({x}.amax({d}, keepdim=True)); {x}.clamp_(min={c})
    {x}.index_copy_({d}, {i}[:1], -{x}.narrow({d}, 0, 1)); {x}.diagonal(0, {d}, {e}).add_(1); {x}[..., ::2] *= 2
    {x}[1:, :-1] += 1; {x}[-1, 1:] = -{x}[0, :-1]; {x}[:, 0, 1:].add_({y}.max()); {x}[{i}] -= 1; {x}[:, {i}] = {x}.min()
"""


def _templates(text):
    return [template.strip() for line in text.splitlines() for template in line.split(";") if template.strip()]


# The templates, how often each kind is drawn, whether it needs exact operands, and whether it keeps them exact.
KINDS = [
    (_templates(VIEWS), 5, False, True),
    (_templates(STABLE), 6, False, True),
    (_templates(JUMPY), 4, True, True),
    (_templates(ROUNDING), 3, False, False),
    (_templates(ROUNDING_OF_EXACT), 1, True, False),
    (_templates(WRITES), 4, False, True),
]


def make_inputs(seed):
    """Quarters, which add up exactly, and now and then a NaN or an infinity. Some are transposed or have gaps."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    while math.prod(sizes) > MOST_ELEMENTS:
        sizes.pop()
    inputs = []
    for number in range(rng.randint(1, 3)):
        own = [rng.choice((size, size, 1)) for size in sizes[rng.randrange(len(sizes)) :]] if number else sizes
        order, gap = rng.sample(range(len(own)), len(own)), rng.choice((1, 1, 1, 2))
        order = order if rng.random() < 0.3 else sorted(order)
        stored = [own[dim] for dim in order]
        data = torch.randint(-12, 13, (*stored[:-1], stored[-1] * gap), generator=generator) / 4
        dtype = rng.choice(DTYPES)
        if dtype.is_floating_point and rng.random() < 0.25:
            data.view(-1)[rng.randrange(data.numel())] = rng.choice((math.nan, math.inf, -math.inf))
        inputs.append(data.to(dtype)[..., ::gap].permute([order.index(dim) for dim in range(len(own))]))
    return [*inputs, torch.randint(0, 1000, (3,), generator=generator)]


@dataclass
class Program:
    seed: int
    source: str
    scale: float  # the largest finite magnitude that it meets, which rounding errors are measured against
    precision: float  # of the narrowest float that it rounds in


def generate(seed):
    """Each line is run as it is drawn, and is kept only if eager accepts it."""
    rng = random.Random(seed)
    *inputs, picks = make_inputs(seed)
    tensors = {f"x{number}": x for number, x in enumerate(inputs)}
    lines = [f"def program({', '.join(tensors)}, picks):"]
    inexact, scale, precision = set(), 1.0, 0.0
    length = rng.randint(3, 14)
    while len(lines) <= length:
        templates, _, needs_exact, keeps_exact = rng.choices(KINDS, [kind[1] for kind in KINDS])[0]
        template, names = rng.choice(templates), list(tensors)
        x, y = rng.choice(names[-3:] if rng.random() < 0.7 else names), rng.choice(names)
        operands = [tensors[x], tensors[y]] if "{y}" in template else [tensors[x]]
        is_exact = all(_memory(operand) not in inexact for operand in operands)
        d, e = (rng.randrange(max(tensors[x].dim(), 1)) for _ in range(2))
        size = max(tensors[x].shape[d], 1) if tensors[x].dim() else 1
        text = template.format(
            x=x, y=y, d=d, e=e, n=rng.randrange(size), i=f"(picks % {size})", c=rng.choice((0, 1, 2, -3, 0.5))
        )
        writes = template in KINDS[-1][0]
        line = text if writes else f"v{len(lines)} = {text}"
        if (needs_exact and not is_exact) or (writes and not is_exact and not tensors[x].is_floating_point()):
            continue
        if not _runs(line, {name: tensor.clone() for name, tensor in tensors.items()} | {"picks": picks}):
            continue
        scope = tensors | {"picks": picks}
        if not _runs(line, scope):
            continue
        name = x if writes else f"v{len(lines)}"
        result = tensors[name] = scope[name]
        lines.append(f"    {line}")
        if result.is_floating_point() and result.numel():
            scale = max(scale, float(result.double().nan_to_num(0, 0, 0).abs().max()))
            if not (is_exact and keeps_exact):
                inexact.add(_memory(result))
                precision = max(precision, torch.finfo(result.dtype).eps)
    results = [name for name in tensors if name.startswith("v")]
    returned = results[-1:] + [name for name in results[:-1] if rng.random() < 0.3]
    lines.append(f"    return [{', '.join(returned)}]")
    return Program(seed, "\n".join(lines), scale, precision)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _runs(line, scope):
    try:
        with warnings.catch_warnings(action="error"):
            exec(line, {"torch": torch, "F": F}, scope)
    except (RuntimeError, IndexError, ValueError, TypeError, Warning):
        return False
    return all(tensor.numel() <= 4 * MOST_ELEMENTS for tensor in scope.values())


def check(program, dynamic=False):
    """Raises if the jitted program's results, strides, aliasing or writes differ from eager's. Gives its statistics."""
    scope = {"torch": torch, "F": F}
    exec(compile(program.source, f"<program {program.seed}>", "exec"), scope)
    jitted = framejit.jit(scope["program"], dynamic=dynamic)
    observed = []
    for function in (jitted, scope["program"]):
        inputs = make_inputs(program.seed)
        observed.append([*function(*inputs), *inputs])
    tolerance = 16 * program.precision * program.scale
    for actual, expected in zip(*observed, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        strides = zip(expected.shape, actual.stride(), expected.stride(), strict=True)
        assert not expected.numel() or all(size == 1 or a == b for size, a, b in strides), "strides differ"
    actual, expected = ([_memory(x) for x in tensors if x.numel()] for tensors in observed)
    assert [actual.index(x) for x in actual] == [expected.index(x) for x in expected], "aliasing differs"
    return framejit.stats(jitted)


def main():
    parser = parser_for(__doc__, 5000)
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic; by default, in one of five")
    options = parser.parse_args()

    def tallied(seed):
        stats = check(generate(seed), options.dynamic or seed % 5 == 4)
        return {"kernels": stats.kernels, "operators left to ATen": stats.fallbacks, "graph breaks": stats.breaks}

    return sweep(options, tallied, lambda seed: generate(seed).source)


if __name__ == "__main__":
    sys.exit(main())

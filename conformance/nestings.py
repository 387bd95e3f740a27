"""Random nestings of derivatives and transforms over random programs, jitted against eager.

Run as `python -m conformance.nestings [--count N] [--first SEED]`.
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, functional

import framejit
from conformance.derivatives import CAPTURED
from conformance.seeds import parser_for, sweep

# Each keeps the shape of its operands, which are vectors. `w` is a matrix, and `picks` a permutation.
STEPS = """
    {a}.sin()|{a}.tanh()|{a} * {b}|{a} - 2 * {b}|{a} / (1 + {b}.square())|{a}.sigmoid() * {b}|F.gelu({a})|F.silu({a})
    F.softplus({a})|F.leaky_relu({a}) * {b}|{a}.abs() * {b}|{a}.softmax(0)|{a}.log_softmax(0)|{a}.cumsum(0)|{a}.flip(0)
    {a}.roll(1)|{a} @ w|w @ {a}|F.linear({a}, w, {b})|{a} * {b}.sum()|{a} - {b}.mean()|{a} / ({b}.norm() + 1)|{a}[picks]
    {a} * {b}[0]|{a} * {b}.amax()|torch.where({a} > 0.1, {b}, {a} * {a})|torch.cat([{a}[1:], {b}[:1]])
    torch.outer({a}, {b}).tanh().sum(1)|torch.stack([{a}, {b}]).logsumexp(0)|{a}.clamp(-0.3, 0.8) + {b}|{a} ** 3
    {a}.clone().mul_({b})|written({a}, {b})|F.layer_norm({a}, {a}.shape) + {b}|{a}.index_add(0, picks, {b})
    F.conv1d({a}[None], w[:1, None, :3], padding=1)[0]|{a} + F.mse_loss({a}, {b})|Cube.apply({a})|{a}.exp().atan()
    {a}.diag().add(w).mv({b})|torch.maximum({a}, {b}.cos())|{a}.sort().values|F.pad({a}[1:], (1, 0)) + {b}
    {a} * {b}.detach()
"""
# Each makes a function of one tensor from another, `{f}`. The first ones take one more dim than it does.
BATCHING = ["func.vmap({f})(x)", "func.vmap({f}, -1, -1)(x.movedim(0, -1))", "func.vmap({f}, chunk_size=2)(x)"]
TRANSFORMS = [
    "func.grad(lambda x: {f}(x).sin().sum())(x)",
    "torch.mul(*func.grad_and_value(lambda x: {f}(x).square().mean())(x))",
    "(pair := func.vjp({f}, x))[1](pair[0].cos())[0]",
    "torch.add(*func.jvp({f}, (x,), (x.cos(),)))",
    "func.jacrev({f})(x)",
    "func.jacfwd({f})(x)",
    "func.hessian(lambda x: {f}(x).sum())(x)",
    "{f}(x * 0.5) * x.mean()",
]
# torch.func refuses these inside it.
OUTERMOST = [
    "torch.autograd.grad({f}(x := leaf(x)).sin().sum(), x, create_graph=True, materialize_grads=True)[0]",
    "functional.vjp(lambda x: {f}(x).sum(), x, create_graph=True)[1]",
    "functional.jacobian(lambda x: {f}(x).flatten()[:2], x, create_graph=True)",
    "pushed_forward({f}, x)",
]


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].sin()


def written(a, b):
    result = a + b
    result[1:] = b[:-1] * a[1:]
    return result


def leaf(x):
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def pushed_forward(function, x):
    with forward_ad.dual_level():
        primal, tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.sin())))
        return primal if tangent is None else primal + tangent


def generate(seed):
    """The source of functions `f0`, `f1` and so on, the last of which is `program`, and the rank that this takes."""
    rng, steps = random.Random(seed), STEPS.strip().replace("\n    ", "|").split("|")
    lines, names = ["def f0(x):"], ["x"]
    for _ in range(rng.randint(1, 4)):
        lines.append(f"    v{len(names)} = {rng.choice(steps).format(a=names[-1], b=rng.choice(names))}")
        names.append(f"v{len(names)}")
    lines.append(f"    return {names[-1]}")
    chosen = [rng.choice(BATCHING if rng.random() < 0.3 else TRANSFORMS) for _ in range(rng.randint(1, 3))]
    chosen += rng.choices(OUTERMOST, k=rng.choice([0, 0, 0, 1, 1, 2]))
    for level, transform in enumerate(chosen[-4:]):
        lines.append(f"def f{level + 1}(x):\n    return {transform.format(f=f'f{level}')}")
    lines.append(f"program = f{level + 1}")
    return "\n".join(lines), 1 + sum(transform in BATCHING for transform in chosen[-4:])


def observe(wrap, seed):
    """The result and, for every third seed, the gradients that a later backward pass gives. Or an error's type."""
    source, rank = generate(seed)
    generator = torch.Generator().manual_seed(seed)
    x, w = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ([3] * rank, [3, 3]))
    scope = {**globals(), "F": F, "func": func, "functional": functional}
    scope |= {"w": w.requires_grad_(seed % 3 == 0), "picks": torch.tensor([2, 0, 1])}
    exec(compile(source, f"<nesting {seed}>", "exec"), scope)
    function = wrap(scope["program"])
    try:
        result = function(x.requires_grad_(seed % 6 == 0))
        if result.requires_grad:
            result.sin().sum().backward()
    except framejit.FramejitError:
        raise
    except Exception as error:
        return function, type(error)
    return function, (result, x.grad, w.grad)


def check(seed, backend="native"):
    """Raises on a difference. Gives None if eager refuses, else whether all of it was compiled."""
    _, expected = observe(lambda function: function, seed)
    jitted, actual = observe(lambda function: framejit.jit(function, backend=backend, dynamic=seed % 10 == 9), seed)
    source = generate(seed)[0]
    if expected is RuntimeError and "pushed_forward" in source and ("softmax" in source or "logsumexp" in source):
        return None  # eager's tangent overwrites a tensor that a backward needs, but not on examples
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected, f"{actual} instead of {expected}"
        return None
    scale = max(float(part.detach().abs().nan_to_num(0, 0, 0).max()) for part in expected if part is not None)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7 * max(scale, 1), equal_nan=True)
    assert (actual[0].requires_grad, actual[0].stride()) == (expected[0].requires_grad, expected[0].stride())
    report = framejit.report(jitted)
    return bool(report.graphs) and not report.breaks and not any(CAPTURED & {*g.fallbacks} for g in report.graphs)


def main():
    options = parser_for(__doc__, 2000, backend="native").parse_args()
    outcomes = {True: "compile whole", False: "have a break", None: "that eager refuses"}
    return sweep(options, lambda seed: outcomes[check(seed, options.backend)], lambda seed: generate(seed)[0])


if __name__ == "__main__":
    sys.exit(main())

"""OpInfo's samples under a second derivative, `jvp` and `vmap`, all inside jitted code, against eager.

Run as `python -m conformance.derivatives [--only NAME ...] [--every N] [--samples N] [--transforms NAME ...]`.
"""

import argparse
import sys
from collections import Counter, defaultdict

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import framejit
from conformance.operators import TOLERANCES, assert_same, spread, start
from framejit.support.errors import InternalError

LEAST_WHOLE = 0.85
# They are among a graph's fallbacks only if it runs as it was captured.
CAPTURED = {"require_gradient", "add_batch", "unwrap"}
# On examples, its backward joins columns where eager writes them in place, so a gradient has other strides.
OTHER_LAYOUT = {("ormqr", "second")}


def floats(results):
    return [result for result in results if isinstance(result, torch.Tensor) and result.is_floating_point()]


def weighted_sum(tensors):
    return sum((tensor * tensor.detach().cos()).sum() + tensor.square().sum() for tensor in tensors)


def second_derivative(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    first = torch.autograd.grad(weighted_sum(function(*leaves)), leaves, create_graph=True, allow_unused=True)
    first = floats(first)
    return [gradient.detach() for gradient in first], torch.autograd.grad(
        weighted_sum(first), leaves, allow_unused=True
    )


def jvp(function, tensors):
    return torch.func.jvp(function, tuple(tensors), tuple(tensor.cos() for tensor in tensors))


def vmap(function, tensors):
    batches = [torch.stack([tensor, tensor.flip(-1) if tensor.dim() else tensor, tensor]) for tensor in tensors]
    return torch.vmap(function, randomness="same")(*batches)


TRANSFORMS = {"second": second_derivative, "jvp": jvp, "vmap": vmap}


def transformed(op, sample, name):
    """A function of the sample's floating-point tensors, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]
    places = places or [at for at, leaf in enumerate(leaves) if name == "vmap" and isinstance(leaf, torch.Tensor)][:1]
    leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        result = op.op(first, *args, **kwargs)
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        return results if name == "vmap" else floats(results)

    return lambda *tensors: TRANSFORMS[name](call, tensors), [leaves[at] for at in places]


def outcome(function, tensors):
    torch.manual_seed(0)
    try:
        return tree_leaves(function(*tensors))
    except InternalError:
        raise
    except Exception as error:
        return type(error)


def check(op, sample, name, dynamic=False, backend="native"):
    """Raises on a difference. Gives None if eager refuses, else why it was not compiled whole, or an empty string."""
    framejit.reset()
    function, tensors = transformed(op, sample, name)
    jitted = framejit.jit(function, dynamic=dynamic, backend=backend)
    expected, actual = outcome(function, tensors), outcome(jitted, tensors)
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual!r:.100} instead of {expected!r:.100}"
        return None
    for pair in zip(actual, expected, strict=True):
        if (op.name, name) in OTHER_LAYOUT:
            pair = [tensor.contiguous() for tensor in pair]
        assert_same(*pair, op.name, TOLERANCES[torch.float64] * 100)
    report = framejit.report(jitted)
    if report.breaks:
        return next(iter(report.breaks)).reason
    if len(report.graphs) != 1:
        return f"{len(report.graphs)} graphs"
    return "runs as captured" if CAPTURED & report.graphs[0].fallbacks.keys() else ""


def samples_of(op, count):
    """In float64, because second derivatives magnify rounding errors."""
    torch.manual_seed(0)
    if torch.float64 not in op.supported_dtypes("cpu"):
        return []
    return spread(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd), count, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--transforms", nargs="+", default=list(TRANSFORMS), choices=TRANSFORMS)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--why", action="store_true", help="say why an operator was not compiled whole")
    options, chosen = start(parser)
    counts, wrong, supported, partial = Counter(), set(), defaultdict(set), defaultdict(set)
    for op in chosen:
        for sample in samples_of(op, options.samples):
            for name in options.transforms if op.supports_autograd else {"vmap"} & {*options.transforms}:
                counts[name] += 1
                try:
                    reason = check(op, sample, name, options.dynamic, options.backend)
                except Exception as error:
                    wrong.add(f"{name} of {op.full_name}")
                    print(f"wrong: {name} of {op.full_name}: {error!r:.300} for {sample.summary():.200}", flush=True)
                    continue
                if reason is not None:
                    supported[name].add(op.full_name)
                if reason and op.full_name not in partial[name]:
                    partial[name].add(op.full_name)
                    if options.why:
                        print(f"not whole: {name} of {op.full_name}: {reason:.200}", flush=True)
    is_short = False
    for name, operators in supported.items():
        whole = len(operators) - len(partial[name])
        is_short |= whole < LEAST_WHOLE * len(operators)
        print(
            f"{name}: {counts[name]} samples; {whole} of the {len(operators)} operators that eager supports are whole"
        )
    print(f"wrong: {sorted(wrong) or 'none'}")
    return bool(wrong) or is_short


if __name__ == "__main__":
    sys.exit(main())

"""Gradients of PyTorch's OpInfo samples, jitted against eager, for each operator and its in-place form.

Each sample is differentiated as it is, with zeros, infinities and NaNs among its inputs or its tangents, from each of
its results alone, twice over, and with batched and dual tangents.
Run as `python -m conformance.gradients [--only NAME ...] [--every N] [--samples N] [--trials NAME ...]`.
"""

import argparse
import functools
import sys
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import framejit
from conformance.operators import TOLERANCES, assert_same, spread, start
from framejit.aten.run import stage_node


class Trial(NamedTuple):
    inputs: tuple[float, ...] = ()  # values that are strewn among the inputs
    tangents: tuple[float, ...] = ()
    spares_weight: bool = False  # the second argument stays as it is
    alone: bool = False  # only one result is used at a time
    twice: bool = False
    tangent_kind: str = "plain"  # the others go through a stage's own backward, as if the graph could not run again


TRIALS = {
    "plain": Trial(),
    "zeros": Trial(inputs=(0.0,), tangents=(0.0,)),
    "infinite inputs": Trial(inputs=(torch.inf, -torch.inf), tangents=(0.0,)),
    "NaN inputs": Trial(inputs=(torch.nan,), tangents=(0.0,)),
    "infinite tangents": Trial(tangents=(torch.inf,)),
    "NaN tangents": Trial(tangents=(torch.nan,)),
    "unused results": Trial(inputs=(0.0,), alone=True),
    "second derivatives": Trial(twice=True),
    "batched tangents": Trial(tangent_kind="batched"),
    "dual tangents": Trial(tangent_kind="dual"),
}
# LAPACK and these samplers read out of bounds or never end, in eager too, when they are given infinities or NaNs.
NEED_FINITE_INPUTS = ("linalg.", "svd", "pca", "pinverse", "grid_sampl", "fractional_max", "matrix_exp", "ctc_loss")
# Their slope rounds to zero a little earlier or later than eager's, which decides between infinity and NaN.
SATURATE = ("tanh", "sigmoid")
# Eager disagrees with itself: its vector code and the scalar code for a tensor's last elements treat NaN differently.
DEPEND_ON_POSITION = (".elu", "celu", "selu", "hardswish", "hardtanh", "relu6", "hardshrink", "softshrink", "logit")
# Whether a running mean of an infinity is infinite or NaN depends on the order of the elements.
MIX_INFINITY_AND_NAN = ("_mean", "_norm")
# Eager disagrees with itself: where an infinite or NaN weight lies outside the image, some of its kernels multiply it
# by zero and others skip it.
NEED_FINITE_WEIGHTS = tuple(f"nn.functional.conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))


def strewn(tensor, values):
    """A copy with the same strides, in which about one element in six is one of the values."""
    if not (values and tensor.layout is torch.strided and tensor.numel() and 0 not in tensor.stride()):
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor.detach())
    for value in values:
        copy.masked_fill_(torch.rand(tensor.shape) < 1 / 6 / len(values), value)
    return copy.requires_grad_(tensor.requires_grad)


def gradients_of(roots, sources, trial, **options):
    tangents = [strewn(torch.randn(root.shape, dtype=root.dtype), trial.tangents) for root in roots]
    pull_back = functools.partial(torch.autograd.grad, roots, sources, retain_graph=True, allow_unused=True, **options)
    if not roots or trial.tangent_kind == "plain":
        return pull_back(tangents) if roots else ()
    with mock.patch.object(stage_node, "_from_rerun", lambda *_: None):
        if trial.tangent_kind == "batched":
            return pull_back([torch.stack([tangent, tangent.cos()]) for tangent in tangents], is_grads_batched=True)
        with forward_ad.dual_level():
            duals = pull_back([forward_ad.make_dual(tangent, tangent.cos()) for tangent in tangents])
            return [dual if dual is None else tuple(forward_ad.unpack_dual(dual)) for dual in duals]


def differentiate(function, sample, trial):
    """The call's results and the gradients of its inputs, or the type of what it raised."""
    torch.manual_seed(0)
    spared = sample.args[0] if trial.spares_weight else None
    arguments = tree_map_only(
        torch.Tensor,
        lambda tensor: strewn(tensor, trial.inputs) if tensor.requires_grad and tensor is not spared else tensor,
        (sample.input, sample.args, sample.kwargs),
    )
    sources = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    try:
        results = tree_leaves(function(arguments[0], *arguments[1], **arguments[2]))
        results = [sample.output_process_fn_grad(results[0])] if len(results) == 1 else results
        roots = [result for result in results if getattr(result, "requires_grad", False)]
        groups = [[root] for root in roots[:3]] if trial.alone else [roots]
        gradients = [gradients_of(group, sources, trial, create_graph=trial.twice) for group in groups]
        if trial.twice:
            slopes = [slope for slope in gradients[0] if slope is not None and slope.requires_grad]
            gradients.append(gradients_of(slopes, sources, trial))
    except framejit.support.errors.InternalError:
        raise
    except Exception as error:
        return type(error)
    return roots, gradients


def check(name, call, jitted, sample, trial, precision):
    """Raises on a difference. Returns whether the backward was compiled."""
    actual, expected = differentiate(jitted, sample, trial), differentiate(call, sample, trial)
    if isinstance(expected, type) and trial.tangent_kind != "plain":
        return False  # eager lacks a rule for its own backward operator, of which the graph has only the parts
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual} instead of {expected}"
        return False
    for place, pair in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if pair[0] is None or pair[1] is None:
            assert pair[0] is pair[1], "None on one side only"
            continue
        ours, eagers = (tensor.detach().to_dense().contiguous() for tensor in pair)
        if any(word in name for word in MIX_INFINITY_AND_NAN + SATURATE):
            ours, eagers = (tensor.where(tensor.isfinite(), torch.nan) for tensor in (ours, eagers))
        try:
            assert_same(ours, eagers, "", precision * (4 if trial.twice else 1))
        except AssertionError as difference:
            raise AssertionError(f"{'result' if place < len(actual[0]) else 'gradient'}: {difference}") from None
    return any("Compiled" in type(root.grad_fn).__name__ for root in actual[0])


def sweep(operators, dtype, sample_count, trials, **options):
    """Gives the number of samples of each operator, the operators with a compiled backward, and the differences."""
    samples, compiled, wrong = Counter(), set(), {}
    for op in operators:
        if not (op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")):
            continue
        torch.manual_seed(0)
        needs_finite = any(word in op.name for word in NEED_FINITE_INPUTS)
        kinds = [kind for kind in trials if not (needs_finite and kind.endswith("inputs"))]
        if "NaN inputs" in kinds and op.name.endswith(DEPEND_ON_POSITION):
            kinds.remove("NaN inputs")
        for sample in spread(op.sample_inputs("cpu", dtype, requires_grad=True), sample_count, 1):
            for name, call in forms(op):
                samples[name] += 1
                framejit.reset()
                jitted = framejit.jit(call, **options)
                for kind in kinds:
                    trial = TRIALS[kind]._replace(spares_weight=kind.endswith("inputs") and name in NEED_FINITE_WEIGHTS)
                    try:
                        if check(name, call, jitted, sample, trial, TOLERANCES[dtype] * 4):
                            compiled.add(name)
                    except Exception as error:
                        if (name, kind) not in wrong:
                            wrong[name, kind] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                            print(f"FAIL {name}, {kind}: {wrong[name, kind]}", flush=True)
    return samples, compiled, wrong


def forms(op):
    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    def call_in_place(first, *args, **kwargs):
        return op.inplace_variant(first.clone(), *args, **kwargs)

    yield op.full_name, call
    if op.inplace_variant is not None and op.supports_inplace_autograd:
        yield f"{op.full_name}_", call_in_place


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=6, help="for each operator")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float64", "bfloat16"))
    parser.add_argument("--backend", default="native")
    parser.add_argument("--trials", nargs="+", default=list(TRIALS), choices=TRIALS)
    options, chosen = start(parser)
    dtype, jit_options = getattr(torch, options.dtype), {"backend": options.backend, "dynamic": options.dynamic}
    samples, compiled, wrong = sweep(chosen, dtype, options.samples, options.trials, **jit_options)
    differing = {name for name, _ in wrong}
    print(f"{len(samples)} operators, {samples.total()} samples: {len(differing)} operators differ from eager")
    print(f"{len(compiled)} get a compiled backward")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

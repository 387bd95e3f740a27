"""Gradients of PyTorch's OpInfo samples, jitted against eager, for each operator and its in-place form.

Run as `python -m conformance.gradients [--only NAME ...] [--every N] [--samples N] [--backend NAME]`.
"""

import argparse
import sys
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import framejit
from conformance.operators import TOLERANCES, assert_same, spread, start


def differentiate(function, sample):
    """The call's results and the gradients of its inputs, or the type of what it raised."""
    arguments = (sample.input, sample.args, sample.kwargs)
    sources = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    torch.manual_seed(0)
    try:
        results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
        results = [sample.output_process_fn_grad(results[0])] if len(results) == 1 else results
        roots = [result for result in results if getattr(result, "requires_grad", False)]
        tangents = [torch.randn(root.shape, dtype=root.dtype) for root in roots]
        gradients = torch.autograd.grad(roots, sources, tangents, allow_unused=True) if roots else ()
    except framejit.support.errors.InternalError:
        raise
    except Exception as error:
        return type(error)
    return roots, gradients


def check(call, sample, options):
    """Raises on a difference. Returns whether the backward was compiled."""
    framejit.reset()
    actual = differentiate(framejit.jit(call, backend=options.backend, dynamic=options.dynamic), sample)
    expected = differentiate(call, sample)
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual} instead of {expected}"
        return False
    precision = TOLERANCES[getattr(torch, options.dtype)] * 4
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if pair[1] is None:
            assert pair[0] is None, "a gradient instead of None"
        else:
            assert_same(*(tensor.detach().to_dense().contiguous() for tensor in pair), "", precision)
    return any("Compiled" in type(root.grad_fn).__name__ for root in actual[0])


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
    options, chosen = start(parser)
    dtype = getattr(torch, options.dtype)
    chosen = [op for op in chosen if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")]
    samples, compiled, wrong = Counter(), set(), set()
    for op in chosen:
        torch.manual_seed(0)
        for sample in spread(op.sample_inputs("cpu", dtype, requires_grad=True), options.samples, 1):
            for name, call in forms(op):
                samples[name] += 1
                try:
                    if check(call, sample, options):
                        compiled.add(name)
                except Exception as error:
                    if name not in wrong:
                        print(f"FAIL {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
                    wrong.add(name)
    print(f"{len(samples)} operators, {samples.total()} samples: {len(wrong)} operators differ from eager")
    print(f"{len(compiled)} get a compiled backward")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

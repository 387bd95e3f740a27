"""Compares shape inference with eager on PyTorch's OpInfo samples: `python -m conformance.shapes`.

With `--symbolic`, every size of 2 or more is a symbol. The prediction is then also checked at other sizes, wherever
the guards let them in.
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only

from framejit.shapes import CannotInfer, ShapeContext, storage_key


def symbol_values(shapes, tensors):
    read = {"size": torch.Tensor.size, "stride": torch.Tensor.stride}
    return {name: read[origin.part](tensors[origin.key], origin.dim) for name, origin in shapes.symbols.items()}


def evaluate(shapes, number, values):
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    text = shapes.spell(number)
    return None if text is None else eval(text, {**shapes.namespace, **values})


def differences(shapes, values, predicted, actual, examples, reals):
    predicted, actual = tree_leaves(predicted), tree_leaves(actual)
    if len(predicted) != len(actual):
        yield f"{len(predicted)} results instead of {len(actual)}"
        return
    for example, real in zip(predicted, actual, strict=True):
        if not isinstance(real, torch.Tensor):
            if evaluate(shapes, example, values) not in (None, real):
                yield f"{example} instead of {real}"
            continue
        sizes = [evaluate(shapes, size, values) for size in example.shape]
        strides = [evaluate(shapes, stride, values) for stride in example.stride()]
        if len(sizes) != real.dim() or any(size not in (None, n) for size, n in zip(sizes, real.shape, strict=True)):
            yield f"sizes {sizes} instead of {real.shape}"
        elif real.numel() and any(
            size > 1 and stride not in (None, wanted)
            for size, stride, wanted in zip(real.shape, strides, real.stride(), strict=True)
        ):
            yield f"strides {strides} instead of {real.stride()}"
        if (example.dtype, example.requires_grad) != (real.dtype, real.requires_grad):
            yield f"{example.dtype}, {example.requires_grad} instead of {real.dtype}, {real.requires_grad}"
        for example_input, real_input in zip(examples, reals, strict=True):
            shares = storage_key(example) == storage_key(example_input)
            if (example is example_input, shares) != (real is real_input, torch._C._is_alias_of(real, real_input)):
                yield "wrong aliasing"


def with_tensors(arguments, tensors):
    remaining = iter(tensors)
    return tree_map_only(torch.Tensor, lambda _: next(remaining), arguments)


def enlarged(tensor):
    """A contiguous tensor of the same kind, with each size of 2 or more doubled."""
    repeats = [1 if size < 2 else 2 for size in tensor.shape]
    return tensor.detach().repeat(repeats).requires_grad_(tensor.requires_grad)


def check(function, sample, symbolic):
    """None if inference refuses, else what it gets wrong."""
    arguments = (sample.input, *sample.args), sample.kwargs
    reals = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    shapes = ShapeContext()
    state = torch.get_rng_state()
    try:
        examples = [shapes.tensor(real, key, range(real.dim()) if symbolic else ()) for key, real in enumerate(reals)]
        predicted = shapes.run(function, *with_tensors(arguments, examples)).value
    except CannotInfer:
        return None
    faults = [] if torch.equal(state, torch.get_rng_state()) else ["drew random numbers"]
    variants = [reals]
    if symbolic and all(real.is_contiguous() for real in reals):
        variants.append(list(map(enlarged, reals)))
    for tensors in variants:
        values = symbol_values(shapes, tensors)
        if not all(eval(guard, {**shapes.namespace, **values}) for guard in shapes.guards()):
            faults += ["a guard fails on its own inputs"] if tensors is reals else []
            continue
        args, kwargs = with_tensors(arguments, tensors)
        try:
            actual = function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            continue  # compiled code fails too, and then eager raises its own error
        faults += differences(shapes, values, predicted, actual, examples, tensors)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--symbolic", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take every nth operator")
    parser.add_argument("--samples", type=int, default=8, help="for each operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # OpInfo's wrapper for random operators reseeds the generator, which would hide a draw from it.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    totals, refused, wrong = Counter(), Counter(), {}
    for op in common_methods_invocations.op_db[:: options.every]:
        dtypes = op.supported_dtypes("cpu")
        dtype = next((dtype for dtype in (torch.float32, torch.int64) if dtype in dtypes), None)
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=False)) if dtype else []
        for sample in samples[:: -(-len(samples) // options.samples) or 1]:
            faults = check(op.op, sample, options.symbolic)
            totals["refused" if faults is None else "wrong" if faults else "right"] += 1
            if faults is None:
                refused[op.full_name] += 1
            elif faults:
                wrong.setdefault(op.full_name, f"{faults[0]} for {sample.summary()}")
    print(dict(totals))
    print("refused:", " ".join(refused))
    for name, fault in wrong.items():
        print(f"wrong: {name}: {fault}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())

"""Random programs of views and in-place writes, each followed by random uses of autograd, compared with eager.

python -m conformance.aliasing [--count N] [--first SEED] [--backend NAME]
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

import framejit
from conformance.seeds import parser_for, sweep
from framejit.aten import pipeline
from framejit.aten.autograd import stages
from framejit.support.errors import InternalError

SAME = "same, with a graph"
VIEWS = [
    *("{a}.t()", "{a}[:]", "{a}.view(-1).view(4, 4)", "{a}.reshape(2, 8).reshape(4, 4)", "{a}[None][0]"),
    *("{a}.detach()", "{a}.data", "{a}.contiguous()", "{a}[:1].expand(4, 4)", "{a}.unbind(0)[1].expand(4, 4)"),
]
OPERATORS = [
    *("{a} + {b}", "{a} * {b}", "{a} @ {b}", "{a} + 1", "{a}.sin()", "{a}.tanh()", "{a}.clone()", "{a}.softmax(0)"),
    *("F.layer_norm({a}, (4,), {b}[0])", "F.linear({a}[None], {b}, {b}[0])[0]", "F.dropout({a}, 0.3)"),
    *("torch.cat({a}.chunk(2)[::-1])", "torch.where({a} > 0, {a}, {b})", "{a}[torch.tensor([1, 1, 0, 3])]"),
]
WRITES = [
    *("{a}.add_({b})", "{a}.mul_(0.5)", "{a}.mul_({b})", "{a}.relu_()", "{a}.copy_({b})", "{a}[0].zero_()"),
    *("{a}[1:3] = {b}[:2]", "{a}[:, 1] += {b}[2]", "{a}.diagonal().mul_(2)", "{a}.masked_fill_({b} > 0, 1.0)"),
]
RESULTS = ["{a}", "{a}", "{a}.sum()", "{a}[1]", "{a}.t()", "{a}[:, 1:]", "{a}.detach()", "{a}.chunk(2)[1]"]
INPUTS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda leaf: leaf,
    lambda leaf: leaf + 0,
    lambda leaf: (leaf + 0).t(),
    lambda leaf: torch.cat([leaf, leaf], 1)[:, 2:6],
]


def write_program(choices: random.Random) -> str:
    names, lines = ["x", "y", "z"], []

    def fill(templates: Sequence[str]) -> str:
        return choices.choice(templates).format(a=choices.choice(names[-4:]), b=choices.choice(names))

    for index in range(choices.randint(2, 9)):
        kind = choices.random()
        line = fill(WRITES) if kind < 0.15 else f"v{index} = {fill(VIEWS if kind < 0.35 else OPERATORS)}"
        lines.append(f"with torch.no_grad(): {line}" if choices.random() < 0.06 else line)
        if kind >= 0.15:
            names.append(f"v{index}")
    lines.append("return " + " ".join(f"{fill(RESULTS)}," for _ in range(choices.randint(1, 4))))
    return "\n    ".join(["def program(x, y, z):", *lines])


def differentiate(choices: random.Random, leaves: list[torch.Tensor], tensors: list[torch.Tensor]) -> Any:
    roots = [tensor for tensor in tensors[len(leaves) :] if tensor.grad_fn is not None and choices.random() < 0.6]
    sources = [tensor for tensor in leaves + tensors[len(leaves) :] if tensor.requires_grad and choices.random() < 0.5]
    if not roots or not sources:
        return None
    total, kind = sum((root * torch.randn(root.shape)).sum() for root in roots), choices.random()
    if kind < 0.3:
        torch.autograd.backward(total, retain_graph=choices.random() < 0.3, inputs=sources if kind < 0.15 else None)
        return [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
    gradients = torch.autograd.grad(total, sources, allow_unused=True, create_graph=kind > 0.8)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if penalties := [gradient.square().sum() for gradient in gradients if gradient is not None and gradient.grad_fn]:
        return gradients, torch.autograd.grad(penalties, [*leaves, *sources], retain_graph=True, allow_unused=True)
    return gradients


def observe(program: Callable[..., Any], seed: int) -> list[Any]:
    """What a call does, and then each of a few later steps, up to the first that raises."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(4, 4, requires_grad=choices.random() < 0.8) for _ in range(3)]
    inputs = [choices.choice(INPUTS)(leaf) for leaf in leaves]
    seen: list[Any] = []
    try:
        tensors = [*inputs, *program(*inputs)]
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        seen.append([(tensor.detach().clone(), tensor.stride(), tensor.requires_grad) for tensor in tensors])
        seen.append(([memory.index(address) for address in memory], [tensor._version for tensor in inputs]))
        for _ in range(3):
            if (kind := choices.random()) < 0.3:
                with torch.set_grad_enabled(kind < 0.15):
                    choices.choice(tensors).add_(0.5)
            seen.append(differentiate(choices, leaves, tensors))
    except InternalError:
        raise
    except RuntimeError as error:
        seen.append(error)
    return seen


def compare(seed: int, backend: str) -> str:
    namespace: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}
    exec(write_program(random.Random(seed)), namespace)
    expected = observe(namespace["program"], seed)
    if isinstance(expected[0], RuntimeError):
        return "refused by eager"
    framejit.reset()
    with mock.patch.object(stages, "LEAST_STAGE_BYTES", seed % 2 << 20):  # half are cut wherever they can be
        actual = observe(framejit.jit(namespace["program"], backend=backend), seed)
    for step, (ours, eagers) in enumerate(zip(actual, expected, strict=False)):
        if isinstance(eagers, RuntimeError) or isinstance(ours, RuntimeError):
            assert isinstance(ours, RuntimeError) == isinstance(eagers, RuntimeError), f"step {step}: {ours}, {eagers}"
            break
        torch.testing.assert_close(ours, eagers, atol=1e-3, rtol=1e-3)
    return SAME if framejit.stats().graphs else "with no operator"


def main():
    options = parser_for(__doc__, 2000, backend="native").parse_args()
    pipeline.MOST_EAGER_OPERATORS = 0  # or the shortest programs would be left to eager
    return sweep(options, lambda seed: compare(seed, options.backend), lambda seed: write_program(random.Random(seed)))


if __name__ == "__main__":
    sys.exit(main())

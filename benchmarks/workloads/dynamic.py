"""Sizes and numbers that change from call to call."""

import functools
import random

import torch

from benchmarks import pretrained
from benchmarks.case import Case, Setting, Step, Wrap, weight_bytes

_CHECKED = 4


def minilm_200_batches(setting: Setting) -> Case:
    model, sizes = pretrained.load("minilm", setting), random.Random(0)
    batches = [pretrained.tokens(sizes.randint(2, 16), sizes.randint(5, 128), setting) for _ in range(_CHECKED + 200)]

    def bind(wrap: Wrap) -> Step:
        wrapped = wrap(model)
        return lambda number: wrapped(batches[number])[0]

    return Case(bind, checked_steps=_CHECKED, distinct_steps=200)


def minilm_8x64(setting: Setting) -> Case:
    """One shape, on kernels made for it and on kernels that take any."""
    model, tokens = pretrained.load("minilm", setting), pretrained.tokens(8, 64, setting)

    def bind(wrap: Wrap) -> Step:
        wrapped = wrap(model)
        return lambda _: wrapped(tokens)[0]

    def symbolic() -> Step:
        import framejit

        return bind(functools.partial(framejit.jit, dynamic=True))

    return Case(bind, traffic=weight_bytes(model), variants={"framejit, symbolic": symbolic})


def scalars(setting: Setting) -> Case:
    x, numbers = torch.randn(256, 256, device=setting.device), random.Random(0)
    arguments = [(numbers.random(), numbers.randint(-1000, 1000)) for _ in range(_CHECKED + 200)]

    def bind(wrap: Wrap) -> Step:
        wrapped = wrap(lambda x, rate, shift: torch.add(x * (1 - rate), x.tanh(), alpha=rate) + shift)
        return lambda number: wrapped(x, *arguments[number])

    return Case(bind, checked_steps=_CHECKED, distinct_steps=200)

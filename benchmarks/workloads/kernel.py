"""Stretches of a transformer that fuse into one kernel."""

import torch
from torch.nn import functional

from benchmarks.case import Case, Setting, plain_call


def bias_gelu(setting: Setting) -> Case:
    x, bias = torch.randn(512, 3072, device=setting.device), torch.randn(3072, device=setting.device)
    return plain_call(lambda x, bias: functional.gelu(x + bias), x, bias)


def residual_layer_norm(setting: Setting) -> Case:
    def block(x, residual, weight, bias):
        return functional.layer_norm(x + residual, (768,), weight, bias)

    shapes = (2048, 768), (2048, 768), (768,), (768,)
    return plain_call(block, *(torch.randn(shape, device=setting.device) for shape in shapes))


def masked_softmax(setting: Setting) -> Case:
    def weights(scores, future):
        return (scores * 0.125).masked_fill(future, float("-inf")).softmax(-1)

    future = torch.ones(256, 256, dtype=torch.bool, device=setting.device).triu(1)
    return plain_call(weights, torch.randn(4, 12, 256, 256, device=setting.device), future)


def cross_entropy(setting: Setting) -> Case:
    logits = torch.randn(256, 32000, device=setting.device)
    targets = torch.randint(32000, (256,), device=setting.device)
    return plain_call(lambda logits, targets: functional.cross_entropy(logits, targets), logits, targets)

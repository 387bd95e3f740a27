"""Calls so small that overhead is all there is."""

import torch
from torch import nn

from benchmarks.case import Case, Setting, plain_call


def multiply_add(setting: Setting) -> Case:
    return plain_call(lambda a, b: a * b + 1, *(torch.randn(8, device=setting.device) for _ in range(2)))


def policy_mlp(setting: Setting) -> Case:
    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    return plain_call(model.to(setting.device), torch.randn(1, 17, device=setting.device))

"""What a research job gives the harness, and the parts that the jobs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn


@dataclass(frozen=True)
class Job:
    call: Callable
    batches: Sequence[tuple]  # one step calls it on each of these
    weights: Sequence[torch.Tensor] = ()  # what the calls train
    warm_steps: int = 3  # until everything is compiled
    rounding: float = 1  # how many times the usual tolerance its number formats need


def mlp(*sizes, act=nn.Tanh):
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def train(jit, model, loss_of, batches, optimizer=None, rounding=1):
    """The whole step is compiled: the forward, the backward and the optimiser."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)

    def step(*batch):
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Job(jit(step), batches, list(model.parameters()), rounding=rounding)

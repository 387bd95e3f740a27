"""A physics-informed network learns u'' = -u with u(0) = 0 and u'(0) = 1. Both derivatives are inside the graph."""

import argparse
import math

import torch
from torch import nn

import framejit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
steps = parser.parse_args().steps

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
times = torch.linspace(0, math.pi, 256)[:, None]


def loss_at(t):
    t = t.detach().requires_grad_()
    u = net(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
    return (curvature + u).square().mean() + u[0, 0].square() + (slope[0, 0] - 1).square()


@framejit.jit
def step(t):
    loss = loss_at(t)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


losses = [step(times).item() for _ in range(steps)]
print(f"loss: {losses[0]:.1e} at first, {losses[-1]:.1e} at last")
print(f"largest difference from sin: {(net(times) - times.sin()).abs().max().item():.1e}")
print(framejit.stats(step))

"""See what keeps a mixture-of-experts router from being one graph. An argument names an HTML page to write."""

import sys

import rich
import torch
from torch import nn

import framejit


class Router(nn.Module):
    def __init__(self, width=16, experts=4):
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))
        self.uses = [0] * experts

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            mask = choice == number
            if mask.any():
                out[mask] = expert(x[mask]) * weight[mask, None]
                self.uses[number] += 1
        return out


with torch.no_grad():
    report = framejit.explain(Router(), torch.randn(32, 16))
rich.print(report)
if len(sys.argv) > 1:
    report.to_html(sys.argv[1])

"""Trains a small GPT twice from one seed, eagerly and with the whole step jitted. It needs no download."""

import argparse
import copy
import inspect
import time

import rich
import torch
import torch.nn.functional as F
from rich.progress import track
from rich.table import Table
from torch import nn

import framejit

LENGTH, BATCH = 64, 8


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention_out = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.attention_in(x).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width=64, heads=4, layers=2):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Parameter(torch.zeros(LENGTH, width))
        self.layers = nn.Sequential(
            *(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, 256)
        )

    def forward(self, tokens):
        return self.layers(self.bytes(tokens) + self.positions)


def train(model, text, steps, name, wrap):
    """The loss and the seconds of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @wrap
    def step(batch):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    torch.manual_seed(1)
    windows, losses, seconds = text.unfold(0, LENGTH + 1, 1), [], []
    for _ in track(range(steps), description=name):
        start = time.perf_counter()
        losses.append(step(windows[torch.randint(len(windows), (BATCH,))]))
        seconds.append(time.perf_counter() - start)
        schedule.step()
    return torch.stack(losses), torch.tensor(seconds)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

torch.manual_seed(0)
model, text = GPT(), torch.tensor(list(inspect.getsource(argparse).encode()))  # it learns to write Python
eager, eager_seconds = train(copy.deepcopy(model), text, steps, "eager ", lambda step: step)
jitted, jitted_seconds = train(model, text, steps, "jitted", framejit.jit)

table = Table("step", "eager loss", "jitted loss", box=None)
for index in torch.linspace(0, steps - 1, 6).long().unique().tolist():
    table.add_row(str(index + 1), f"{eager[index]:.4f}", f"{jitted[index]:.4f}")
rich.print(table)
print(f"largest difference between the curves: {(eager - jitted).abs().max():.1e}")
print(f"median step: {eager_seconds.median() * 1e3:.1f} ms eager, {jitted_seconds.median() * 1e3:.1f} ms jitted")

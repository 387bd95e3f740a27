"""Stand-ins for a GPU, and a way to run hand-built kernels on them or on a real one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framejit.compiler.gpu import toolchain
from framejit.compiler.gpu.devices import find_gpus
from framejit.compiler.gpu.launcher import Launcher
from framejit.testing.interpreter import Interpreter
from tests.helpers.hand_kernels import build

needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


class RecordingInterpreter(Interpreter):
    def __init__(self):
        self.sources = {}

    def load(self, sources):
        self.sources.update(dict.fromkeys(sources))
        return super().load(sources)


class CompilingInterpreter(Interpreter):
    """Also compiles everything that it runs to a cubin for sm_90."""

    def __init__(self):
        self.sources = {}

    def load(self, sources):
        new = [source for source in dict.fromkeys(sources) if source not in self.sources]
        self.sources.update(zip(new, toolchain.binaries(new, 90), strict=True))
        assert all(self.sources[source].cubin.startswith(b"\x7fELF") for source in sources)
        return super().load(sources)


def real_gpu():
    device = torch.device("cuda", torch.cuda.current_device())
    return find_gpus([device])[device]


def run(gpu, body, tensors, parallel, reduced=(), symbolic=False):
    """As `hand_kernels.run`. For a real GPU, the tensors' whole storages go there and back."""
    kernel, sizes = build(body, tensors, parallel, reduced, symbolic)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
    moved = {start: storage.to(device=gpu.device) for start, storage in storages.items()}
    starts = [x.untyped_storage().data_ptr() for x in tensors]
    addresses = [moved[start].data_ptr() + x.data_ptr() - start for x, start in zip(tensors, starts, strict=True)]
    Launcher(kernel, gpu)(*addresses, *sizes)
    for start, storage in storages.items():
        storage.copy_(moved[start])


class Transformer(nn.Module):
    """Two blocks of a language model, from tokens to their loss."""

    def __init__(self, words=50, width=32):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(words, width), nn.RMSNorm(width), nn.Linear(width, words)
        self.blocks = nn.Sequential(_Block(width), _Block(width))

    def forward(self, tokens):
        logits = self.head(self.norm(self.blocks(self.embed(tokens[:, :-1]))))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        positions = torch.arange(x.shape[1], device=x.device)
        scores = (query @ key.mT / 4).masked_fill(positions[:, None] < positions, -math.inf)
        x = x + (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        return x + self.mlp(x)

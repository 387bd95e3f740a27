"""Compile a function with one line, and see whether it paid off."""

import torch

import framejit


@framejit.jit
def swish_norm(x, weight):
    x = x * torch.sigmoid(x)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


x, weight = torch.randn(512, 1024), torch.randn(1024)
torch.testing.assert_close(swish_norm(x, weight), swish_norm.__wrapped__(x, weight))
print(framejit.bench(swish_norm, x, weight))
print(framejit.stats(swish_norm))

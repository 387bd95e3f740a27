"""The clipped gradient of each sample, summed, as differentially private training needs it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

import framejit

net = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))


def loss(parameters, x, label):
    return F.cross_entropy(functional_call(net, parameters, x), label)


@framejit.jit
def clipped_sum(parameters, xs, labels):
    gradients = vmap(grad(loss), in_dims=(None, 0, 0))(parameters, xs, labels)
    norms = sum(gradient.flatten(1).square().sum(1) for gradient in gradients.values()).sqrt()
    scale = (1 / norms).clamp(max=1)
    return {name: torch.einsum("b,b...->...", scale, gradient) for name, gradient in gradients.items()}


parameters = {name: parameter.detach() for name, parameter in net.named_parameters()}
arguments = parameters, torch.randn(64, 64), torch.randint(10, (64,))
torch.testing.assert_close(clipped_sum(*arguments), clipped_sum.__wrapped__(*arguments))
print(framejit.bench(clipped_sum, *arguments))
print(framejit.stats(clipped_sum))

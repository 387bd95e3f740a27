"""Jobs that differentiate inside the compiled function."""

import math

import torch
import torch.nn.functional as F
from torch import func, nn

from benchmarks.workloads.research.job import Job, mlp, train


def hmc(jit):
    X, y, q0 = torch.randn(500, 20), (torch.rand(500) < 0.5).float(), torch.zeros(20)

    def grad_u(q):
        q = q.detach().requires_grad_()
        u = F.binary_cross_entropy_with_logits(X @ q, y, reduction="sum") + 0.5 * q @ q
        return torch.autograd.grad(u, q)[0]

    def leapfrog(q):
        p = torch.randn_like(q)
        for _ in range(20):
            p = p - 0.005 * grad_u(q)
            q = q + 0.005 * p
        return q

    return Job(jit(leapfrog), [(q0,)])


def pinn(jit):
    net = mlp(2, 64, 64, 64, 1)

    def loss(x, t):
        x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
        u = net(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean()

    return train(jit, net, loss, [(torch.rand(2048, 1), torch.rand(2048, 1))])


def wgan_gp(jit):
    d = nn.Sequential(
        nn.Conv2d(3, 32, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(4096, 1),
    )

    def loss(real, fake):
        mix = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1)).requires_grad_()
        (g,) = torch.autograd.grad(d(mix).sum(), mix, create_graph=True)
        return d(fake).mean() - d(real).mean() + 10 * (g.flatten(1).norm(dim=1) - 1).square().mean()

    return train(jit, d, loss, [(torch.randn(32, 3, 32, 32), torch.randn(32, 3, 32, 32))])


def per_sample_grads(jit):
    net = mlp(64, 128, 128, 10)
    params = {k: v.detach() for k, v in net.named_parameters()}

    def loss(p, x, y):
        return F.cross_entropy(func.functional_call(net, p, (x[None],)), y[None])

    def dp_sgd(p, x, y):
        g = func.vmap(func.grad(loss), in_dims=(None, 0, 0))(p, x, y)
        scale = (1 / sum(v.flatten(1).square().sum(1) for v in g.values()).sqrt()).clamp(max=1)
        return [torch.einsum("b,b...->...", scale, v) for v in g.values()]

    data = params, torch.randn(64, 64), torch.randint(10, (64,))
    return Job(jit(dp_sgd), [data])


def jacobian(jit):
    def dynamics(s):
        q, v = s[:4], s[4:]
        return torch.cat([q + 0.01 * v, v + 0.01 * (-torch.sin(q) * torch.cos(q.roll(1)) - 0.1 * v * v.abs())])

    def linearise(states):
        return func.vmap(func.jacrev(dynamics))(states)

    s = torch.randn(256, 8)
    return Job(jit(linearise), [(s,)])

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import framejit

OPTIMISERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "fused sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1, fused=True),
    "foreach adam": lambda weights: optim.Adam(weights, 0.01, amsgrad=True, weight_decay=0.1, foreach=True),
    "fused adam": lambda weights: optim.Adam(weights, 0.01, amsgrad=True, weight_decay=0.1, maximize=True, fused=True),
    "adamw": lambda weights: optim.AdamW(weights, 0.01),
    "fused adamw": lambda weights: optim.AdamW(weights, 0.01, fused=True),
}


def train(wrap, make_optimiser, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    optimiser = make_optimiser(model.parameters())
    schedule = optim.lr_scheduler.ExponentialLR(optimiser, 0.9)

    @wrap
    def step(x, y):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()

    for _ in range(steps):
        step(torch.randn(6, 4), torch.randint(3, (6,)))
        schedule.step()
    return step, (model.state_dict(), optimiser.state_dict()["state"])


@pytest.mark.parametrize("name", OPTIMISERS)
def test_updates_become_kernels_whatever_the_learning_rate(name):
    step, actual = train(framejit.jit, OPTIMISERS[name], 6)
    assert_close(actual, train(lambda step: step, OPTIMISERS[name], 6)[1], atol=1e-5, rtol=1e-4)
    stats = framejit.stats(step)
    assert stats.recompiles <= 2
    assert stats.kernels
    assert not stats.fallbacks


def test_results_are_bitwise_repeatable():
    model, x = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.RMSNorm(96)), torch.randn(2000, 64)
    jitted = framejit.jit(model)
    first, *others = (torch.autograd.grad(jitted(x).sin().sum(), model.parameters()) for _ in range(4))
    assert_close(others, [first] * 3, atol=0, rtol=0)


def test_arithmetic_on_numbers_from_data_stays_in_the_graph():
    def step(x, count):
        return x * math.exp(1.0 / float(count.item())) + min(x.max().item(), 0.5)

    jitted, x = framejit.jit(step, fullgraph=True), torch.randn(5, requires_grad=True)
    for count in (2, 5):
        actual, expected = jitted(x, torch.tensor(count)), step(x, torch.tensor(count))
        assert "Compiled" in actual.grad_fn.name()
        assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (actual, expected)))


def test_checkpoint_around_a_jitted_block_whose_sizes_change():
    def gradients(block):
        torch.manual_seed(0)
        loss = sum(checkpoint(block, torch.randn(rows, 4), use_reentrant=False).sin().sum() for rows in (3, 5, 3, 7))
        return torch.autograd.grad(loss, block.parameters())

    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GELU(), nn.Linear(4, 4))
    assert_close(gradients(framejit.jit(block)), gradients(block))


def test_threads_compile_backwards_at_once():
    def gradients(width, wrap):
        model, x = models[width], torch.ones(3, width).cumsum(1)
        return torch.autograd.grad(wrap(model)(x).sum(), model.parameters())

    models = {width: nn.Sequential(nn.Linear(width, 9), nn.LayerNorm(9), nn.SiLU()) for width in range(2, 6)}
    widths = [*models, *models]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(gradients, widths, [framejit.jit] * 8))
    assert_close(actual, [gradients(width, lambda model: model) for width in widths], atol=1e-4, rtol=1e-4)

"""Generators, packed weights and sparse matrices stay inside the graph."""

import gc

import pytest
import torch
from torch import nn

import framejit
from tests.helpers.differential import assert_same, outcome, scenario

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def sample(x, generator):
    unused = torch.rand(2, generator=generator)  # noqa: F841
    noise = torch.randn(x.shape, generator=generator) - torch.randn(x.shape, generator=generator)
    filled = torch.empty_like(x.t()).uniform_(-1, 1, generator=generator)
    picks = torch.multinomial((x + noise).softmax(-1), 2, generator=generator)
    return filled, picks, torch.randperm(5, generator=generator), torch.rand(1)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_draws_from_a_generator(backend):
    jitted, seen = framejit.jit(sample, backend=backend, fullgraph=True), []
    for function in (sample, jitted):
        torch.manual_seed(0)
        generators = [torch.Generator().manual_seed(seed) for seed in range(2, 6)]
        seen.append([(function(torch.ones(g.initial_seed(), 20), g), g.get_state()) for g in generators])
    assert_same(*seen)
    assert framejit.stats(jitted).graphs == 2


@scenario
def test_a_draw_before_an_error_happens_once(wrap):
    generator = torch.Generator().manual_seed(1)
    pick = wrap(lambda index, generator: (torch.rand(4, generator=generator) + 1)[index])
    results = [outcome(pick, torch.tensor([index]), generator) for index in (1, 9, 2)]
    return results, pick(torch.tensor([0]), torch.default_generator)


@scenario
def test_a_gradient_belongs_to_its_draw(wrap):
    generator, x = torch.Generator().manual_seed(1), torch.ones(3, requires_grad=True)
    loss = wrap(lambda x: (x * x * torch.randn(3, generator=generator)).sum())(x)
    return loss, torch.autograd.grad(loss, x, create_graph=True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.recurrent(x)[0].tanh())


@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="this torch has no quantised kernels")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    ("make", "sizes"), [(Tagger, [2]), (lambda: nn.Sequential(nn.Linear(8, 4), nn.GELU()), range(2, 9))]
)
def test_dynamically_quantised_modules(make, sizes, dtype):
    model = torch.ao.quantization.quantize_dynamic(make().eval().requires_grad_(False), dtype=dtype)
    jitted = framejit.jit(model, fullgraph=True)
    for size in sizes:
        x = torch.randn(size, 3, 8)
        assert_same(jitted(x), model(x))
    assert framejit.stats(jitted).graphs == min(len(sizes), 2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_products_with_a_sparse_matrix(layout):
    def convolve(matrix, x):
        hidden = torch.sparse.mm(matrix, x @ weight).relu() / matrix.shape[0]
        return (
            hidden
            + matrix @ x
            + (matrix @ x[:, 0] - 2 * matrix.mv(x[:, 1]))[:, None]
            + torch.spmm(matrix, x) * matrix.size(1)
        )

    weight, jitted = torch.randn(4, 4, requires_grad=True), framejit.jit(convolve, fullgraph=True)
    for rows in range(3, 7):
        dense, x, seen = torch.randn(rows, rows + 2).relu(), torch.randn(rows + 2, 4, requires_grad=True), []
        for function in (convolve, jitted):
            result = function(dense.to_sparse(layout=layout), x)
            gc.collect(0)
            seen.append((result, torch.autograd.grad(result.square().sum(), (x, weight))))
        assert_same(*seen)
    assert framejit.stats(jitted).graphs == 2


def test_a_scaled_product_of_float8():
    def product(a, b, scale):
        narrow = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).t()
        return torch._scaled_mm(*narrow, scale, scale, out_dtype=torch.float32).relu()

    args, jitted = (torch.randn(16, 32), torch.randn(16, 32), torch.tensor(0.5)), framejit.jit(product, fullgraph=True)
    assert_same(jitted(*args), product(*args))
    assert framejit.stats(jitted).graphs == 1


def test_generators_that_are_made_inside():
    def draw(x, seed):
        first, second = torch.Generator().manual_seed(seed), torch.Generator(x.device)
        second.manual_seed(1)
        noise = [torch.randn(2, generator=generator) for generator in (first, second, first, torch.Generator())]
        return x + torch.stack(noise), first

    jitted = framejit.jit(draw, backend="aten", fullgraph=True)
    for seed in (0, 0, 5, 6):
        (actual, ours), (expected, eagers) = jitted(torch.ones(2), seed), draw(torch.ones(2), seed)
        assert torch.equal(actual, expected) and torch.equal(ours.get_state(), eagers.get_state())
    assert framejit.stats(jitted).graphs == 1


def test_a_generator_that_is_seeded_again_after_a_draw():
    def draw(x):
        generator = torch.Generator().manual_seed(3)
        return x + torch.rand(2, generator=generator), torch.rand(2, generator=generator.manual_seed(4))

    assert all(map(torch.equal, framejit.jit(draw, backend="aten")(torch.ones(2)), draw(torch.ones(2))))

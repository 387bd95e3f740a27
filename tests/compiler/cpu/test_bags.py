import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import Differential
from tests.helpers.hand_kernels import threads

OFFSETS = torch.tensor([0, 0, 3, 4, 4, 11])


@pytest.mark.parametrize(
    ("columns", "dtype", "options"),
    [
        (3, torch.float32, {"mode": "mean"}),
        (150, torch.float32, {"mode": "sum", "include_last_offset": True}),
        (16, torch.float64, {"mode": "mean", "padding_idx": 2, "include_last_offset": True}),
        (70, torch.float32, {"mode": "sum", "padding_idx": 1}),
    ],
)
def test_bags_and_their_gradients(columns, dtype, options):
    def bags(table, indices, offsets, factors):
        factors = factors if options["mode"] == "sum" else None
        return F.embedding_bag(indices, table, offsets, per_sample_weights=factors, **options).sin()

    framejit.reset()
    table = torch.nn.Parameter(torch.randn(7, columns, dtype=dtype))
    fast = framejit.jit(bags, fullgraph=True, dynamic=columns == 70)
    arguments = table, torch.arange(11) * 5 % 7, OFFSETS, torch.randn(11, dtype=dtype)
    results = [f(*arguments) for f in (fast, bags)]
    torch.testing.assert_close(*([result, *torch.autograd.grad(result.sum(), table)] for result in results))
    assert framejit.stats(fast).fallbacks == 0 and framejit.stats(fast).kernels


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_indices_past_the_last_offset(mode, dtype):
    run = Differential(lambda *tensors: torch.embedding_bag(*tensors, False, mode, False, None, True)[0], "native")
    run.check(torch.randn(7, 4, dtype=dtype), (torch.arange(14) % 7).int(), OFFSETS.int())
    assert run.stats.fallbacks == 0


def test_threads_share_bags_and_rows():
    module, indices = torch.nn.EmbeddingBag(300, 64), torch.randint(300, (100, 9))
    fast = framejit.jit(module)
    with threads(3):
        torch.testing.assert_close(
            *(torch.autograd.grad(f(indices).square().sum(), module.weight) for f in (fast, module))
        )
    assert framejit.stats(fast).fallbacks == 0 and framejit.stats(fast).graphs


def test_offsets_out_of_order_are_left_to_eager():
    run = Differential(lambda table, indices, offsets: F.embedding_bag(indices, table, offsets, mode="sum"), "native")
    for offsets in ([0, 2, 5], [0, 5, 2], [0, 2, 5]):
        run.check(torch.randn(7, 4, dtype=torch.float64), torch.arange(7), torch.tensor(offsets))
    assert (run.stats.graphs, run.stats.fallbacks) == (1, 0)


def test_bad_indices_and_offsets_raise_as_in_eager():
    run = Differential(lambda table, indices, offsets: F.embedding_bag(indices, table, offsets), backend="native")
    table, indices = torch.randn(7, 4), torch.arange(11) % 7
    run.check(table, indices, OFFSETS)
    one = F.one_hot(torch.tensor(7), 11)  # of several bad indices, eager's threads may report any
    for bad in [
        (indices + one * 10**12, OFFSETS),
        (indices - one, OFFSETS),
        (indices, OFFSETS + 1),
        (indices, OFFSETS * 9),
    ]:
        assert isinstance(run.check(table, *bad), RuntimeError | IndexError)
    assert (run.stats.graphs, run.stats.fallbacks) == (1, 0)

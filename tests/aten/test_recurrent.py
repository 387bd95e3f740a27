"""The recurrent modules and torch's scans run as loops of a program, for any length."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import framejit
from tests.helpers.differential import Differential, assert_same


def observe(function, module, *args):
    torch.manual_seed(0)
    module.zero_grad()
    args = copy.deepcopy(args)
    results = [x for x in torch.utils._pytree.tree_leaves(function(*args)) if x is not None]
    sum(x.sin().sum() for x in results if x.requires_grad).backward()
    tensors = [x for x in (*torch.utils._pytree.tree_leaves(args), *module.parameters()) if isinstance(x, torch.Tensor)]
    return results, [x.grad for x in tensors], torch.rand(1)


def sequence(*sizes):
    return torch.randn(sizes, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.3, batch_first=True),
        lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
        lambda: nn.GRU(3, 4, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_two_graphs_serve_all_lengths(make):
    module = make().double()
    jitted = framejit.jit(module, fullgraph=True)
    for length in (5, 7, 12):
        x = sequence(2, length, 3) if module.batch_first else sequence(length, 2, 3)
        assert_same(observe(jitted, module, x), observe(module, module, x))
    assert framejit.stats(jitted).graphs == 2
    assert set(framejit.report(jitted).fallbacks) <= {"bernoulli_"}


def test_a_given_state_without_a_batch():
    module = nn.LSTM(3, 4).double()
    args = sequence(6, 3), (sequence(1, 4), sequence(1, 4))
    assert_same(observe(framejit.jit(module, fullgraph=True), module, *args), observe(module, module, *args))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: nn.LSTM(3, 4, bidirectional=True), {"batch_first": True, "total_length": 6, "padding_value": -2.0}),
        (lambda: nn.GRU(3, 4, 2, dropout=0.3), {}),
    ],
)
def test_packed_sequences(make, options):
    module = make().double()

    def function(x, lengths):
        output, state = module(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(output, **options), state

    jitted = framejit.jit(function, fullgraph=True)
    for lengths in ([2, 5, 3], [1, 1, 4]):
        args = sequence(3, 5, 3), torch.tensor(lengths)
        assert_same(observe(jitted, module, *args), observe(function, module, *args))
    assert [kind for graph in framejit.report(jitted).graphs for kind, _ in graph.regions] == ["loop"]
    with pytest.raises(RuntimeError, match="greater than 0"):
        jitted(args[0], torch.tensor([2, 0, 3]))


def test_a_loss_over_as_many_steps_as_the_longest_sequence_has():
    def function(x, lengths, tags):
        scores = pad_packed_sequence(pack_padded_sequence(x, lengths))[0]
        return nn.functional.cross_entropy(scores.permute(1, 2, 0), tags)

    run, x, tags = Differential(function, "aten", fullgraph=True), torch.randn(4, 2, 3), torch.ones(2, 3).long()
    run.check(x, torch.tensor([3, 1]), tags)
    assert isinstance(run.check(x, torch.tensor([4, 1]), tags, new_graphs=0), RuntimeError)


def test_wrong_sizes_raise_eagers_error():
    weights = [torch.ones(12, 3), torch.ones(12, 5)]
    run = Differential(lambda x, h: torch.gru(x * 2, h, weights, False, 1, 0.0, False, False, False), "native")
    assert isinstance(run.check(torch.ones(5, 2, 3), torch.ones(1, 2, 4)), RuntimeError)


def with_scan(xs, w):
    def step(carry, x):
        h = torch.tanh(carry["h"] @ w + x)
        return {"h": h}, (h * 2, h.sum())

    return scan(step, {"h": torch.zeros_like(xs[0])}, xs, reverse=True)


def scanned_by_hand(xs, w):
    h, hs = torch.zeros_like(xs[0]), []
    for x in xs.flip(0):
        hs.insert(0, h := torch.tanh(h @ w + x))
    return h, torch.stack(hs) * 2, torch.stack(hs).sum((1, 2))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (with_scan, scanned_by_hand),
        (lambda xs, w: map_rows(lambda x, w: (x @ w).sin(), xs, w), lambda xs, w: (xs @ w).sin()),
        (
            lambda xs, w: associative_scan(torch.add, xs @ w, 0, combine_mode="generic"),
            lambda xs, w: (xs @ w).cumsum(0),
        ),
    ],
)
def test_scans_with_gradients_and_any_length(function, expected):
    jitted, nothing = framejit.jit(function, fullgraph=True), nn.Identity()
    for length in (70, 300, 9):
        args = sequence(length, 2, 3), (sequence(3, 3) / 4).detach().requires_grad_()
        torch.testing.assert_close(observe(jitted, nothing, *args), observe(expected, nothing, *args))
    assert [len(graph.regions) for graph in framejit.report(jitted).graphs] == [1, 1]


def test_the_gradient_of_a_while_loop():
    def function(x, w, loop=torch.while_loop):
        return loop(lambda h: h.abs().sum() > 0.01, lambda h: (torch.tanh(h @ w) / 4,), (x,))

    def by_hand(condition, body, carried):
        while condition(*carried):
            carried = body(*carried)
        return carried

    jitted, nothing, args = framejit.jit(function, fullgraph=True), nn.Identity(), (sequence(2, 3), sequence(3, 3))
    torch.testing.assert_close(
        observe(jitted, nothing, *args), observe(lambda *x: function(*x, by_hand), nothing, *args)
    )
    assert framejit.stats(jitted).kernels

"""Masks that framejit draws itself are eager's, and leave the generator where eager leaves it."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import framejit
from framejit.aten.run import _twister, random_fills

needs_the_gil = pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="ATen draws there")


@needs_the_gil
@pytest.mark.parametrize("probability", [0.0, 1e-3, 0.5, 0.9, 1.0])
@pytest.mark.parametrize("words_used", [0, 1, 2, 311, 622, 623, 624, 625])
def test_draws_match_from_any_place_in_the_stream(words_used, probability):
    ours, theirs = torch.Generator(), torch.Generator()
    for generator in (ours, theirs):
        torch.rand(words_used, generator=generator.manual_seed(words_used))
    for count in (1, 311, 312, 313, 5001, 1):
        mask = torch.empty(count, dtype=torch.bool)
        assert _twister.bernoulli(ours, mask, count, probability)
        assert torch.equal(mask, torch.empty_like(mask).bernoulli_(probability, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())


@needs_the_gil
def test_dropout_draws_its_own_masks():
    def noisy(x):
        return torch.randn(1), F.dropout(x.mT, 0.1), torch.randn(1), F.dropout(x[:, ::2], 0.6), torch.rand(3)

    x, fast = torch.randn(70, 90), framejit.jit(noisy, fullgraph=True)
    assert random_fills._agrees_with_aten()
    with torch.random.fork_rng(), mock.patch.object(_twister, "bernoulli", wraps=_twister.bernoulli) as drawing:
        actual = fast(x)
    torch.testing.assert_close(actual, noisy(x), check_stride=True)
    assert drawing.call_count == 2


def test_threads_never_share_draws():
    fast, x = framejit.jit(lambda x: F.dropout(x, 0.5)), torch.ones(4096)
    with ThreadPoolExecutor(4) as pool:
        masks = list(pool.map(lambda _: fast(x), range(200)))
    assert len(torch.stack(masks).unique(dim=0)) == 200

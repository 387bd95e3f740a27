"""A graph frees the old tensors of a growing cache as it goes, unless something else could notice."""

import contextlib
import sys
import weakref

import pytest
import torch

import framejit

LAYERS = range(6)


def step(cache, x, index):
    for layer in LAYERS:
        cache[layer] = torch.cat([cache[layer], x], 1)
        x = (cache[layer].sum(1, keepdim=True) / 1000).sin()
    return x[index]


def new_cache():
    generator = torch.Generator().manual_seed(0)
    return {layer: torch.randn(3, 300, 64, generator=generator) for layer in LAYERS}


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="nothing is lent without the GIL")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_old_memory_is_freed_before_the_effects(mode, dynamic):
    jitted, x, index = framejit.jit(step, fullgraph=True, dynamic=dynamic), torch.ones(3, 1, 64), torch.tensor([1])
    for _ in range(2):
        with mode():
            cache, expected, lengths = new_cache(), new_cache(), []
        weakref.finalize(cache[0].untyped_storage(), lambda: lengths.append(cache[0].shape[1]))  # noqa: B023
        torch.testing.assert_close((jitted(cache, x, index), cache), (step(expected, x, index), expected))
    assert lengths == [300]


@pytest.mark.parametrize("keep", [lambda tensor: tensor, lambda tensor: tensor[1:], torch.Tensor.detach])
def test_a_tensor_that_is_kept_stays_as_it_was(keep):
    jitted, cache = framejit.jit(step, fullgraph=True, dynamic=False), new_cache()
    jitted(new_cache(), torch.ones(3, 1, 64), torch.tensor([1]))
    kept = keep(cache[1])
    jitted(cache, torch.ones(3, 1, 64), torch.tensor([1]))
    cache[1].zero_()
    torch.testing.assert_close(kept, keep(new_cache()[1]), check_stride=True)
    torch.testing.assert_close(kept._base if kept._is_view() else kept, new_cache()[1], check_stride=True)


def test_a_failure_afterwards_is_replayed():
    jitted, cache, expected = framejit.jit(step, fullgraph=True), new_cache(), new_cache()
    jitted(new_cache(), torch.ones(3, 1, 64), torch.tensor([1]))
    for function, state in ((jitted, cache), (step, expected)):
        with pytest.raises(IndexError):
            function(state, torch.ones(3, 1, 64), torch.tensor([7]))
    torch.testing.assert_close(cache, expected, check_stride=True)


def test_a_tensor_that_is_returned_stays_as_it_was():
    def keeping(cache, x):
        return cache[0], cache[1][0], step(cache, x, 0)

    jitted = framejit.jit(keeping, fullgraph=True)
    for _ in range(2):
        actual, expected = (function(new_cache(), torch.ones(3, 1, 64)) for function in (jitted, keeping))
        torch.testing.assert_close(actual, expected, check_stride=True)

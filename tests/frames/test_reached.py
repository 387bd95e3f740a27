"""The functions that a jitted module's method calls in its loop."""

import pytest
import torch
from torch import nn

import framejit
from framejit.frames.reached import REPEATS

pytestmark = pytest.mark.usefixtures("fresh_state")
TRIPS = REPEATS + 8


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6).requires_grad_(False)

    def forward(self, x):
        return self.layer(x).tanh()

    def generate(self, x, helper, trips=TRIPS):
        for trip in range(trips):
            x = helper(self(x), trip)
        return x


def sharpen(scores, trip):
    return (scores * 2 + trip % 3).softmax(-1)


def run(helper, trips=TRIPS, calls=1, **options):
    """The jitted model and how many graphs its helpers have, after checking the result."""
    fast = framejit.jit(model := Sampler(), **options)
    for _ in range(calls):
        torch.manual_seed(0)
        actual = fast.generate(torch.ones(2, 6), helper, trips)
        torch.manual_seed(0)
        torch.testing.assert_close(actual, model.generate(torch.ones(2, 6), helper, trips))
    framejit.wait(fast)
    return fast, framejit.stats().graphs - framejit.stats(fast).graphs


def test_a_helper_is_compiled_once_it_has_been_repeated():
    assert run(sharpen, trips=REPEATS)[1] == 0
    fast, helper_graphs = run(sharpen)
    assert helper_graphs > 0
    assert (framejit.stats(fast).graphs, framejit.stats(fast).breaks) == (1, 0)
    with torch.profiler.profile() as profile:
        fast.generate(torch.ones(2, 6), sharpen, 2)
    assert not any("softmax" in event.name for event in profile.events() if event.name.startswith("aten::"))


def test_one_call_for_each_request_is_no_repeat():
    assert run(sharpen, trips=1, calls=TRIPS)[1] == 0


def breaks(scores, trip):
    return sharpen(scores, trip).numpy().sum() * scores


def draws(scores, trip):
    return (scores * 2 + torch.rand(6)).relu()


def writes(scores, trip):
    return scores.mul_(2).add_(1).relu_()


def is_small(scores, trip):
    return scores + 1


LAYER = nn.Linear(6, 6).requires_grad_(False)


def calls_a_module(scores, trip):
    return LAYER(scores * 2 + 1).relu()


@pytest.mark.parametrize("helper", [draws, writes, is_small, calls_a_module])
def test_other_helpers_stay_in_cpython(helper):
    fast, helper_graphs = run(helper)
    assert (helper_graphs, framejit.stats(fast).breaks) == (0, 0)


def test_the_callees_of_a_helper_that_breaks_are_helpers_too():
    fast, helper_graphs = run(breaks, fullgraph=True)
    assert helper_graphs > 0
    assert framejit.stats(fast).breaks == 0


def test_a_helper_is_not_told_that_it_is_compiled():
    assert run(lambda scores, trip: sharpen(scores, trip) + torch.compiler.is_compiling())[1] > 0


def test_a_helpers_error_is_eagers_and_reaches_the_method():
    def pick(scores, trip):
        return (scores * 2 + 1)[:, torch.arange(6) + trip // (TRIPS - 1)]

    fast = framejit.jit(Sampler())
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        fast.generate(torch.ones(2, 6), pick)
    assert framejit.stats().graphs > framejit.stats(fast).graphs


@pytest.mark.parametrize("on_miss", ["eager", "raise"])
def test_a_frozen_model_compiles_no_helper_and_raises_for_none(on_miss):
    fast, _ = run(sharpen, trips=2)
    framejit.set_on_miss(fast, on_miss)
    fast.generate(torch.ones(2, 6), sharpen)
    assert framejit.stats().graphs == 1


def test_wait_covers_a_helper_in_the_background():
    assert run(sharpen, on_miss="background")[1] > 0


def test_a_helper_that_keeps_changing_is_given_up_in_silence(recwarn):
    assert run(lambda scores, trip: sharpen(scores, 0) * len(f"{trip}a".upper()), trips=REPEATS + 40)[1] < 20
    assert not recwarn


def test_other_backends_get_only_the_modules():
    assert run(sharpen, backend="aten")[1] == 0

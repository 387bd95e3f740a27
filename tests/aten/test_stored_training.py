"""A graph with gradients comes whole from the disk cache, and is recorded only for a pass that needs it."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import framejit
from framejit.aten import pipeline
from framejit.aten.autograd import stages
from tests.helpers.differential import assert_same, outcome

grad = torch.autograd.grad


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", 0)


def classifier(x, weight, labels):
    hidden = F.dropout(F.layer_norm(x @ weight, (4,), weight[0]), 0.2).tanh()
    logits = (hidden @ weight.T).softmax(1) @ weight
    return F.cross_entropy(logits, labels), logits[:, 1:], hidden.exp()


def usual(results, inputs):
    (results[0] + results[1].square().sum()).backward()
    return [x.grad for x in inputs]


def penalised(results, inputs):
    (slope,) = grad(results[0], inputs[0], create_graph=True)
    return grad(slope.square().sum(), inputs), isinstance(outcome(grad, results[0], inputs)[1], RuntimeError)


UNUSUAL = {
    "some gradients": lambda results, inputs: grad(results[0], inputs[1]),
    "another layout": lambda results, inputs: grad(results[2], inputs, torch.randn(4, len(inputs[0])).T),
    "a second derivative": penalised,
    "batched": lambda results, inputs: grad(results[0], inputs, torch.ones(2), is_grads_batched=True),
}


def recordings(then, rows=(6,), around=contextlib.nullcontext, **options):
    """How often a fresh compile records the graph. It is checked against eager."""
    framejit.reset()
    jitted = framejit.jit(classifier, fullgraph=True, **options)
    with mock.patch.object(pipeline, "_Pipeline", wraps=pipeline._Pipeline) as recording:
        for count in rows:
            seen = []
            for callee in (classifier, jitted):
                torch.manual_seed(0)
                inputs = [torch.randn(count, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)]
                with around():
                    results = callee(*inputs, torch.arange(count) % 4)
                seen.append((results, then(results, inputs)))
            assert_same(seen[1], seen[0])
    assert framejit.stats(jitted).kernels
    return recording.call_count


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_records_nothing(dynamic):
    rows = (6, 9) if dynamic else (6,)
    assert [recordings(usual, rows, dynamic=dynamic) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_passes_record_the_graph_once(dynamic):
    recordings(usual, dynamic=dynamic)
    for then in UNUSUAL.values():
        assert recordings(then, (6, 7) if dynamic else (6, 6), dynamic=dynamic) == 1


@pytest.mark.parametrize("name", ["some gradients", "another layout"])
def test_the_passes_that_ran_are_the_ones_stored(name):
    assert [recordings(then) for then in (UNUSUAL[name], UNUSUAL[name], usual, penalised)] == [1, 0, 1, 1]


def test_the_graph_is_recorded_in_the_modes_of_its_forward():
    def only_math():
        return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)

    assert [recordings(then, around=only_math) for then in (usual, usual, penalised)] == [1, 0, 1]


def test_a_gradient_dtype_is_part_of_the_key():
    for dtype, total in ((torch.bfloat16, 1), (torch.float32, 2)):
        framejit.reset()
        weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        weight.grad_dtype = dtype
        framejit.jit(lambda w: sum(w * factor for factor in (1.0, -256.0, 1.0, 256.0)))(weight).sum().backward()
        assert (weight.grad.dtype, weight.grad[0].item()) == (dtype, total)

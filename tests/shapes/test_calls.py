"""Calls that are rewritten for examples, compared with eager through the whole JIT."""

import pytest
import torch
import torch.nn.functional as F

import framejit


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: F.dropout(x, p),
        lambda x, p: F.dropout(x.transpose(1, 2) * 2, p=p, inplace=True),
        lambda x, p: F.dropout(x, p, training=False) * 2,
        lambda x, p: torch.dropout(x, p, True),
        lambda x, keep: x * x.new_empty(2, 1, 1, 1).bernoulli_(keep) / keep,
        lambda x, spread: x + torch.empty_like(x).normal_(0, spread) * torch.empty_like(x).uniform_(-spread, spread),
        lambda x, eps: F.layer_norm(x.transpose(0, 1), (8,), x[0, 0, 0], x[0, 0, 1], eps),
        lambda x, scale: F.scaled_dot_product_attention(x, x, x, scale=scale, is_causal=True),
    ],
)
def test_a_changing_float_option_does_not_recompile_for_each_value(function):
    jitted = framejit.jit(function, fullgraph=True)
    x = torch.randn(2, 3, 5, 8, requires_grad=True)

    def outcome(call, value):
        torch.manual_seed(1)
        result = call(x, value)
        return result, result.stride(), torch.autograd.grad(result.square().sum(), x), torch.rand(1)

    for value in (0.1, 0.2, 0.35, 0.5, 0.75):
        torch.testing.assert_close(outcome(jitted, value), outcome(function, value), rtol=1e-4, atol=1e-4)
    assert framejit.stats(jitted).graphs <= 3


def test_dropouts_edge_cases_survive_a_symbolic_probability():
    jitted, x = framejit.jit(lambda x, p: F.dropout(x, p)), torch.ones(4)
    for p in (0.1, 0.2):
        jitted(x, p)
    assert jitted(x, 0.0) is x and not jitted(x, 1.0).any()
    with pytest.raises(ValueError, match="dropout probability"):
        jitted(x, 1.5)


def test_one_hot_checks_its_classes():
    jitted = framejit.jit(lambda classes: F.one_hot(classes, 4) + 1, fullgraph=True)
    assert jitted(torch.tensor([3, 0])).tolist() == [[1, 1, 1, 2], [2, 1, 1, 1]]
    for wrong, message in [(4, "smaller than num_classes"), (-1, "non-negative")]:
        with pytest.raises(RuntimeError, match=message):
            jitted(torch.tensor([wrong, 0]))


def test_bytes_are_resized_as_eager_rounds_them():
    def resize(image):
        return F.interpolate(image, scale_factor=1.7, mode="bilinear")

    fast, image = (
        framejit.jit(resize, dynamic=True, fullgraph=True),
        torch.randint(256, (2, 3, 9, 7), dtype=torch.uint8),
    )
    assert fast(image).equal(resize(image))

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import framejit
from framejit.aten.record.decompositions.table import decomposition_of
from tests.helpers.captured import check

TARGET = torch.tensor([[1, -100, 0], [3, 2, 2]])
FUNCTIONS = {
    "activations": lambda x, y: F.gelu(x, approximate="tanh") + F.leaky_relu(y, 0.2) * F.relu6(x * 4) + F.elu(y),
    "losses": lambda x, y: (
        F.cross_entropy(x[..., 0], TARGET, y.detach()[0, :, 0, 0].abs(), reduction="none"),
        F.binary_cross_entropy_with_logits(x * 30, y.detach().sigmoid(), pos_weight=torch.arange(4.0)),
        F.huber_loss(x, y),
    ),
    "optimiser": lambda x, y: (x.addcmul(y, y, value=0.1).addcdiv(x, y.abs() + 1), x.lerp(y, 0.9), x.lerp(y, y.sin())),
    "upsample": lambda x, y: F.interpolate(x, scale_factor=2) + F.interpolate(y, size=(6, 8)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_and_backward_become_kernels(name):
    inputs = [torch.randn(2, 4, 3, 4, requires_grad=True) for _ in range(2)]
    assert not check(FUNCTIONS[name], *inputs, backend="native", atol=1e-4, rtol=1e-4).fallbacks


def test_half_precision_is_rounded_once():
    inputs = [torch.randn(64, dtype=torch.bfloat16) for _ in range(3)]
    check(lambda x, y, z: (x.addcmul(y, z, value=0.3), x.lerp(y, 0.3)), *inputs, backend="native", atol=0, rtol=0)


def test_other_cases_are_left_to_aten():
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    record = check(lambda x: F.interpolate(x, scale_factor=1.5), x, backend="native")
    assert "aten.upsample_nearest2d_backward.default" in record.fallbacks


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_mask": torch.ones(5, 5).triu(1).bool()}),
        ({}, {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[3], [0], [5]])}),
    ],
)
def test_fused_encoder_layer(options, masks):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval(), torch.randn(3, 5, 16)

    def run(x):
        padding = masks.get("src_key_padding_mask")
        return layer(x, **masks), layer.self_attn(x, x, x, key_padding_mask=padding, need_weights=False)

    jitted = framejit.jit(run)
    with torch.no_grad():
        assert_close(jitted(x), run(x), equal_nan=True)
    assert framejit.stats(jitted).kernels
    assert not framejit.stats(jitted).fallbacks


def test_fused_rms_norm_backward():
    x, weight = torch.randn(5, 1, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    gradient = torch.randn(5, 1, 8)
    expected = torch.autograd.grad(F.rms_norm(x, (8,), weight, 0.0), (x, weight), gradient)
    decomposition = decomposition_of(torch.ops.aten._fused_rms_norm_backward.default)
    assert_close(decomposition(gradient, x, [8], x.square().mean(-1, True).rsqrt(), weight, [True, True]), expected)

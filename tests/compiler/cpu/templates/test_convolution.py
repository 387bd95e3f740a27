import math

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.schedules import generated
from tests.helpers.templates import check, check_gradients

# Images, weight, and options.
GEOMETRIES = {
    "1x1": ((2, 20, 13, 11), (7, 20, 1, 1), {}),
    "1x1 small images": ((5, 20, 3, 3), (7, 20, 1, 1), {}),
    "1x1 strided": ((2, 9, 14, 14), (6, 9, 1, 1), {"stride": 2}),
    "stem": ((1, 3, 45, 50), (10, 3, 7, 7), {"stride": 2, "padding": 3}),
    "uneven": ((2, 6, 12, 17), (11, 6, 2, 3), {"stride": (1, 3), "padding": (2, 0)}),
    "dilated": ((1, 130, 7, 7), (5, 130, 3, 3), {"dilation": 2, "padding": 2}),
    "grouped": ((2, 12, 9, 9), (6, 4, 3, 3), {"groups": 3, "padding": 1}),
    "winograd": ((3, 32, 7, 9), (35, 32, 3, 3), {"padding": 1}),
    "winograd in parts": ((9, 70, 13, 15), (131, 70, 3, 3), {"padding": (1, 2)}),
    "few pixels": ((2, 20, 2, 3), (40, 20, 3, 3), {"padding": 1}),
    "few pixels strided": ((2, 20, 5, 4), (40, 20, 3, 3), {"padding": 1, "stride": 2}),
    "few filters": ((2, 40, 12, 17), (3, 40, 3, 5), {"padding": 2, "dilation": (2, 1)}),
    "1d": ((2, 5, 300), (9, 5, 4), {"stride": 2, "padding": 1}),
    "wide stride": ((2, 2, 21, 90), (9, 2, 5, 19), {"stride": (2, 4), "padding": 1}),
    "3d": ((1, 3, 5, 6, 7), (4, 3, 3, 2, 3), {"padding": 1}),
}
DEPTHWISE = {
    "depthwise": ((2, 6, 11, 19), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    "depthwise strided": ((1, 4, 20, 21), (8, 1, 5, 5), {"groups": 4, "stride": 2, "padding": 2}),
    "depthwise bands": (
        (1, 2, 130, 61),
        (2, 1, 7, 4),
        {"groups": 2, "stride": (2, 1), "padding": 3, "dilation": (1, 2)},
    ),
    "depthwise long 1d": ((2, 5, 3001), (5, 1, 31), {"groups": 5, "padding": 15, "stride": 2}),
    "depthwise 1d": ((2, 5, 40), (5, 1, 4), {"groups": 5, "padding": 3}),
}


def case(name, dtype=torch.float32):
    images, weight, options = (GEOMETRIES | DEPTHWISE)[name]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(images) - 3]
    arguments = tuple(torch.randn(sizes).to(dtype) for sizes in (images, weight, weight[:1]))
    return (lambda x, w, b: convolve(x, w, b, **options)), arguments


@pytest.mark.parametrize("name", [*GEOMETRIES, "depthwise", "depthwise strided", "depthwise 1d"])
def test_values_and_gradients(name):
    check_gradients(*case(name))


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name):
    check(*case(name))


@pytest.mark.parametrize("name", ["stem", "winograd", "grouped", "wide stride"])
def test_other_vector_widths(name, isa):
    check_gradients(*case(name))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ["winograd", "depthwise"])
def test_dtypes(name, dtype, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "baseline")  # no processor's own half precision, which ATen would get
    check(*case(name, dtype))


@pytest.mark.parametrize("name", ["1x1", "uneven", "winograd", "depthwise", "few filters"])
def test_channels_last_keeps_eagers_strides(name):
    function, (images, weight, bias) = case(name)
    check(function, (*(x.contiguous(memory_format=torch.channels_last) for x in (images, weight)), bias))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (7, 1)])
def test_depthwise_along_the_channels(taps, stride):
    images = torch.randn(2, 9, 8, 19).permute(0, 3, 1, 2)
    weight = torch.randn(19, 1, taps, taps)
    check_gradients(lambda x, w: F.conv2d(x.relu(), w, None, stride, taps // 2, groups=19), (images, weight))


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "output_padding": 1}, {"stride": (2, 3), "padding": 2, "groups": 2}]
)
def test_transposed(options):
    check_gradients(
        lambda x, w: F.conv_transpose2d(x, w, **options), (torch.randn(2, 6, 5, 7), torch.randn(6, 3, 3, 4))
    )


def test_symbolic_batch_and_image_sizes():
    weight = torch.nn.Parameter(torch.randn(32, 144, 3, 3), requires_grad=False)
    calls = [(torch.randn(n, 144, h, w),) for n, h, w in [(2, 9, 7), (3, 3, 5), (2, 4, 250), (5, 14, 15)]]
    stats = check(lambda x: (F.conv2d(x, weight, padding=1), F.conv2d(x, weight, stride=2)), *calls, dynamic=None)
    assert stats.graphs < len(calls)


def test_winograd_is_as_accurate_as_eager():
    images, weight = torch.randn(1, 128, 14, 14), torch.randn(64, 128, 3, 3)
    exact = F.conv2d(images.double(), weight.double())
    ours = framejit.jit(lambda x, w: F.conv2d(x, w))(images, weight)
    assert (ours - exact).std() < 2 * (F.conv2d(images, weight) - exact).std()


def weight_gradient(images, upstream):
    sizes = (upstream.shape[1], images.shape[1], 3, 3)
    return torch.nn.grad.conv2d_weight(images, sizes, upstream, padding=1)


def test_winograd_keeps_infinities():
    function, (images, weight, bias) = case("winograd")
    images[1, 3, 4, 4], images[2, 0, 0, 8] = math.inf, math.nan
    check(function, (images, weight, bias))
    check(weight_gradient, (images, torch.rand(3, 35, 7, 9)))


def sparse(share, *sizes):
    return torch.rand(sizes) * (torch.rand(sizes) < share)


def assert_each_close(function, *arguments):
    """Each element to its own size, so that zeros are exact."""
    jitted = framejit.jit(function, fullgraph=True)
    expected = function(*(x.double() for x in arguments)).float()
    assert (expected == 0).any()
    torch.testing.assert_close(jitted(*arguments), expected, rtol=1e-3, atol=0)
    assert framejit.stats(jitted).fallbacks == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("filters", [slice(None), 5], ids=["too many to mend", "mended"])
def test_winograd_keeps_exact_zeros_and_small_results(filters, layout, isa):
    images, weight = sparse(0.02, 3, 16, 11, 21) ** 8, torch.rand(35, 16, 3, 3) + 0.1
    weight[filters] *= sparse(0.3, 35, 16, 3, 3)[filters]
    if filters == 5:
        images = (images > 0) * (torch.rand(images.shape) + 0.5)
    assert_each_close(lambda x, w: F.conv2d(x, w, padding=(1, 2)), images, weight.contiguous(memory_format=layout))


@pytest.mark.parametrize("channels", [slice(None), 5], ids=["too many to mend", "mended"])
def test_taps_that_meet_only_zeros_have_no_gradient(channels, isa):
    images = torch.rand(6, 24, 9, 21)
    images[:, channels, 1:] = 0
    assert_each_close(weight_gradient, images, torch.rand(6, 19, 9, 21))


def test_winograds_weight_gradient_is_as_accurate_as_eagers():
    images, upstream = torch.randn(16, 32, 32, 32).relu(), torch.randn(16, 32, 32, 32)
    exact = weight_gradient(images.double(), upstream.double())
    ours = framejit.jit(weight_gradient, fullgraph=True)(images, upstream)
    assert (ours - exact).std() < 2 * (weight_gradient(images, upstream) - exact).std()


def test_parts_of_a_weight_gradient_may_be_empty_at_other_sizes():
    sizes = [(8, 30, 31), (9, 33, 30), (2, 2, 3), (3, 5, 70)]
    calls = [(torch.randn(n, 32, h, w), torch.randn(n, 48, h, w)) for n, h, w in sizes]
    assert check(weight_gradient, *calls, dynamic=None).graphs < len(calls)


def test_batch_norm_residual_and_activation_are_fused():
    block = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8)).eval()
    block[1].running_mean.normal_()
    with torch.no_grad():
        stats = check(lambda x: torch.relu(block(x) + x), (torch.randn(2, 8, 10, 10),))
    assert stats.kernels <= 2  # the other one scales the statistics


@pytest.mark.parametrize(
    ("sides", "value", "copies"), [((1, 1, 2, 2), 0, 0), ((3, 3), 0, 0), ((0, 1, 0, 1), 0, 1), ((1, 1, 1, 1), 2, 1)]
)
def test_zeros_on_both_sides_become_the_convolutions_padding(sides, value, copies):
    compiled = generated(
        lambda x, weight: F.conv2d(F.pad(x, sides, value=value), weight, padding=(1, 0)),
        torch.randn(1, 4, 6, 7),
        torch.randn(16, 4, 3, 3),
    )
    assert len(compiled.kernels) == copies


def test_gradients_with_more_output_padding_than_stride():
    def function(x, weight):
        return F.conv_transpose2d(x, weight, stride=(3, 2), output_padding=(2, 3), dilation=4).square().sum()

    inputs = [torch.randn(sizes, requires_grad=True) for sizes in ((2, 2, 4, 4), (2, 2, 4, 5))]
    actual, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (framejit.jit(function), function))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

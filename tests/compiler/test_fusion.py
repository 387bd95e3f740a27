import pytest
import torch
import torch.nn.functional as F

from framejit.compiler.ir import Mode
from tests.helpers.schedules import Compiled, generated


def rms_norm(x, weight):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


ONE_KERNEL = {
    "masked softmax": lambda x, w: (x * 0.1).masked_fill(torch.ones(12, 24).triu(1) > 0, -torch.inf).softmax(-1),
    "residual and layer norm": lambda x, w: ((y := x + x.sin()), F.layer_norm(y, (24,), w, w)),
    "rms norm": rms_norm,
    "across reshapes": lambda x, w: ((y := x.exp()).flatten(0, 1).sum(1), y.flatten() + 1),
    "siblings": lambda x, w: (x.amax(-1), x.mean(-1), x.relu()),
    "rotary": lambda x, w: x * w + torch.cat([-x[..., 12:], x[..., :12]], -1) * w,
    "interleaved": lambda x, w: torch.stack([x * w, x.cos()], -1),
    "scan": lambda x, w: (x * w).cumsum(-1) * x,
    "per channel": lambda x, w: (x - x.mean((0, 2), keepdim=True)).relu(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_temporaries(name, dynamic):
    x = torch.randn(5, 12, 24)
    compiled = generated(ONE_KERNEL[name], x, torch.randn(24), dynamic=dynamic)
    assert len(compiled.kernels) == 1
    assert compiled.schedules[0].arena_bytes == 0


def test_contiguous_dims_merge_whatever_their_order():
    (kernel,) = generated(lambda x: x.sin() + x, torch.randn(3, 4, 5).permute(2, 0, 1)).kernels
    assert [variable.size for variable in kernel.parallel] == [60]


def test_a_result_that_is_read_elsewhere_is_not_passed_on():
    def smooth(x):
        y = x.exp()
        return y + y.T, y - y.sum(0)

    assert len(generated(smooth, torch.randn(20, 20)).kernels) > 1


def test_cross_entropy_stores_no_probabilities():
    compiled = generated(F.cross_entropy, torch.randn(16, 1000), torch.randint(1000, (16,)))
    assert compiled.schedules[0].arena_bytes < 1000


def test_consumers_become_the_epilogue():
    def block(x, up, gate, bias):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up, bias), up.T) + x

    compiled = generated(block, torch.randn(2, 5, 16), *torch.randn(2, 32, 16) / 4, torch.randn(32))
    assert compiled.kernels == []


def test_channels_last_is_restored_only_at_the_end():
    def residual(x, weight):
        for _ in range(3):
            x = (F.conv2d(x, weight, padding=1) + x).relu()
        return x

    x = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    assert len(generated(residual, x, torch.randn(8, 8, 3, 3) / 9).kernels) <= 2


@pytest.mark.parametrize("norm", [lambda x, w: F.layer_norm(x, w.shape, w, w * 2), rms_norm])
@pytest.mark.parametrize("shape", [(64, 48), (1, 64, 48), (64, 1, 48)])
def test_norm_backward_is_one_pass(norm, shape):
    x, weight, gradient = (
        torch.randn(shape, requires_grad=True),
        torch.randn(48, requires_grad=True),
        torch.randn(shape),
    )
    compiled = Compiled(norm)
    result = compiled(x, weight)
    compiled.schedules.clear()
    with compiled.watching():
        actual = torch.autograd.grad(result, (x, weight), gradient)
    torch.testing.assert_close(actual, torch.autograd.grad(norm(x, weight), (x, weight), gradient))
    (kernel,) = [kernel for kernel in compiled.kernels if len(kernel.parallel + kernel.reduced) > 1]
    assert {store.mode for store in kernel.stores} == {Mode.SET, Mode.COLUMN_SUM}


def test_equal_work_is_done_once():
    compiled = generated(lambda x, y: [row * y.cos() for row in x], torch.randn(3, 5, 8), torch.randn(8))
    assert sum(value.op == "cos" for kernel in compiled.kernels for value in kernel.values) == 1


def test_steps_of_a_loop_share_a_kernel():
    def recur(xs, h):
        for x in xs:
            h = (h + x).softmax(0).T
        return h

    compiled = generated(recur, torch.randn(12, 8, 8), torch.randn(8, 8))
    assert len(compiled.kernels) >= 12
    assert len(set(compiled.kernels)) <= 5


def test_flat_kernels_share_code_whatever_their_length():
    compiled = generated(lambda *xs: [x.sqrt() + 1 for x in xs], torch.rand(5), torch.rand(70), torch.rand(3, 3))
    assert (len(compiled.kernels), len(set(compiled.kernels))) == (3, 1)


def test_a_long_chain_is_cut_and_nothing_is_recomputed():
    def oscillate(position, velocity):
        for _ in (None,) * 400:  # a loop over a range would stay a loop
            velocity = 0.998 * velocity - 0.01 * position.sin()
            position = position + 0.01 * velocity
        return position, velocity

    compiled = generated(oscillate, torch.rand(8), torch.zeros(8), rtol=1e-4, atol=1e-4)
    assert sum(value.op == "sin" for kernel in compiled.kernels for value in kernel.values) == 400
    assert len(set(compiled.kernels)) <= 6

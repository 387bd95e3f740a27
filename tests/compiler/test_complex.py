import math

import pytest
import torch

import framejit
from tests.helpers.schedules import Compiled, generated

SPECIAL = torch.tensor([0, -0.0, 0.6, -0.8, 1, 3, 89, -104, 1e-30, 1e30, math.inf, -math.inf, math.nan])


def numbers(*sizes, dtype=torch.complex64):
    return torch.randn(sizes, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_special_values_spread_as_in_eager(dtype):
    def functions(z):
        results = z.exp(), z.log(), z + z.flip(0), z * z.flip(0), -z.conj(), z.abs() + 0j, z.angle() + 0j
        return [torch.view_as_real(result) * 1 for result in results]

    generated(
        functions, torch.complex(*torch.meshgrid(SPECIAL, SPECIAL, indexing="ij")).to(dtype), rtol=2e-6, atol=1e-7
    )


def test_division_neither_overflows_nor_hides_zeros():
    z = torch.tensor([1e30 + 2e30j, 1e-30 - 1e-30j, 3j, 0, 2])
    generated(lambda z: [torch.view_as_real(w) * 1 for w in (z / (z * 1j), (1 + 2j) / z, z.sgn())], z)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_chain_is_one_kernel(dynamic):
    def chain(z, w, x):
        return z * torch.exp(-0.01j * (x + z.abs() ** 2)) - torch.sub(w, 2 - z**2, alpha=0.5j) / w.conj()

    compiled = generated(chain, numbers(9, 21), numbers(9, 21), torch.randn(21), dynamic=dynamic)
    assert len(compiled.kernels) <= 3


def test_layouts_views_and_mixed_dtypes():
    def mixed(z, wide, x):
        y = torch.polar(x.abs(), x).T[1:, ::2] * z[:, None, 2].T[0, :6, None] + wide[0]
        picked = torch.where(x > 0, z, x).roll(2, 1)[torch.tensor([3, 0])]
        return y, y.imag, (z * 2).reshape(-1)[5:], picked, z.sum(0), (z * x).mean(), z == z.flip(1), x.to(wide.dtype)

    generated(mixed, numbers(7, 8)[:, :7].T, numbers(3, dtype=torch.complex128), torch.randn(7, 7))


def test_rotary_embedding_needs_no_complex_memory():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)

    assert len(generated(rotate, torch.randn(2, 9, 3, 32).bfloat16(), numbers(9, 16)).kernels) == 1


def test_ffts_and_writes_call_aten_between_kernels():
    def evolve(z, x):
        shared = z * torch.exp(1j * x)
        z[1] += shared[0]
        return torch.fft.ifft(torch.fft.fft(shared) * shared.conj()), shared, shared.real * 2

    assert Compiled(evolve).check(numbers(4, 16), torch.randn(16)).kernels


def test_gradients():
    def loss(z, x):
        w = (z * torch.exp(1j * x) / (z + 3)).conj() + torch.complex(x, x * x)
        return (w.abs() + w.angle() * w.real).sum()

    leaves = numbers(5, 12).requires_grad_(), torch.randn(12, requires_grad=True)
    jitted = framejit.jit(loss, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves), leaves) for f in (jitted, loss)), rtol=1e-4, atol=1e-4)
    assert (framejit.stats(jitted).kernels > 0, framejit.stats(jitted).fallbacks) == (True, 0)


def test_a_long_loop_carries_complex_state():
    def iterate(c):
        z = torch.zeros_like(c)
        for _ in range(1500):
            z = z * z + c
        return z

    torch.testing.assert_close(framejit.jit(iterate)(c := numbers(40) * 0.05), iterate(c))


@pytest.mark.parametrize("dynamic", [False, True])
def test_joins_and_writes_to_slices(dynamic):
    def rearrange(z, w):
        result = torch.cat([z * 2, w], 1)
        result[1:, 2:5] = w[1:, :3] * 1j
        result[:, -4:] = w[:, :1]
        return torch.nn.functional.pad(result, (-1, 3, 1, 0)), torch.stack([z, z.conj()], -1)

    generated(rearrange, numbers(5, 7), numbers(11, 5).T, dynamic=dynamic)


def test_scattered_matrices_are_gathered_in_one_kernel():
    compiled = Compiled(lambda z, w: torch.einsum("bix,iox->box", z, w)).check(numbers(3, 4, 5), numbers(4, 6, 5))
    assert compiled.fallbacks == ["aten.bmm.default"] and compiled.kernels

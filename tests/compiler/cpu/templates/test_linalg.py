import math

import pytest
import torch
from torch import linalg

import framejit
from tests.helpers.schedules import Compiled, generated
from tests.helpers.templates import check, check_gradients

SHAPES = [((), 1, 1), ((), 2, 4), ((), 16, 21), ((2,), 3, 1), ((3, 7), 4, 2), ((19,), 9, 11)]


def matrices(batch, size, dtype=torch.float32):
    """Well conditioned, but in need of pivots."""
    rotation = linalg.qr(torch.randn(*batch, size, size, dtype=dtype)).Q
    return (rotation * (1 + torch.rand(*batch, 1, size, dtype=dtype))).contiguous()


@pytest.mark.parametrize(("batch", "size", "columns"), SHAPES)
def test_solves_and_their_gradients(batch, size, columns):
    def solves(a, b):
        lower = linalg.cholesky(a @ a.mT)
        x = linalg.solve(a, b) + a.inverse() @ b + linalg.solve(a, b.mT, left=False).mT
        x = x + linalg.solve(a, b[..., 0]).unsqueeze(-1) + torch.cholesky_solve(b, lower)
        return x + linalg.solve_triangular(lower.mT, b.mT, upper=True, left=False, unitriangular=True).mT

    check_gradients(solves, (matrices(batch, size), torch.randn(*batch, size, columns)))


@pytest.mark.parametrize(("batch", "size"), [((), 1), ((), 5), ((11,), 3), ((2, 3), 16)])
def test_factors_have_eagers_layout(batch, size, isa):
    def factors(a, square):
        return (
            a.det(),
            *a.mT.slogdet(),
            *linalg.inv_ex(a),
            *linalg.cholesky_ex(square, upper=True),
            linalg.cholesky(square),
        )

    a = matrices(batch, size, torch.float64)
    check(lambda a, square: [x.double() for x in factors(a, square)], (a, a @ a.mT + 0.01 * a.triu(1)))


def test_gradients_of_determinants():
    a = matrices((5,), 4)
    for function in (lambda a: a.det() + a.mT.det(), lambda a: a.logdet().nan_to_num() + a.mT.slogdet()[1]):
        results = [torch.autograd.grad(f(a.requires_grad_()).sum(), a) for f in (framejit.jit(function), function)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_broadcasting_and_a_symbolic_batch():
    calls = [(matrices((count, 1), 3), torch.randn(2, 3, 5)) for count in (4, 9, 40)]
    assert check(lambda a, b: linalg.solve(a, b), *calls, dynamic=None).graphs == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2, 3, 6])
def test_the_same_matrices_are_singular_as_in_eager(size, dtype):
    """For many of these, rounding decides."""
    a = torch.randint(-9, 10, (500, size, size)).to(dtype)
    a[:400, -1] = 2 * a[:400, 0] + a[:400, -2]
    a[400:410, 1, 0], a[410:420, 0, 1] = math.nan, math.inf

    def errors(a, square):
        halves = (linalg.cholesky_ex(square, upper=upper).info for upper in (False, True))
        return linalg.inv_ex(a).info, a.det() == 0, *halves

    generated(errors, a, a @ a.mT)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a[0])])
def test_a_singular_matrix_raises_eagers_error(function):
    compiled, a = Compiled(lambda a: function(a) * 2), torch.eye(3).repeat(5, 1, 1)
    assert not compiled.check(a).fallbacks
    a[3, 1, 1] = 0
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 3"):
        compiled(a)


def test_larger_matrices_call_aten():
    assert Compiled(lambda a: a.det()).check(matrices((), 17)).fallbacks == ["aten._linalg_det.default"]

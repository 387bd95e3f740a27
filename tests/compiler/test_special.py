import math

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.schedules import Compiled, generated
from tests.helpers.templates import check_gradients

SPECIAL = [0, 1e-40, 1e-20, 1e-5, 0.5, 1 - 2**-24, 1, 1.5, 2, 3, 7, 100, 1e10, 1e30, math.inf, math.nan]
UNARY = {
    **{name: getattr(torch.special, name) for name in ("gammaln", "digamma", "erfinv", "erfcx", "log_ndtr", "entr")},
    "trigamma": lambda x: x.abs().polygamma(1),
    "others": lambda x: torch.stack([x.signbit(), x.angle(), F.softshrink(x, 0.3)]),
}
BINARY = [torch.hypot, torch.logaddexp, torch.logaddexp2, torch.special.xlog1py]
TOLERANCES = {torch.float32: {"rtol": 3e-6, "atol": 2e-6}, torch.float64: {"rtol": 1e-14, "atol": 1e-14}}


def arguments(dtype, count):
    special = torch.tensor([*SPECIAL, *(-float(x) for x in SPECIAL)], dtype=torch.float64)
    return torch.cat([special, *(torch.randn(count, dtype=torch.float64) * scale for scale in (0.4, 3, 20))]).to(dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_argument(name, dtype):
    function, x = UNARY[name], arguments(dtype, 3000)
    compiled, tolerance = Compiled(lambda x: function(x)), TOLERANCES[dtype]
    if name in ("digamma", "erfcx", "log_ndtr") and dtype == torch.float64:
        tolerance = {"rtol": 1e-10, "atol": 1e-12}  # the reference loses digits near poles and in tails
    torch.testing.assert_close(compiled(x), function(x.double()).to(dtype), equal_nan=True, **tolerance)
    assert (compiled.kernels and not compiled.fallbacks) or (name, dtype) == ("erfinv", torch.float64)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_functions_of_two_arguments(dtype):
    x = arguments(dtype, 10)
    generated(lambda x: [function(x, x[:, None]) for function in BINARY], x, **TOLERANCES[dtype])


def test_exact_values():
    x = torch.tensor([1.0, 2.0])
    generated(
        lambda x: (x.lgamma(), (x * 3e30).hypot(x * 4e30) > 0, (x * 5).hypot(x * 12), (x * 0).erfinv()),
        x,
        rtol=0,
        atol=0,
    )


def test_gradients():
    check_gradients(
        lambda x: x.lgamma() + x.digamma() + (x / 9).erfinv() + x.logaddexp(x * x), (torch.rand(50) * 8 + 0.1,)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("length", [1, 2, 7, 8, 300])
def test_searching(length, dtype):
    def search(rows, x):
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows[0], x, side="right"),
            torch.bucketize(x, rows[1], out_int32=True),
        )

    rows, x = torch.randint(20, (3, length)).sort().values.to(dtype), torch.randint(-2, 44, (3, 50)) / 2
    rows[2] = rows[2].flip(0)
    x[:, 0] = math.nan
    generated(search, rows, x)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin"])
def test_scatter_reduce(how, include_self):
    rows, columns = torch.randint(9, (40, 1)).expand(40, 19), torch.randint(15, (12, 19))

    def scatter(x, source):
        options = {"reduce": how, "include_self": include_self}
        return x.scatter_reduce(0, rows, source, **options) + x.scatter_reduce(1, columns, source[:12], **options)

    x, source = torch.randn(12, 19), torch.randn(40, 19).round()
    check_gradients(scatter, (x, source))
    source[3, 4] = math.nan
    generated(scatter, x, source)


def test_masks_with_one_value_for_all():
    def put(x, mask, row):
        y, z = x.clone(), x.clone()
        y[:, mask[0]], z[mask] = row, 2
        return y, z, x.index_put([mask], row, accumulate=True)

    generated(put, torch.randn(4, 5, 3), torch.rand(4, 5) < 0.5, torch.randn(3))


@pytest.mark.parametrize("rows", [6, 40])
@pytest.mark.parametrize("order", [1, 2])
def test_distances(rows, order):
    check_gradients(lambda a, b: torch.cdist(a, b, order), (torch.randn(2, rows, 11), torch.randn(9, 11)))


def test_the_distance_of_a_point_to_itself_has_no_gradient():
    check_gradients(lambda a: torch.cdist(a, a), (torch.randn(7, 3),))


def test_one_hot_checks_its_classes():
    compiled = generated(lambda x: F.one_hot(x, 7) * 2.0, torch.randint(7, (5, 3)))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(torch.full((5, 3), 7))


def test_multinomial_draws_as_eager_does():
    def draw(weights):
        return torch.multinomial(weights, 1), torch.multinomial(weights[0], 1, True), torch.rand(2)

    jitted, weights = framejit.jit(draw, fullgraph=True), torch.rand(50, 300) * (torch.rand(50, 300) < 0.5)
    results = [(torch.manual_seed(1), function(weights))[1] for function in (jitted, draw)]
    torch.testing.assert_close(*results)
    assert "aten.multinomial.default" not in framejit.report(jitted).graphs[0].fallbacks
    for bad in (-1, math.nan, math.inf, 0):
        weights[7] = bad
        state = torch.get_rng_state()
        with pytest.raises(RuntimeError, match=r"probabilit"):
            jitted(weights)
        assert torch.equal(state, torch.get_rng_state())

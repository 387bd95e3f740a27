"""Compares a jitted function with eager and checks that nothing was left to ATen."""

import torch

import framejit
from tests.helpers.tolerances import TOLERANCES


def assert_matches(actual, expected):
    """Errors are measured against the largest element, as those of long sums must be."""
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair)
        return
    finite = expected[expected.isfinite()]
    scale = max(float(finite.detach().abs().max()) if finite.numel() else 0, 0.1)
    tolerance = TOLERANCES[expected.dtype] * scale
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True, check_stride=True)


def check(function, *calls, dynamic=False, fallbacks=0):
    """Each call is a tuple of arguments. Gives the jitted function's statistics."""
    framejit.reset()
    jitted = framejit.jit(function, fullgraph=True, dynamic=dynamic)
    for arguments in calls:
        assert_matches(jitted(*arguments), function(*arguments))
    stats = framejit.stats(jitted)
    assert stats.kernels > 0
    assert stats.fallbacks == fallbacks
    return stats


def check_gradients(function, arguments, fallbacks=0):
    framejit.reset()
    jitted, results = framejit.jit(function, fullgraph=True), []
    for contender in (jitted, function):
        leaves = [argument.detach().requires_grad_() for argument in arguments]
        output = contender(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append((output, *torch.autograd.grad(output, leaves, upstream)))
    assert_matches(*results)
    stats = framejit.stats(jitted)
    assert stats.kernels >= 2
    assert stats.fallbacks == fallbacks


def laid_out(layout, *sizes, dtype=torch.float32):
    """Random matrices that are row-major (r), column-major (c) or strided both ways (s)."""
    *batch, rows, columns = sizes
    if layout == "s":
        return torch.randn(*batch, 2 * rows, 3 * columns).to(dtype)[..., ::2, ::3]
    return torch.randn(sizes).to(dtype) if layout == "r" else torch.randn(*batch, columns, rows).to(dtype).mT

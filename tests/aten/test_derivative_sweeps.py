"""Quick slices of the sweeps over derivatives."""

import warnings

import pytest

import framejit
from conformance import nestings


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 6, 7, 164, 267])
def test_a_random_nesting_matches_eager(seed):
    framejit.reset()
    assert nestings.check(seed, "native" if seed % 3 == 0 else "aten") is not False


@pytest.mark.parametrize("name", ["cumprod", "nn.functional.layer_norm", "linalg.solve"])
def test_an_operator_under_each_transform(name):
    pytest.importorskip("expecttest")
    with warnings.catch_warnings(action="ignore"):
        from conformance import derivatives, operators

    op = next(op for op in operators.common_methods_invocations.op_db if op.name == name)
    for transform in derivatives.TRANSFORMS:
        assert derivatives.check(op, derivatives.samples_of(op, 1)[0], transform, backend="aten") == ""

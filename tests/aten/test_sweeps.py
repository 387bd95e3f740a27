"""A seeded slice of the sweeps about gradients."""

import pytest
import torch

from conformance import aliasing, gradients, operators

NAMES = ("max", "prod", "std_mean", "nn.functional.elu", "nn.functional.hardswish", "nn.functional.layer_norm")


@pytest.mark.parametrize("seed", [0, 2, 3, 102, 423])
def test_views_and_writes_under_autograd(seed):
    assert aliasing.compare(seed, "native") == aliasing.SAME


@pytest.mark.filterwarnings("ignore")
def test_gradients_with_extreme_values_and_unused_results():
    chosen = [op for op in operators.common_methods_invocations.op_db if op.name in NAMES]
    trials = [name for name, trial in gradients.TRIALS.items() if not trial.twice]
    samples, compiled, wrong = gradients.sweep(chosen, torch.float32, 1, trials)
    assert wrong == {}
    assert compiled == samples.keys()

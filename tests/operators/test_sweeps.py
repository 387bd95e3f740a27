"""Quick slices of the sweeps over PyTorch's OpInfo samples, and operators whose C++ cannot run on examples."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import framejit
from tests.helpers.differential import Differential, traces_whole

REFUSING = ["mvlgamma", "gather", "cholesky", "remainder", "histc"]


def sweep(*arguments):
    """In a process of its own, since importing torch's samples changes some of its settings."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_write_happens_once_when_the_next_operator_refuses_its_data():
    assert "'refused'" in sweep("conformance.bad_data", "--samples", "1", "--only", *REFUSING)


def test_a_counter_goes_up_once_before_a_failed_quantisation():
    def quantise(calls, x, zero_points):
        calls.add_(1)
        return torch.fake_quantize_per_channel_affine(x * calls, torch.ones(2), zero_points, 0, 0, 255)

    run = Differential(quantise, backend="native")
    results = [run.check(torch.zeros(()), torch.ones(2, 3), torch.full((2,), n, dtype=torch.int32)) for n in (0, 999)]
    assert isinstance(results[1], RuntimeError)


@pytest.mark.parametrize("activate", [torch.nn.functional.leaky_relu_, torch.nn.functional.elu_])
def test_a_symbolic_slope_is_still_checked(activate):
    def gradient(function, slope):
        x = torch.tensor([-1.0, 1.0], requires_grad=True)
        return torch.autograd.grad(function(x, slope).sum(), x)

    run = Differential(lambda x, slope: activate(x * 2, slope), backend="native")
    for slope in (0.5, 0.25, 0.125):
        torch.testing.assert_close(gradient(run.jitted, slope), gradient(run.function, slope))
    assert run.stats.graphs == 2
    with pytest.raises(RuntimeError, match="negative slope"):
        gradient(run.jitted, -0.5)


def test_a_symbolic_factor_must_still_fit():
    run = Differential(lambda x, factor: torch.addcmul(x, x, x, value=factor), backend="native")
    results = [
        run.check(torch.ones(3), factor, new_graphs=new) for factor, new in ((2.5, 1), (3.5, 1), (-4.5, 0), (1e300, 0))
    ]
    assert isinstance(results[-1], RuntimeError)


def test_a_factor_from_data_must_fit_too():
    run = Differential(lambda x, factor: x.add_(1).addcmul_(x, x, value=factor.item()), backend="native")
    results = [run.check(torch.ones(3), torch.tensor(factor, dtype=torch.float64)) for factor in (2, torch.inf, -1e300)]
    assert [isinstance(result, RuntimeError) for result in results] == [False, False, True] and run.stats.graphs == 1


@pytest.mark.parametrize("other", [torch.ones(3, 4), torch.ones(4), torch.arange(12).view(3, 4)])
def test_whole_tensors_are_compared_in_the_graph(other):
    def compare(x, y):
        return torch.equal(x, y), x.allclose(y.float() + 1e-3, atol=0.01), x + 1

    framejit.reset()
    traces_whole(compare, torch.ones(3, 4), other, backend="native")


@pytest.mark.parametrize("sizes", [(9,), (1, 9), (3, 9)])
def test_covariance(sizes):
    framejit.reset()
    traces_whole(lambda x: (x.cov(correction=2), torch.corrcoef(x)), torch.randn(sizes), backend="native")


@pytest.mark.parametrize("dim", [None, 1, -1])
def test_runs_of_equal_slices_have_eagers_layout(dim):
    framejit.reset()
    traces_whole(
        lambda x: x.unique_consecutive(True, True, dim), torch.arange(60.0).view(3, 4, 5) // 2, backend="native"
    )
    traces_whole(lambda x: x.unique(True, True, True, dim), torch.arange(60.0).view(3, 4, 5) // 2, backend="native")


def test_one_hot_counts_its_classes_in_the_graph():
    run = Differential(lambda x: torch.nn.functional.one_hot(x) * 2, backend="native", fullgraph=True)
    results = [run.check(torch.tensor(labels), new_graphs=int(labels[0] == 3)) for labels in ([3, 1], [0, 9], [1, -1])]
    assert [type(result) for result in results] == [torch.Tensor, torch.Tensor, RuntimeError]
    assert run.jitted(torch.tensor([0, 0])).tolist() == [[2], [2]]


def test_an_explicit_storage_offset_counts_from_the_storage():
    run, x = Differential(lambda x: x.as_strided((2, 2), (1, 2), 3) * 2, backend="native"), torch.arange(20.0)
    run.check(x[:10], new_graphs=1)
    assert not run.stats.breaks
    assert torch.equal(run.jitted(x[2:12]), run.function(x[2:12]))

"""Each public function in the modules beside this one takes `jit` and returns what a user could observe."""

import importlib
import inspect
from collections.abc import Mapping

import pytest
import torch

import framejit
from tests.helpers.tolerances import TOLERANCES

MODULES = (
    "modules_and_autograd",
    "mutation_and_aliasing",
    "numerics",
    "python_semantics",
    "real_work",
    "special_features",
    "stress",
)
# These call nothing, or only what must run in CPython.
WITHOUT_GRAPH = {
    "empty_container_module_is_falsy",
    "module_keeps_truth_length_and_indexing",
    "returned_generator_stays_lazy",
}


def jobs():
    for name in MODULES:
        module = importlib.import_module(f"tests.jobs.{name}")
        for job in vars(module).values():
            if inspect.isfunction(job) and job.__module__ == module.__name__ and not job.__name__.startswith("_"):
                yield pytest.param(job, id=job.__name__)


def compare(actual, expected, where="result"):
    if isinstance(expected, torch.Tensor):
        tolerance = TOLERANCES.get(expected.dtype, 0)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=min(tolerance, 1e-3),
            equal_nan=True,
            msg=lambda text: f"{where}: {text}",
        )
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), where
        for key in expected:
            compare(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            compare(*pair, f"{where}[{index}]")
    else:
        assert repr(actual) == repr(expected), where


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", list(jobs()))
def test_job_is_the_same_when_jitted(job):
    framejit.reset()
    expected = job(lambda target: target)
    torch.manual_seed(0)
    compare(job(framejit.jit), expected)
    assert (framejit.stats().graphs > 0) == (job.__name__ not in WITHOUT_GRAPH)

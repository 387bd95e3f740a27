"""A graph that was compiled before is loaded whole, and only if nothing that shaped it has changed."""

from unittest import mock

import pytest
import torch

import framejit
from framejit.compiler import pipeline
from framejit.compiler.cpu import library


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path / "cache"))


def run(function, *args, **options):
    """Checks a fresh compile against eager. Gives its counts, and whether anything was lowered."""
    framejit.reset()
    fast = framejit.jit(function, fullgraph=True, **options)
    with mock.patch.object(pipeline, "schedule_graph", wraps=pipeline.schedule_graph) as lowering:
        torch.testing.assert_close(fast(*args), function(*args), check_stride=True)
    stats = framejit.stats(fast)
    return (stats.kernels, stats.fallbacks), lowering.called


def test_kernels_calls_and_views_come_back():
    def function(x, weight):
        values, order = (x @ weight).relu().sort(descending=True)
        return values[:, 1:].t(), order.to(torch.float16) * 1.5, torch.linalg.det(weight)

    counts, lowered = run(function, torch.randn(5, 8), torch.randn(8, 8))
    assert lowered and all(counts)
    assert run(function, torch.randn(5, 8), torch.randn(8, 8)) == (counts, False)


@pytest.mark.parametrize(
    ("x", "factor"),
    [(torch.ones(3, 4), 2.5), (torch.ones(4, 3).t(), 2), (torch.ones(3, 5), 2), (torch.ones(3, 4).double(), 2)],
)
def test_another_constant_or_layout_is_another_entry(x, factor):
    run(lambda x: x * 2, torch.ones(3, 4))
    assert run(lambda x: x * factor, x)[1]


def test_another_instruction_set_is_another_entry(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "avx2")
    run(lambda x: x * 2, torch.ones(9))
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "baseline")
    assert run(lambda x: x * 2, torch.ones(9))[1]


def test_an_entry_whose_kernel_was_evicted_is_a_miss():
    run(lambda x: x * 3, torch.ones(9))
    with mock.patch.object(library, "find_kernel", return_value=None):
        assert run(lambda x: x * 3, torch.ones(9))[1]


def test_symbolic_sizes_are_always_lowered():
    assert all(run(lambda x: x.sum(0), torch.ones(3, 4), dynamic=True)[1] for _ in range(2))

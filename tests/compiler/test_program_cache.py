"""A graph that was compiled before is loaded whole, and only if nothing that shaped it has changed."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import framejit
from framejit.backends import functional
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
        values, order = (x @ weight).relu().cummax(1)
        return values[:, 1:].t(), order.to(torch.float16) * 1.5, torch.linalg.matrix_exp(weight)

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


def test_loops_and_branches_come_back_only_with_the_same_insides():
    def function(xs, step):
        h = xs[0] * 1
        for t in range(len(xs)):
            h = h + xs[t] if t == 0 or h.sum() > 0 else step(h)
        return h

    xs = torch.randn(70, 3)
    assert [run(function, xs, step)[1] for step in (torch.cos, torch.cos, torch.neg)] == [True, False, True]


def test_another_instruction_set_is_another_entry(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "avx2")
    run(lambda x: x * 2, torch.ones(9))
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "baseline")
    assert run(lambda x: x * 2, torch.ones(9))[1]


def test_an_entry_whose_kernel_was_evicted_is_a_miss():
    run(lambda x: x * 3, torch.ones(9))
    with mock.patch.object(library, "find_kernel", return_value=None):
        assert run(lambda x: x * 3, torch.ones(9))[1]


def test_a_backward_graph_with_symbolic_sizes_comes_back():
    def gradient(rows):
        framejit.reset()
        fast, x = framejit.jit(lambda x: (x.sin() * x).sum(0), dynamic=True), torch.randn(rows, 4, requires_grad=True)
        with mock.patch.object(pipeline, "schedule_graph", wraps=pipeline.schedule_graph) as lowering:
            fast(x).sum().backward()
        torch.testing.assert_close(x.grad, x.sin() + x * x.cos())
        return lowering.call_count

    assert [gradient(5), gradient(6)] == [2, 0]


def is_recorded(function, *args, **options):
    with mock.patch.object(functional, "plan_graph", wraps=functional.plan_graph) as recording:
        counts, _ = run(function, *args, **options)
    return recording.called, counts


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x).cummax(1).values @ x.mT * 2


def test_a_captured_graph_leads_straight_to_its_program():
    recorded, counts = is_recorded(attend, torch.randn(1, 2, 5, 8))
    assert recorded and all(counts)
    assert is_recorded(attend, torch.randn(1, 2, 5, 8)) == (False, counts)


@pytest.mark.parametrize("setting", [torch.autocast("cpu"), torch.inference_mode(), sdpa_kernel(SDPBackend.MATH)])
def test_a_graph_is_recorded_again_under_other_settings(setting):
    x = torch.randint(2, (1, 2, 5, 8)).float()
    run(attend, x)
    with setting:
        assert is_recorded(attend, x)[0]


def test_a_graph_is_recorded_again_for_gradients_or_other_fallbacks():
    x = torch.randn(1, 2, 5, 8)
    run(attend, x)
    assert is_recorded(attend, x, backend=framejit.backends.native(fallback=["mul"]))[0]
    assert all(is_recorded(attend, x.requires_grad_())[0] for _ in range(2))


def test_a_graph_that_holds_a_tensor_is_always_recorded():
    assert all(is_recorded(lambda x: x * torch.tensor([2, 5, 3]), torch.ones(3))[0] for _ in range(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_and_views_come_back_with_their_program(dynamic):
    def function(x):
        doubled = x.add_(1) * 2
        return doubled[1:], x[: x.shape[0] // 2], doubled

    for is_cold in (True, False):
        framejit.reset()
        x = torch.zeros(6)
        with mock.patch.object(functional, "plan_graph", wraps=functional.plan_graph) as recording:
            tail, half, whole = framejit.jit(function, fullgraph=True, dynamic=dynamic)(x)
        assert recording.called == is_cold
        assert (x.tolist(), x._version, tail.tolist(), half.tolist()) == ([1] * 6, 1, [2] * 5, [1] * 3)
        assert tail._base is whole and half._base is x


def scale(x, factor):
    return torch.nn.functional.interpolate(x[None], scale_factor=1.5).sum(2) * factor


def test_symbolic_sizes_and_numbers_come_back_for_other_values():
    assert is_recorded(scale, torch.randn(4, 3), 0.5, dynamic=True)[0]
    assert not is_recorded(scale, torch.randn(7, 5), 2.5, dynamic=True)[0]


def test_an_entry_is_for_what_is_known_of_its_symbols():
    def head(x):
        return x[:10] * 2

    assert is_recorded(head, torch.randn(9), dynamic=True)[0]
    assert is_recorded(head, torch.randn(12), dynamic=True)[0]


def test_guards_that_compiling_added_come_back_or_make_a_miss():
    def plan_with_a_guard(module, inputs, shapes, consumer):
        shapes.decide(module.graph.find_nodes(op="placeholder")[0].meta["example_value"].shape[0] % 2 == 0)
        return plan(module, inputs, shapes, consumer)

    plan = functional.plan_graph
    with mock.patch.object(functional, "plan_graph", wraps=plan_with_a_guard) as recording:
        counts = []
        for sizes in ([10], [12, 14], [12, 13], [12]):
            framejit.reset()
            fast = framejit.jit(lambda x: x * 2, dynamic=True)
            assert all(fast(torch.ones(size)).tolist() == [2] * size for size in sizes)
            counts.append((recording.call_count, framejit.stats(fast).graphs))
    assert counts == [(1, 1), (1, 1), (2, 2), (3, 1)]


def test_an_operator_that_is_defined_anew_is_recorded_anew():
    for factor in (2, 3):
        with torch.library._scoped_library("stored", "DEF") as operators:
            operators.define("scale(Tensor x) -> Tensor")
            operators.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            assert is_recorded(lambda x: torch.ops.stored.scale(x), torch.ones(3))[0]

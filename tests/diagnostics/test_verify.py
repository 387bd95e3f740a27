import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import framejit
from framejit.diagnostics import compare
from tests.helpers import faulty_backends


@pytest.fixture(autouse=True)
def _fresh():
    framejit.reset()


def chain(x, weight):
    for _ in range(5):
        x = (x @ weight).tanh()
    other = x.exp()
    x = torch.cos(x)
    return (x + other).sum(0)


def inputs(rows=4):
    return torch.randn(rows, 8), torch.randn(8, 8, requires_grad=True)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_verifying_repeats_no_effect(backend):
    def run(wrap):
        torch.manual_seed(0)
        model, log, total = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), [], torch.zeros(())

        def step(x, total):
            log.append("step")
            total += 1
            return F.relu(model(x.mul_(2))).sum()

        leaf = torch.randn(6, 4, requires_grad=True)
        loss = wrap(step)(leaf * 1, total)
        loss.backward()
        return loss, leaf.grad, model[0].weight.grad, model.state_dict(), total, len(log), torch.rand(1)

    verified = run(lambda step: framejit.jit(step, backend=backend, verify=True))
    torch.testing.assert_close(verified, run(lambda step: step), atol=1e-4, rtol=1e-4)
    assert framejit.stats().graphs >= 1


@pytest.mark.parametrize(
    ("backend", "what"),
    [(faulty_backends.wrong_cosine, "output 0 differs"), (faulty_backends.wrong_gradient, "the gradient of input")],
)
def test_mismatch_names_the_first_operator_and_its_line(backend, what):
    fast = framejit.jit(chain, backend=backend, verify=True)
    for _ in range(2):
        with pytest.raises(framejit.VerificationError, match=what) as caught:
            fast(*inputs())
    assert f"differs is cos, at {__file__}:{chain.__code__.co_firstlineno + 4}" in str(caught.value)
    assert framejit.stats().graphs == 1


def test_half_precision_inside_a_graph_is_no_mismatch():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32))
    fast = framejit.jit(torch.autocast("cpu")(lambda x: model(x).float()), verify=True)
    assert fast(torch.randn(8, 16)).requires_grad
    assert framejit.stats(fast).kernels >= 1


def test_eagers_own_error_is_no_mismatch():
    fast = framejit.jit(lambda x, index: x[index] * 2, verify=True)
    with pytest.raises(IndexError):
        fast(torch.ones(3), torch.tensor([3]))
    assert fast(torch.ones(3), torch.tensor([2])) == 2


@pytest.mark.parametrize("rows", [4, 400])
def test_mismatch_is_written_as_a_shrunk_script(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_REPRO_DIR", str(tmp_path))
    with pytest.raises(framejit.VerificationError, match="reproduces this"):
        framejit.jit(chain, backend=faulty_backends.wrong_cosine, verify=True)(*inputs(rows))
    monkeypatch.delenv("FRAMEJIT_REPRO_DIR")
    (script,) = tmp_path.iterdir()
    text = script.read_text()
    assert ("torch.cos" in text, ".tanh()" in text, ".exp()" in text, len(text) < 3000) == (True, False, False, True)
    with pytest.raises(framejit.VerificationError):
        runpy.run_path(script)


def test_script_holds_subgraphs_and_data_that_the_fault_needs(tmp_path, monkeypatch):
    def function(x, index):
        return torch.cond(x.sum() > 0, lambda y: torch.cos(y) + float("inf"), lambda y: y * 2, (x[index],))

    monkeypatch.setenv("FRAMEJIT_REPRO_DIR", str(tmp_path))
    with pytest.raises(framejit.InternalError, match="reproduces this"):
        framejit.jit(function, backend=faulty_backends.crashes_on_indexed_cond)(torch.rand(5), torch.randint(5, (999,)))
    monkeypatch.delenv("FRAMEJIT_REPRO_DIR")
    (script,) = tmp_path.iterdir()
    with pytest.raises(framejit.InternalError, match="no cond after indexing"):
        runpy.run_path(script)


def test_crash_on_symbolic_sizes_is_written_as_a_script(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_REPRO_DIR", str(tmp_path))
    framejit.register_backend("fragile", faulty_backends.crashes_on_symbolic_cosine, symbolic_sizes=True)
    fast = framejit.jit(chain, backend="fragile")
    fast(*inputs(4))
    with pytest.raises(framejit.InternalError, match="reproduces this"):
        fast(*inputs(5))
    monkeypatch.delenv("FRAMEJIT_REPRO_DIR")
    (script,) = tmp_path.iterdir()
    assert ("mark_dynamic" in script.read_text(), ".tanh()" in script.read_text()) == (True, False)
    with pytest.raises(framejit.InternalError, match="no symbolic cosine"):
        runpy.run_path(script)


@pytest.mark.parametrize(
    ("compiled", "words"),
    [
        (lambda x: (x * 2.002,), "output 0 differs"),
        (lambda x: ((x * 2).double(),), "has dtype torch.float64"),
        (lambda x: ((x * 2).T.contiguous().T,), "has strides"),
        (lambda x: (x.mul_(2).clone(),), "input 0 afterwards"),
        (lambda x: (x * torch.nan,), "it is nan"),
        (lambda x: (), "the number of outputs"),
        (lambda x: 1 / 0, "raises ZeroDivisionError"),
    ],
)
def test_kinds_of_difference(compiled, words):
    assert words in compare.difference(lambda x: (x * 2,), compiled, [torch.randn(3, 4)], 1e-4)


def test_rounding_noise_is_no_difference():
    def centred_total(x):
        return ((x - x.mean(0)).sum(0),)

    def in_another_order(x):
        return centred_total(x.flip(0))

    x = torch.randn(1000, 8) + 100
    assert not torch.allclose(*centred_total(x), *in_another_order(x))
    assert compare.difference(centred_total, in_another_order, [x], 1e-4) is None


def test_neither_empty_memory_nor_a_checkpoint_is_taken_for_a_mismatch():
    def function(x):
        out = torch.empty(2, 100)
        out[0] = x.sin()
        return out

    fast, x = framejit.jit(function, verify=True), torch.randn(100, requires_grad=True)
    checkpoint(fast, x, use_reentrant=False)[0].sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_a_fault_in_a_subgraph_is_found():
    def spoil(module, inputs):
        for subgraph in module.children():
            subgraph.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
            subgraph.recompile()
        return module

    fast = framejit.jit(lambda x: checkpoint(torch.sin, x, use_reentrant=False), backend=spoil, verify=True)
    with pytest.raises(framejit.VerificationError):
        fast(torch.randn(3, requires_grad=True))


def test_a_result_nearer_to_float64_than_eagers_passes():
    def total(x):
        return (x.half().sum(0, keepdim=True),)

    def drifting(x):
        return (torch.zeros(1).half().index_put([x - 1], x.half(), accumulate=True),)

    x = torch.ones(4096, dtype=torch.long)  # added one at a time in float16, the sum sticks at 2048
    assert drifting(x)[0].item() == 2048
    assert compare.difference(drifting, total, [x], 1e-4) is None
    assert "differs" in compare.difference(drifting, lambda x: (total(x)[0] * 2,), [x], 1e-4)


def test_a_very_long_product_verifies():
    a = torch.randn(2_000_000, 8)
    gram = framejit.jit(lambda a: a.T @ a, verify=True)
    torch.testing.assert_close(gram(a).double(), a.double().T @ a.double(), rtol=1e-3, atol=1)
    assert framejit.stats(gram).kernels

"""The template for `flex_attention`, against attention written out in float64."""

import functools
import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import framejit
from framejit.compiler.gpu import contract, toolchain
from framejit.compiler.gpu.attention import launcher, lowering
from framejit.compiler.lowering.context import Unsupported
from framejit.support import higher_order
from framejit.testing import interpreter
from framejit.testing.backend import backend_on
from framejit.testing.interpreter import Interpreter
from tests.helpers import captured
from tests.helpers.gpu import RecordingInterpreter, needs_cuda

index = torch.ops.aten.index.Tensor
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def unchanged(score, batch, head, query, key):
    return score


def everything(batch, head, query, key):
    return batch >= 0


def causal(batch, head, query, key):
    return query >= key


def attention(score_mod, mask_mod, learned_count, query, key, value, *tensors):
    def as_graph(function):
        return lambda *args: (function(*args),)

    functions = as_graph(score_mod), as_graph(mask_mod)
    return query, key, value, *functions, 0.25, tensors[:learned_count], tensors[learned_count:]


def compiled(backend, arguments, inputs, dynamic=False):
    """A graph whose one node is `flex_attention`, and its record."""
    module = captured.capture(None, inputs, dynamic)
    *_, node, _ = module.graph.nodes
    node.target, node.args = higher_order.flex_attention, arguments(*node.args)
    return captured.resolve_backend(backend).compile_fn(module, list(inputs)), module.meta["record"]


def with_gradients(function, inputs):
    results = function(*inputs)
    if not (sources := [x for x in inputs if x.requires_grad]):
        return list(results)
    tangents = [torch.arange(x.numel(), device=x.device).remainder(5).sub(2).view(x.shape).to(x) for x in results]
    return [*results, *torch.autograd.grad(results, sources, tangents, materialize_grads=True)]


def reference(arguments, *inputs):
    """A query that sees no key has no gradient."""
    query, key, value, score_mod, mask_mod, scale, for_score, for_mask = arguments(*inputs)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    position = torch.meshgrid(*(torch.arange(size, device=query.device) for size in scores.shape), indexing="ij")
    visible = mask_mod(*position, *for_mask)[0]
    scores = score_mod(scores, *position, *for_score)[0].double().where(visible, -math.inf)
    sees = visible.any(3, keepdim=True)
    scores = scores.where(sees, 0)
    return scores.softmax(3) * sees @ value, scores.logsumexp(3).where(sees[..., 0], -math.inf)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def check(request):
    def check(score_mod, mask_mod, tensors, for_score=(), for_mask=(), *, later=(), fused=True):
        backend = "native" if request.param == "cuda" else backend_on(Interpreter())
        arguments = functools.partial(attention, score_mod, mask_mod, len(for_score))
        calls = [
            [x.detach().to(request.param).requires_grad_(x.requires_grad) for x in (*own, *for_score, *for_mask)]
            for own in (tensors, *later)
        ]
        graph, record = compiled(backend, arguments, calls[0], dynamic=bool(later))
        for inputs in calls:
            wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
            expected = with_gradients(functools.partial(reference, arguments), wide)
            for actual, exact in zip(with_gradients(graph, inputs), expected, strict=True):
                allowed = TOLERANCES[inputs[0].dtype] * max(exact.nan_to_num(0, 0, 0).abs().max().item(), 1)
                assert_close(actual.double(), exact, atol=allowed, rtol=0, equal_nan=True)
        assert fused == (not record.fallbacks), record.fallbacks

    return check


def operands(queries, keys, *, batch=1, heads=2, group=1, widths=(16, 16), dtype=torch.float32, grad=True):
    shapes = (queries, heads, widths[0]), (keys, heads // group, widths[0]), (keys, heads // group, widths[1])
    return [torch.randn(batch, *shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 50), (torch.bfloat16, 260)])
def test_causal_attention_with_grouped_queries(check, dtype, length):
    check(unchanged, causal, operands(length, length, group=2, dtype=dtype))


@pytest.mark.parametrize(("queries", "keys", "widths"), [(1, 140, (8, 24)), (33, 5, (80, 130))])
def test_sizes_that_fill_no_tile(check, queries, keys, widths):
    check(unchanged, everything, operands(queries, keys, batch=2, widths=widths, dtype=torch.float16))


def test_captured_tensors_get_their_gradients(check):
    def score_mod(score, batch, head, query, key, slopes, relative, full, temperature):
        score = torch.tanh(score / 3) * 3 * temperature + index(slopes, [head]) * (key - query) / 16
        return score + index(relative, [query - key]) + index(full, [head, query, key]) + index(slopes, [batch])

    def mask_mod(batch, head, query, key, documents):
        return (index(documents, [batch, query]) == index(documents, [batch, key])) & (query > key + head)

    learned = [torch.rand(shape, requires_grad=True) for shape in ((2,), (80,), (2, 40, 40), ())]
    check(score_mod, mask_mod, operands(40, 40, batch=2), learned, [torch.arange(80).view(2, 40) // 13])


def test_one_graph_serves_other_lengths(check):
    def window(batch, head, query, key):
        return (query - key).abs() < 20

    first, later = (operands(*lengths, dtype=torch.float16) for lengths in ((20, 32), (150, 131)))
    check(unchanged, window, first, later=[later])


def test_a_hidden_nan_spoils_the_result_as_in_eager(check):
    query, key, value = operands(130, 260, heads=1, grad=False)
    value[0, 0, -1, 3] = math.nan
    check(unchanged, causal, [query, key, value])


def test_scores_as_low_as_float32_goes_do_not_overflow(check):
    check(lambda score, *position: score * 0 + torch.finfo().min, causal, operands(20, 20, grad=False))


def test_a_function_that_has_no_formula_is_written_out(check):
    check(lambda score, *position: torch.special.i0(score), causal, operands(20, 20, grad=False), fused=False)


def test_the_nodes_run_through_aten_if_the_template_refuses(check, monkeypatch):
    def refuse(*args):
        raise Unsupported

    def score_mod(score, batch, head, query, key, bias):
        return score * index(bias, [key])

    monkeypatch.setattr(lowering, "_run", refuse)
    check(score_mod, causal, operands(20, 20, group=2), [torch.rand(20, requires_grad=True)], fused=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_torchs_own_function_is_fused_under_autocast(device):
    def function(query, key, value):
        with torch.autocast(device, torch.bfloat16):
            return flex_attention(query, key, value, lambda score, *position: score * 2, mask, enable_gqa=True)

    mask = create_block_mask(causal, None, None, 20, 20, device=device)
    inputs = [x.to(device) for x in operands(20, 20, group=2, grad=False)]
    jitted = framejit.jit(function, backend="native" if device == "cuda" else backend_on(Interpreter()), fullgraph=True)
    rounded = [x.bfloat16().float() for x in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*rounded, is_causal=True, scale=0.5, enable_gqa=True)
    assert_close(jitted(*inputs), expected.bfloat16(), atol=0.03, rtol=0.02)
    assert not framejit.stats(jitted).fallbacks


def test_a_position_outside_a_captured_tensor_is_an_error():
    def score_mod(score, batch, head, query, key, bias):
        return score + index(bias, [key])

    inputs = [*operands(20, 20, grad=False), torch.rand(19)]
    graph, _ = compiled(backend_on(Interpreter()), functools.partial(attention, score_mod, causal, 1), inputs)
    with pytest.raises(RuntimeError, match="index out of range"):
        graph(*inputs)


def test_hidden_blocks_are_skipped_and_nothing_quadratic_is_saved(monkeypatch):
    def diagonal(batch, head, query, key):
        return query // 128 == key // 128

    products, dot = [], interpreter._dot
    monkeypatch.setattr(interpreter, "_dot", lambda a, b, *rest: products.append(a.data.size) or dot(a, b, *rest))
    inputs = operands(512, 512, heads=1, dtype=torch.float16)
    graph, _ = compiled(backend_on(Interpreter()), functools.partial(attention, unchanged, diagonal, 0), inputs)
    saved = captured.saved_by(graph, *inputs)
    assert 4 * 128 * 128 < sum(products) < 2 * 4 * 128 * 128
    assert max(x.numel() for x in saved) == inputs[0].numel()


def test_tiles_shrink_until_they_fit_the_shared_memory():
    class Small(Interpreter):
        def load(self, sources):
            functions = zip(sources, super().load(sources), strict=True)
            return [contract.too_large if source.stages > 1 else function for source, function in functions]

    inputs, arguments = operands(70, 70, grad=False), functools.partial(attention, unchanged, causal, 0)
    graph, _ = compiled(backend_on(Small()), arguments, inputs)
    assert_close(graph(*inputs)[0], reference(arguments, *(x.double() for x in inputs))[0].float())
    assert list(launcher._smaller(launcher.FlexTiling(128, 128, 8, 3)))[-1] == (16, 16, 4, 1)


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernels_compile(capability):
    gpu, inputs = RecordingInterpreter(), operands(32, 32, heads=1, dtype=torch.bfloat16)
    graph, _ = compiled(backend_on(gpu), functools.partial(attention, unchanged, causal, 0), inputs)
    with_gradients(graph, inputs)
    sources = [source for source in gpu.sources if "attention_" in source.name]
    assert len({source.name for source in sources}) >= 6
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in toolchain.binaries(sources, capability))

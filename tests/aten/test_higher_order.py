import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

from framejit.backends import resolve_backend
from framejit.support import higher_order
from tests.helpers.captured import capture, observe, saved_by

BACKENDS = ["aten", "native"]


def compiled_node(target, arguments, inputs, backend, dynamic=False):
    """A graph of one node with subgraphs, and its compiled form. `arguments` maps the inputs to the node's."""
    module = capture(None, inputs, dynamic)
    *placeholders, node, _ = module.graph.nodes

    def attribute(argument):
        if not callable(argument):
            return argument
        name = f"subgraph_{len(list(module.children()))}"
        module.add_submodule(name, fx.symbolic_trace(argument))
        with module.graph.inserting_before(node):
            return module.graph.get_attr(name)

    node.target, node.args = target, tuple(map(attribute, arguments(*placeholders)))
    module.recompile()
    return module, resolve_backend(backend).compile_fn(module, list(inputs))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(backend, dynamic):
    def arguments(flag, x):
        return flag, lambda x: (x.sin() * x.shape[0], x.sum()), lambda x: (x + torch.rand_like(x), x.max()), [x]

    module, graph = compiled_node(
        higher_order.cond, arguments, [torch.tensor(True), torch.randn(3, 4)], backend, dynamic
    )
    for flag in (True, False):
        inputs = [torch.tensor(flag), torch.randn(5 if dynamic else 3, 4)]
        assert_close(observe(graph, inputs), observe(module, inputs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_while_loop(backend):
    def arguments(count, x, weight):
        return lambda n, x, w: (n < 5,), lambda n, x, w: (n + 1, (x @ w).tanh()), [count, x], [weight]

    inputs = [torch.tensor(2), torch.randn(3, 4), torch.randn(4, 4)]
    module, graph = compiled_node(higher_order.while_loop, arguments, inputs, backend)
    assert_close(observe(graph, inputs), observe(module, inputs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_checkpoint_saves_only_operands_and_random_draws(backend):
    def body(x, weight):
        return (F.dropout(F.layer_norm(x @ weight, (4,)), 0.5).sin() @ weight,)

    inputs = [torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)]
    module, graph = compiled_node(higher_order.checkpoint, lambda *operands: (body, operands), inputs, backend)
    assert_close(observe(graph, inputs), observe(module, inputs), atol=1e-4, rtol=1e-4)
    saved = saved_by(graph, *inputs)
    assert [tensor.dtype for tensor in saved if not any(tensor is operand for operand in inputs)] == [torch.bool]


@pytest.mark.parametrize("backend", BACKENDS)
def test_autograd_function(backend):
    def forward(x, scale):
        return (x * scale).round_(), x.abs(), x, scale

    def backward(gradient, _, x, scale):
        return (gradient * scale * x.sign(),)

    def arguments(x, scale):
        return forward, backward, [x], [scale], [True, False], 1

    inputs = [torch.randn(5, requires_grad=True), torch.tensor(4.0)]
    module, graph = compiled_node(higher_order.autograd_function, arguments, inputs, backend)
    assert_close(observe(graph, inputs), observe(module, inputs))
    assert "Compiled" in graph(*inputs)[0].grad_fn.name()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("backend", BACKENDS)
def test_flex_attention(backend):
    def score_mod(score, batch, head, row, column, slopes):
        return (score / 5 + torch.ops.aten.index.Tensor(slopes, [head]) * (column - row),)

    def mask_mod(batch, head, row, column):
        return (column < row,)

    def arguments(query, key, value, slopes):
        return query, key, value, score_mod, mask_mod, 0.25, [slopes], []

    query, key, value = torch.randn(2, 6, 4, 16).transpose(1, 2), torch.randn(2, 2, 6, 16), torch.randn(2, 2, 6, 16)
    inputs = [query, key, value, torch.rand(4)]
    _, graph = compiled_node(higher_order.flex_attention, arguments, inputs, backend)
    mask = create_block_mask(lambda b, h, row, column: column < row, None, None, 6, 6, device="cpu")

    def with_slopes(score, batch, head, row, column):
        return score_mod(score, batch, head, row, column, inputs[3])[0]

    expected = flex_attention(query, key, value, with_slopes, mask, enable_gqa=True)
    assert_close(graph(*inputs)[0], expected, check_stride=True)

"""Hands a backend graphs without the front end, and compares what they do with eager."""

import torch
from torch import fx
from torch.testing import assert_close

from framejit.backends import resolve_backend
from framejit.shapes import ShapeContext
from framejit.support.records import GraphRecord, Location, Record


def capture(function, inputs, dynamic=False):
    """A graph whose only node calls the function. The recorder sees the same operators as if it were traced."""

    def call(*args):
        results = function(*args)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    shapes, graph = ShapeContext(), fx.Graph()
    placeholders = [graph.placeholder(f"input_{index}") for index in range(len(inputs))]
    for index, (node, real) in enumerate(zip(placeholders, inputs, strict=True)):
        if isinstance(real, torch.Tensor):
            node.meta["example_value"] = shapes.tensor(real, index, range(real.dim()) if dynamic else ())
        else:
            node.meta["example_value"] = shapes.number(real, index)
    graph.output(graph.call_function(call, tuple(placeholders)))
    module = fx.GraphModule(torch.nn.Module(), graph)
    # With `needs_transaction`, a graph that cannot be recorded raises instead of running as captured.
    record = GraphRecord(Record("test"), Location(__file__, 0, "test"))
    module.meta.update(shapes=shapes, record=record, needs_transaction=True)
    return module


def compiled(function, *inputs, backend="aten", dynamic=False):
    module = capture(function, inputs, dynamic)
    return resolve_backend(backend).compile_fn(module, list(inputs))


def twins(inputs):
    def twin(item):
        if not isinstance(item, torch.Tensor):
            return item
        copy = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device).copy_(item.detach())
        return copy.detach().requires_grad_(item.requires_grad)

    return [twin(item) for item in inputs]


def observe(graph, inputs):
    """Results, writes, aliasing, versions, gradients and the random stream of one call."""
    leaves = twins(inputs)
    versions = [getattr(item, "_version", 0) for item in leaves]
    torch.manual_seed(1)
    outputs = list(graph(*leaves))
    tensors = [item for item in (*leaves, *outputs) if isinstance(item, torch.Tensor)]
    storages = [tensor.untyped_storage().data_ptr() or id(tensor) for tensor in tensors]
    seen = {
        "outputs": outputs,
        "inputs": leaves,
        "strides": [
            [s for s, size in zip(t.stride(), t.shape, strict=True) if size > 1 and t.numel()] for t in tensors
        ],
        "aliasing": [storages.index(storage) for storage in storages],
        "identity": [[tensor is other for other in tensors].index(True) for tensor in tensors],
        "versions": [getattr(item, "_version", 0) - old for item, old in zip(leaves, versions, strict=True)],
        "requires_grad": [tensor.requires_grad for tensor in tensors],
        "random": torch.rand(2),
    }
    sources = [item for item in leaves if getattr(item, "requires_grad", False)]
    roots = [item for item in outputs if getattr(item, "grad_fn", None) is not None]
    if roots:
        tangents = [torch.randn(root.shape).to(root) for root in roots]
        seen["gradients"] = torch.autograd.grad(roots, sources, tangents, allow_unused=True)
    return seen


def check(function, *inputs, backend="aten", dynamic=False, later=(), **tolerance):
    """Compare with eager on `inputs`, and on each list in `later`. Returns the graph's record."""
    module = capture(function, inputs, dynamic)
    state = torch.get_rng_state()
    graph = resolve_backend(backend).compile_fn(module, list(inputs))
    assert torch.equal(state, torch.get_rng_state())
    for arguments in (inputs, *later):
        assert_close(observe(graph, arguments), observe(module, arguments), equal_nan=True, **tolerance)
    return module.meta["record"]


def saved_by(graph, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        graph(*inputs)
    return saved

"""A repeated layer that is not interpreted must leave just what interpreting it would: guards, graph and effects."""

import contextvars
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import framejit
from framejit.shapes.context import ShapeContext
from tests.helpers.differential import assert_same, outcome
from tests.helpers.traces import repeated_layers

DEPTH = 5
SETTINGS = {"scale": 2.0}
GAIN = contextvars.ContextVar("gain", default=1.0)


class Slot:
    keys = None

    def update(self, new):
        if self.keys is None:
            self.keys = new[:0]
        self.keys = torch.cat([self.keys, new])
        return self.keys


class Block(nn.Module):
    usual_activation = staticmethod(torch.tanh)

    def __init__(self, index):
        super().__init__()
        self.index, self.repeats, self.epsilon, self.is_residual, self.extra = index, 1, 0.5, True, None
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)
        self.activation, self.finish = torch.tanh, functools.partial(torch.mul, other=3)

    def forward(self, x, slots, log, **options):
        y = self.linear(self.norm(x).to(self.linear.weight.dtype)).to(x.dtype) + self.epsilon
        y = y + slots[self.index].update(y).sum(0)
        for _ in range(self.repeats):
            y = self.activation(y) * SETTINGS["scale"] * GAIN.get()
        if self.activation is not self.usual_activation:
            y = -y
        with torch.no_grad():
            log.append(y.reshape(x.shape[0] * 2, -1))
        if self.extra is not None:
            y = self.extra(y)
        return self.finish(x + y if self.is_residual else y), options.get("tag")


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(map(block, range(DEPTH))), lambda index: None

    def forward(self, x, slots, log):
        x = x + 1
        for index, block in enumerate(self.blocks):
            self.between(index)
            x, tag = block(x, slots, log, tag=1)
            x = x + tag
        return x


def compare(model, fast, rows=(3, 5)):
    """Calls both with a cache that grows, and compares results, effects and gradients."""
    observed = []
    for function in (model, fast):
        slots, log = [Slot() for _ in range(DEPTH)], []
        results = [outcome(function, torch.linspace(0, 1, 4 * count).view(-1, 4), slots, log) for count in rows]
        sums = [result.sum() for kind, result in results if kind == "returned" and result.requires_grad]
        gradients = torch.autograd.grad(sum(sums), [*model.parameters()], allow_unused=True) if sums else ()
        observed.append((results, [slot.keys for slot in slots], log, [g if g is None else g + 0 for g in gradients]))
    assert_same(observed[1], observed[0])


@pytest.fixture(params=[True, False], ids=["gradients", "no gradients"])
def grad_mode(request):
    """Without gradients, layers also share the examples of their inner tensors."""
    with torch.set_grad_enabled(request.param):
        yield


def test_layers_after_the_second_are_not_interpreted(grad_mode):
    model = Model()
    assert repeated_layers(lambda: compare(model, framejit.jit(model, backend="eager"))).count(Block) >= 2 * (DEPTH - 3)


def breaking(x):
    framejit.graph_break()
    return x


def failing(x):
    raise ValueError("in one layer")


CHANGES = {
    "float": lambda block, other: setattr(block, "epsilon", 0.25),
    "int": lambda block, other: setattr(block, "repeats", 2),
    "flag": lambda block, other: setattr(block, "is_residual", False),
    "function": lambda block, other: setattr(block, "activation", torch.sin),
    "partial": lambda block, other: setattr(block, "finish", functools.partial(torch.mul, other=4)),
    "slot of another": lambda block, other: setattr(block, "index", other.index),
    "submodule": lambda block, other: setattr(block, "extra", nn.ReLU()),
    "break": lambda block, other: setattr(block, "extra", breaking),
    "error": lambda block, other: setattr(block, "extra", failing),
    "error of an operator": lambda block, other: setattr(block.linear, "bias", nn.Parameter(torch.ones(5))),
    "own hook": lambda block, other: block.register_forward_hook(lambda m, a, out: (out[0] * 2, out[1])),
    "inner hook": lambda block, other: block.norm.register_forward_pre_hook(lambda m, args: args[0] * 2),
    "inner forward": lambda block, other: setattr(block.norm, "forward", torch.cos),
    "dtype": lambda block, other: block.linear.double(),
    "strides": lambda block, other: setattr(block.linear.weight, "data", block.linear.weight.data.t()),
    "no bias": lambda block, other: setattr(block.linear, "bias", None),
    "shared weight": lambda block, other: setattr(block.linear, "weight", other.linear.weight),
    "weight shared within": lambda block, other: setattr(block.norm, "bias", block.linear.bias),
    "shared submodule": lambda block, other: setattr(block, "norm", other.norm),
}


@pytest.mark.parametrize(
    ("name", "odd"), [*((name, 3) for name in CHANGES), ("function", 1), ("shared weight", 1), ("slot of another", 1)]
)
def test_one_layer_differs(name, odd):
    model = Model().requires_grad_(odd == 1 or name in ("float", "error", "shared weight"))
    CHANGES[name](model.blocks[odd], model.blocks[odd - 1])
    repeated_layers(lambda: compare(model, framejit.jit(model, backend="eager"), rows=[3]))


def test_a_repeated_layer_is_guarded():
    model = Model()
    for change in ("float", "function", "partial", "slot of another", "inner hook"):
        copied = copy.deepcopy(model)
        with torch.no_grad():
            compare(copied, fast := framejit.jit(copied, backend="eager"), rows=[3])
            CHANGES[change](copied.blocks[3], copied.blocks[2])
            compare(copied, fast, rows=[3])


@pytest.mark.parametrize(
    "write",
    [
        lambda model, index: SETTINGS.update(scale=1.0 + (index > 2)),
        lambda model, index: GAIN.set(1.0 + (index > 2)) and None,
        lambda model, index: setattr(model.blocks[index], "repeats", 1 + (index > 2)),
        lambda model, index: setattr(Block, "usual_activation", torch.sin if index > 2 else torch.tanh),
    ],
    ids=["global", "context variable", "attribute", "class attribute"],
)
def test_a_write_between_layers(write, monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 2.0)
    monkeypatch.setattr(Block, "usual_activation", torch.tanh)
    model = Model()
    model.between = functools.partial(write, model)
    contextvars.copy_context().run(repeated_layers, lambda: compare(model, framejit.jit(model, backend="eager"), [3]))


def counting(self, x):
    self.calls += 1
    return x * 2


def reading_locals(self, x):
    return locals()["self"].linear(x)


def warning(self, x):
    warnings.warn("in each layer", stacklevel=1)
    return x * 2


def catching(self, x):
    try:
        return self.linear(x) * self.missing
    except AttributeError:
        return self.linear(x)
    finally:
        x = None


def by_identity(self, x):
    return {self.linear: x * 2}.get(self.first.linear, x * 3) if id(self) != id(self.first) else x


def with_closure(self, x):
    return sum(part * self.index for part in map(lambda y: self.linear(y), x.chunk(3))).expand(3, 4) * 1  # noqa: C417


def checkpointed(self, x):
    return torch.utils.checkpoint.checkpoint(lambda y: self.linear(y) * self.index, x, use_reentrant=False)


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.linear(x).float()


@pytest.mark.filterwarnings("ignore:in each layer")
@pytest.mark.parametrize(
    "body", [counting, reading_locals, warning, catching, by_identity, with_closure, checkpointed, under_autocast]
)
def test_unusual_layers(body):
    class Unusual(Block):
        calls = 0

        def forward(self, x, slots, log, tag):
            return body(self, x), 0

    model = Model(Unusual)
    for block in model.blocks:
        vars(block)["first"] = model.blocks[2]
    repeated_layers(lambda: compare(model, framejit.jit(model, backend="eager"), rows=[3]))


class Aliasing(nn.Module):
    """Each reaches the memory of its own buffer, through views that are gone when it returns."""

    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.state = body, index, torch.arange(12.0).view(3, 4) + index

    def forward(self, x, slots, log, tag):
        return self.body(self, x, self.state.t()[1:].to(x.dtype), log), 0


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, view, log: x + view.t().add_(1).sum(),
        lambda self, x, view, log: log.append((view.contiguous(), view[0])) or x * 2,
        lambda self, x, view, log: (log and log[-1].mul_(2).dim(), log.append(view.unbind()[1]), x * 2)[-1],
        lambda self, x, view, log: (x * view.size(0)).float().view(x.shape).transpose(0, 1).mT,
    ],
    ids=["written", "kept", "written by the next layer", "returned"],
)
def test_the_views_of_each_layer_are_its_own(body):
    def job():
        observed = []
        for jit in (lambda model: model, framejit.jit(backend="aten")):
            model, log = Model(functools.partial(Aliasing, body)), [torch.ones(3)]
            observed.append((jit(model)(torch.ones(3, 4), None, log), log, [block.state for block in model.blocks]))
        assert_same(*observed)

    assert Aliasing in repeated_layers(job)


def test_operators_of_later_layers_are_not_inferred(monkeypatch):
    def calls_for(depth):
        monkeypatch.setattr(ShapeContext, "recall", recall := mock.create_autospec(ShapeContext.recall))
        recall.return_value = None
        blocks = nn.ModuleList(Aliasing(lambda self, x, view, log: x * view.sum(), 0) for _ in range(depth))
        for block in blocks:
            block.body = blocks[0].body
        (model := Model()).blocks = blocks
        framejit.jit(model, backend="eager")(torch.ones(3, 4), None, [])
        monkeypatch.undo()
        return recall.call_count

    assert calls_for(9) - calls_for(4) == 5  # of the additions between the layers


def test_layers_that_ask_if_they_are_compiled_and_then_fill_a_cache():
    def update(self, new):
        self.keys = new * 2 if torch.compiler.is_compiling() else new + new
        return self.keys

    model = Model()
    with mock.patch.object(Slot, "update", update):
        assert Block in repeated_layers(lambda: compare(model, framejit.jit(model, backend="eager"), rows=[3]))


def test_layers_whose_caches_differ_in_length():
    def job():
        results = []
        for function in (model, framejit.jit(model, backend="aten", dynamic=False)):
            slots = [Slot() for _ in range(DEPTH)]
            for index, slot in enumerate(slots):
                slot.keys = torch.ones(1 + index // 4, 4)
            results.append((function(torch.ones(3, 4), slots, []), [slot.keys for slot in slots]))
        assert_same(*results)

    model = Model().requires_grad_(False)
    assert repeated_layers(job).count(Block) >= DEPTH - 3


def test_a_cache_that_grows_makes_the_first_call_symbolic():
    model = Model()
    fast = framejit.jit(model, backend="eager")
    for rows in (3, 5, 7):
        compare(model, fast, [rows])
    assert framejit.stats(fast).graphs == 1

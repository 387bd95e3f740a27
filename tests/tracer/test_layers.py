"""A repeated layer that is not interpreted must leave just what interpreting it would: guards, graph and effects."""

import contextvars
import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import framejit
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


def test_layers_after_the_second_are_not_interpreted():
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
    model = Model()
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


def test_a_cache_that_grows_makes_the_first_call_symbolic():
    model = Model()
    fast = framejit.jit(model, backend="eager")
    for rows in (3, 5, 7):
        compare(model, fast, [rows])
    assert framejit.stats(fast).graphs == 1

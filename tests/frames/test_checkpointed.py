"""A checkpoint around a jitted call, whose recomputation may find other compiled code than its first pass did."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import framejit
from tests.helpers.differential import assert_same, scenario

checkpoint = functools.partial(torch_checkpoint, use_reentrant=False)


def leaf():
    return torch.randn(3, 4, requires_grad=True)


def first_half(x):
    return F.dropout(x.tanh() * x, 0.25)


def second_half(x):
    return (x.exp() * x).sin()


def selective(block, x):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.exp.default else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(block, x, context_fn=functools.partial(create_selective_checkpoint_contexts, policy))


WAYS = {
    "alone": checkpoint,
    "among_operators": lambda block, x: checkpoint(lambda x: F.dropout(block(x.sin())).cos(), x),
    "twice": lambda block, x: checkpoint(lambda x: block(block(x)), x),
    "nested": lambda block, x: checkpoint(lambda x: block(checkpoint(block, x.sin())), x),
    "to_the_end": functools.partial(checkpoint, early_stop=False),
    "reentrant": functools.partial(torch_checkpoint, use_reentrant=True),
    "selective": selective,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("breaks_in", ["forward", "backward"])
def test_only_one_pass_has_a_break(way, breaks_in):
    def run(wrap):
        state, log = {"pass": "forward"}, []

        @wrap
        def block(x):
            hidden = first_half(x)
            if state["pass"] == breaks_in:
                framejit.graph_break()
                log.append(state["pass"])
            return second_half(hidden)

        torch.manual_seed(0)
        loss = WAYS[way](block, x := leaf()).sum()
        state["pass"] = "backward"
        loss.backward()
        return x.grad, log, torch.rand(2)

    assert_same(run(framejit.jit), run(lambda block: block))


def test_both_passes_run_compiled_and_nothing_is_kept():
    runs, saved = [], []

    def backend(module, inputs):
        def run(*values):
            runs.append(len(runs))
            results = module.forward(*values)
            saved.append(weakref.ref(values[0]))
            return results

        return run

    block, x = framejit.jit(second_half, backend=backend), leaf()
    checkpoint(lambda x: block(x * 2).sin(), x).sum().backward()
    assert runs == [0, 1]
    gc.disable()
    try:
        checkpoint(lambda x: block(x.sin()).sin(), x)  # with no backward
        assert [reference() for reference in saved] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:framejit compiled nothing")
@scenario
def test_the_versions_may_change_between_the_passes(wrap):
    def gradient(before, between):
        block = wrap(lambda x: second_half(first_half(x)))
        with before(block):
            loss = checkpoint(block, x := leaf()).sum()
        between(block)
        return torch.autograd.grad(loss, x)

    def compile_now(block):
        if wrap is framejit.jit:
            framejit.set_on_miss(block, "compile")
        block(leaf())

    def without_compiling(block):
        if wrap is framejit.jit:
            framejit.set_on_miss(block, "eager")
        return torch.enable_grad()

    return (
        gradient(lambda block: torch.enable_grad(), lambda block: framejit.reset()),
        gradient(without_compiling, compile_now),
        gradient(lambda block: BaseTorchFunctionMode(), compile_now),
    )


@scenario
def test_effects_are_repeated_up_to_the_last_saved_tensor(wrap):
    norm, late, log = nn.BatchNorm1d(4), torch.zeros(()), []

    def block(x):
        log.append("early")
        hidden = second_half(norm(x))
        log.append("late")
        late.add_(1)
        return hidden

    checkpoint(wrap(block), x := leaf()).sum().backward()
    return x.grad, log, late, norm.state_dict()


@scenario
def test_a_function_is_also_called_without_gradients(wrap):
    block, cache = wrap(second_half), []

    def layer(x):
        if not cache:
            cache.append(block(torch.ones(4)))
        return block(x) * cache[0] + block(x.detach())

    return torch.autograd.grad(checkpoint(layer, x := leaf()).sum(), x)


@scenario
def test_the_block_handles_an_operators_error(wrap):
    @wrap
    def block(x, index):
        try:
            return x.sin()[index].exp()
        except IndexError:
            return second_half(x)

    x = leaf()
    return [torch.autograd.grad(checkpoint(block, x, torch.tensor([at])).sum(), x) for at in (1, 7)]


@scenario
def test_one_of_two_calls_has_had_its_backward(wrap):
    state = {"name": "a"}
    block = wrap(lambda x: second_half(x) if state["name"] else x)
    first, second = checkpoint(lambda x, y: (block(x), block(y)), x := leaf(), y := leaf())
    first.sum().backward()
    state["name"] = "b"
    second.sum().backward()
    return x.grad, y.grad

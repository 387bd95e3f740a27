"""Calls inside `torch.utils.checkpoint`, whose recomputation must save the very tensors that its first pass did.

A graph saves other tensors than eager, or than any other graph. So the first pass notes what each call ran, and the
recomputation runs that again. It stops at its last saved tensor, where eager has repeated just the effects before that
point. So only a call that is one graph, with no effects, runs compiled.
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from framejit.frames.detours import as_arguments
from framejit.frames.hook import RUN_ORIGINAL, Failure, call_users
from framejit.frames.sites import Call, Site
from framejit.guards.kinds import Guard, Is
from framejit.guards.sources import Computed
from framejit.support import original_builtins, weak
from framejit.support.nested import tensors_in
from framejit.torch_internals import accelerators, autograd_state, checkpoints
from framejit.torch_internals.dispatch import without_saved_tensor_hooks
from framejit.tracer.segment import Segment

globals()["__builtins__"] = original_builtins.BUILTINS

# With this guard a call inside a checkpoint misses, and so comes to `run`.
OUTSIDE = Is(Computed(checkpoints.is_inside, template="whether a checkpoint is running"), False)
# Of each segment that has the guard: whether it may run compiled there.
_is_repeatable: weakref.WeakKeyDictionary[Callable[..., Any], bool] = weak.table(weakref.WeakKeyDictionary())


def guards_for(site: Site, segment: Segment) -> list[Guard]:
    goes_on = site.is_start and segment.ending is not None and torch.is_grad_enabled()
    return [OUTSIDE] if goes_on or segment.tx.graph.exits.has_gradients else []


def note_guarded(function: Callable[..., Any], segment: Segment | None = None) -> None:
    if segment is None or segment.ending is not None or segment.code.has_effects:
        _is_repeatable[function] = False
    else:
        _is_repeatable[function] = not (segment.tx.graph.written_inputs or segment.tx.graph.exits.once)


class _Inputs:
    def __init__(self, values: Sequence[Any]) -> None:
        self.values, self._versions = values, _versions(values)

    @property
    def are_intact(self) -> bool:
        return self._versions == _versions(self.values)


def _versions(values: Sequence[Any]) -> list[int]:
    return [autograd_state.version(value) for value in values if isinstance(value, torch.Tensor)]


@dataclass
class _Compiled:
    """A call that ran compiled in the first pass."""

    function: Callable[..., Any]
    inputs: weakref.ref[_Inputs]  # their history leads to the block, so that must not own them
    saved_count: int


@dataclass
class _Calls:
    """A block's calls, by their code and the number of tensors saved before them. None stands for an eager one."""

    first: defaultdict[Hashable, list[_Compiled | None]] = field(default_factory=lambda: defaultdict(list))
    repeated: Counter[Hashable] = field(default_factory=Counter)


def run(
    now: checkpoints.CheckpointPass,
    site: Site,
    slots: Sequence[Any],
    compile_version: Callable[[], Call | None],
    report_refusal: Callable[[], None],
) -> Any:
    """What a segment cache gives for this call."""
    if not site.is_start:
        return RUN_ORIGINAL
    calls = vars(now.block).setdefault("framejit_calls", _Calls())
    key = site.position[0].listing.code, now.saved_count
    with without_saved_tensor_hooks():
        found = site.cache.find(*slots) or (compile_version() if now.recomputation is None else None)
    if found is not None and found[0] not in _is_repeatable:
        return found[0](*found[1])
    if now.recomputation is not None:
        turn = calls.repeated[now.recomputation, key]
        calls.repeated[now.recomputation, key] += 1
        if turn >= len(calls.first[key]) or (first := calls.first[key][turn]) is None:
            return RUN_ORIGINAL
        return found[0](*found[1]) if found and found[0] is first.function else _run_changed(first, slots)
    calls.first[key].append(None)
    if found is None:
        return RUN_ORIGINAL
    if not _is_repeatable[found[0]]:
        report_refusal()
        return RUN_ORIGINAL
    inputs, before = _Inputs(found[1]), now.saved_count
    if type(result := found[0](*found[1])) is not Failure:  # or else CPython replays it
        now.keep_with_saved(before, inputs)
        calls.first[key][-1] = _Compiled(found[0], weakref.ref(inputs), now.saved_count - before)
    return result


def _run_changed(first: _Compiled, slots: Sequence[Any]) -> Any:
    """The call now takes another path. Its first graph saves the tensors, and CPython gives the effects and result."""
    outcome = _save_again(first)
    args, kwargs = as_arguments(*slots)
    with without_saved_tensor_hooks():
        result = call_users(lambda: slots[0](*args, **kwargs))
    if type(outcome) is Failure:  # which is also how the recomputation stops early
        raise outcome.take_error()
    return result


def _save_again(first: _Compiled) -> Any:
    if (inputs := first.inputs()) is None:  # no backward is left that would read what it saved
        for _ in range(first.saved_count):
            autograd_state.saved_tensor_hooks()[0](torch.empty(0))
        return None
    if not inputs.are_intact:
        raise RuntimeError(
            "a jitted call takes another path when its checkpoint recomputes it, and one of its inputs has been "
            "modified by an inplace operation"
        )
    generators = accelerators.generators({tensor.device for tensor in tensors_in(inputs.values)})
    states = [generator.get_state() for generator in generators]
    outcome = first.function(*inputs.values)
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    return outcome

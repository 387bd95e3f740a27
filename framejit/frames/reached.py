"""What gets compiled while a method of a jitted module runs: the modules that it calls, and its busiest helpers.

A *helper* is a function that takes a tensor and is called again and again, as `generate` calls its logits processors
for each token. Nobody has asked for it to be compiled, so that happens only where it can change nothing but the speed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType
from typing import Any

import torch

from framejit.frames.hook import MODULE_ENTRIES, RUN_ORIGINAL
from framejit.frames.runner import Copies, Runner
from framejit.frames.sites import Call, Site
from framejit.guards.program import SegmentCache
from framejit.support import original_builtins
from framejit.support.errors import FramejitError
from framejit.support.records import Record
from framejit.torch_internals.autograd_state import has_saved_tensor_hooks_installed
from framejit.tracer.origins import is_users
from framejit.tracer.policy import Policy
from framejit.tracer.segment import Segment
from framejit.variables import TensorValue

globals()["__builtins__"] = original_builtins.BUILTINS

REPEATS = 32  # of a helper, over all calls of the methods, after which it is compiled
_FEWEST_OPERATORS = 3
_MOST_HELPERS = 256


class _Unsuitable(FramejitError):
    """The helper is left to CPython from now on."""


class Helpers(Runner):
    """It has a record of its own, and never warns or raises about what it leaves uncompiled."""

    def __init__(self, main: Runner) -> None:
        options = replace(main.options, fullgraph=False, dynamic=True, max_versions=None)
        super().__init__(options, Record(f"the helpers of {main.record.name}"))

    def reset(self) -> None:
        super().reset()
        self._policy = replace(self._policy, is_for_helper=True)
        self._repeats: dict[int, tuple[CodeType, int]] = {}  # by the code's id, which is quicker to hash
        self._compiled: dict[int, Site] = {}

    def cache_of(self, code: CodeType, is_repeat: bool) -> SegmentCache | None:
        if (site := self._compiled.get(id(code))) is not None:
            return site.cache if site.compiles >= 0 else None
        _, count = self._repeats.get(id(code), (code, 0))
        if is_repeat and (count or len(self._repeats) < _MOST_HELPERS):
            self._repeats[id(code)] = code, count + 1
            if count + 1 >= REPEATS:
                self._compiled[id(code)] = self._start_of(code)
        return None

    def _compile_on_miss(self, site: Site, slots: Sequence[Any]) -> Call | None:
        return None if self.on_miss == "raise" else super()._compile_on_miss(site, slots)

    def _warn_once(self, consequence: str) -> None:
        pass

    def _compile(self, site: Site, slots: Sequence[Any], copies: Copies) -> Call | None:
        try:
            return super()._compile(site, slots, copies)
        except _Unsuitable:
            site.compiles = -1
            return None

    def _trace(self, site: Site, slots: Sequence[Any], policy: Policy, copies: Copies) -> Segment:
        segment = super()._trace(site, slots, policy, copies)
        if not _is_suitable(segment):
            raise _Unsuitable
        return segment


def _is_suitable(segment: Segment) -> bool:
    tx, graph = segment.tx, segment.tx.graph
    is_whole = segment.ending is None and graph.operator_count >= _FEWEST_OPERATORS
    is_pure = not (tx.has_effects or graph.written_inputs or graph.random or graph.exits.has_gradients)
    # On a GPU, compiling takes seconds, and the host has time to spare while the model's kernels run.
    return is_whole and is_pure and all(x.real.is_cpu for x in graph.inputs.values() if isinstance(x, TensorValue))


@dataclass
class Reached:
    """What the hook asks during one call of a method, and the calls of other methods inside it."""

    _runner: Runner
    _helpers: Helpers | None
    _seen: set[int] = field(default_factory=set, compare=False)

    @property
    def finish(self) -> Callable[..., Any]:
        return self._runner.finish

    def entry(self, code: CodeType) -> Callable[..., Any] | None:
        if has_saved_tensor_hooks_installed():
            return None
        if code.co_name in MODULE_ENTRIES:
            return self._call_module
        if self._helpers is None or not is_users(code.co_filename):
            return None
        is_repeat = id(code) in self._seen
        self._seen.add(id(code))
        return self._helpers.cache_of(code, is_repeat)

    def _call_module(self, function: FunctionType, /, *parameters: Any) -> Any:
        if not (parameters and issubclass(type(parameters[0]), torch.nn.Module)):
            return RUN_ORIGINAL
        return self._runner.module_entry(function.__code__, type(parameters[0]))(function, *parameters)

"""Describes a graph with gradients for the disk cache, so that a warm start need not record it.

What is stored serves the kinds of backward pass that had run by then. Any other needs the recording, so the first such
pass records the graph after all, and the stored stages take over what the new ones can do.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from framejit.aten import pipeline
from framejit.aten.autograd import late, stages
from framejit.aten.record.graphs import Consumer
from framejit.aten.run.deferred import Deferred, WithEagersErrors
from framejit.aten.run.rerun import Rerun
from framejit.aten.run.stage_node import CompiledStage, Forms, Route
from framejit.aten.run.steps import StepCodec
from framejit.support import interrupts
from framejit.support.backend_contract import CompiledGraph
from framejit.support.errors import InternalError
from framejit.torch_internals import autograd_state, switches

_FIRST_PLAIN_FIELD = [field.name for field in dataclasses.fields(CompiledStage)].index("bits")


def settings(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """What planning gradients depends on, besides the graph and torch's switches."""
    bucket_bytes = module.meta["bucket_bytes"] = autograd_state.gradient_bucket_bytes()
    dtypes = [_as_planned(real).grad_dtype for real in inputs if isinstance(real, torch.Tensor)]
    return f"{bucket_bytes} {stages.LEAST_STAGE_BYTES} {pipeline.MOST_EAGER_OPERATORS} {dtypes}"


def _as_planned(real: Any) -> Any:
    """All that planning asks of a real input. The tensor itself must not be kept."""
    if not isinstance(real, torch.Tensor):
        return real
    is_inference, dtype = real.is_inference(), real.grad_dtype if real.is_leaf and real.requires_grad else None
    flags = {"requires_grad": real.requires_grad, "is_leaf": real.is_leaf, "grad_dtype": dtype}
    return types.SimpleNamespace(**flags, is_inference=lambda: is_inference)


def _plain_fields(stage: CompiledStage) -> list[Any]:
    return [getattr(stage, field.name) for field in dataclasses.fields(stage)[_FIRST_PLAIN_FIELD:]]


def _plain_parts(route: Route) -> list[Any]:
    return [route.forms, route.takes, sorted(route.watches), route.spends]


class TrainingCodec(StepCodec):
    def __init__(
        self,
        graphs: Sequence[CompiledGraph],
        module: fx.GraphModule,
        inputs: Sequence[Any],
        consumer: Callable[[], Consumer],
    ) -> None:
        super().__init__(graphs)
        self._module, self._inputs, self._consumer = module, [*map(_as_planned, inputs)], consumer
        self._rerun: Rerun
        self._stages: list[CompiledStage] = []
        self._lock = threading.RLock()
        self._recorded: Sequence[CompiledStage] | None = None

    def describe(self, step: Any) -> tuple[Any, ...]:
        if isinstance(rerun := getattr(step, "__self__", None), Rerun):
            return "snapshot", *(getattr(rerun, field.name) for field in dataclasses.fields(rerun)[1:])
        if not isinstance(step, CompiledStage):
            return super().describe(step)
        routes = [(request, self._describe_route(route)) for request, route in step.asked.copy().items()]
        return "stage", self._describe_route(step.whole), routes, _plain_fields(step)

    def _describe_route(self, route: Route) -> list[Any]:
        backward = route.backward.unchecked if isinstance(route.backward, WithEagersErrors) else route.backward
        compiled = backward.compiled if isinstance(backward, Deferred) else backward
        self._is_partial |= compiled is None
        return [compiled and self.describe(compiled), backward is not route.backward, *_plain_parts(route)]

    def restore(self, description: Sequence[Any]) -> Callable[..., Any]:
        kind, *fields = description
        if kind == "snapshot":
            self._rerun = Rerun(pipeline.as_rerun(self._module), *fields)
            return self._rerun.snapshot
        return self._restore_stage(*fields) if kind == "stage" else super().restore(description)

    def _restore_stage(self, whole: Sequence[Any], routes: Sequence[Any], fields: Sequence[Any]) -> CompiledStage:
        number = len(self._stages)

        def when_recorded(name: str) -> Callable[..., Any]:
            return lambda *args: getattr(self._recorded_stages()[number], name)(*args)

        def route_towards(wanted: int, forms: Forms | None, numbers: Sequence[Any]) -> Route:
            return asked.get((wanted, forms)) or when_recorded("route_towards")(wanted, forms, numbers)

        asked = {
            request: self._restore_route(functools.partial(when_recorded("route_towards"), *request, ()), *route)
            for request, route in routes
        }
        usual = self._restore_route(lambda: self._recorded_stages()[number].whole, *whole)
        others = when_recorded("derivative"), when_recorded("eager_backward")
        self._stages.append(CompiledStage(usual, route_towards, *others, asked, *fields))
        return self._stages[-1]

    def _restore_route(self, recorded: Callable[[], Route], program: Any, is_checked: bool, *parts: Any) -> Route:
        def when_recorded(*inputs: Any) -> Any:
            return recorded().backward(*inputs)

        backward = when_recorded if program is None else self.restore(program)
        backward = WithEagersErrors(backward, when_recorded) if program and is_checked else backward
        forms, takes, watches, spends = parts
        return Route(backward, lambda *inputs: recorded().interpreted(*inputs), forms, takes, watches, spends=spends)

    def _recorded_stages(self) -> Sequence[CompiledStage]:
        def record() -> None:
            with self._lock:
                self._recorded = self._recorded or late.attempt(self._record)

        if self._recorded is None:
            interrupts.uninterrupted(record)
        if self._recorded is None:
            raise InternalError("a graph from the disk cache could not be recorded for this backward pass")
        return self._recorded

    def _record(self) -> list[CompiledStage]:
        rerun, module = self._rerun, self._module
        with switches.applied(switches.WRITABLE, rerun.settings), torch.set_grad_enabled(rerun.grad_enabled):
            training = pipeline.plan_graph(module, self._inputs, module.meta["shapes"], self._consumer()).training
        assert training is not None
        recorded = [attached.compiled for attached in training.attached.values()]
        old, new = ([(_plain_fields(x), _plain_parts(x.whole)) for x in group] for group in (self._stages, recorded))
        assert old == new, "the stored stages differ"
        training.rerun = rerun
        for (key, attached), stored in zip(training.attached.items(), self._stages, strict=True):
            training.attached[key] = attached._replace(compiled=stored)  # a derivative finds saved tensors by these
            stored.whole = stored.whole._replace(freeing=attached.compiled.whole.freeing)
            stored.asked.clear()  # they lack `freeing`
        return recorded

"""Watches over a backend: checks its graphs against eager, and writes out the ones that it fails on."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import fx

from framejit.diagnostics import compare, repro
from framejit.diagnostics.shrink import Shrinker
from framejit.support import interrupts, settings
from framejit.support.backend_contract import Backend, CompiledGraph
from framejit.support.errors import InternalError, VerificationError


def supervised(backend: Backend, *, verify: bool) -> Backend:
    def compile_fn(graph_module: fx.GraphModule, example_inputs: list[Any]) -> CompiledGraph:
        # The backend may rewrite the module that it is given.
        captured = _copy_of(graph_module)
        try:
            compiled = backend.compile_fn(graph_module, example_inputs)
        except Exception as error:
            if (folder := settings.repro_folder()) and not interrupts.is_from_signal(error):
                script = _write_out(Shrinker(captured, example_inputs, backend), backend, folder)
                raise InternalError(f"{type(error).__name__}: {error}\n{script}") from error
            raise
        return _Checked(captured, compiled, backend) if verify else compiled

    return dataclasses.replace(backend, compile_fn=compile_fn)


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    subgraphs = {name: _copy_of(child) for name, child in module.named_children() if isinstance(child, fx.GraphModule)}
    return fx.GraphModule(subgraphs, graph)


class _Checked:
    """Compares with eager before each call, until one has passed."""

    def __init__(self, captured: fx.GraphModule, compiled: CompiledGraph, backend: Backend) -> None:
        self._unverified: fx.GraphModule | None = captured
        self._compiled, self._backend = compiled, backend

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if (captured := self._unverified) is not None:
            try:
                tolerance = compare.tolerance_of(captured.graph.nodes)
                # It takes any exception for a result to compare, so signals wait.
                found = interrupts.uninterrupted(
                    compare.difference, captured.forward, self._compiled, inputs, tolerance
                )
            except compare.EagerRaised:
                return self._compiled(*inputs)
            if found is not None:
                raise VerificationError(_account(found, Shrinker(captured, inputs, self._backend), self._backend))
            self._unverified = None
        return self._compiled(*inputs)


def _account(difference: str, shrinker: Shrinker, backend: Backend) -> str:
    lines = [f"the graph that backend {backend.name!r} compiled disagrees with eager: {difference}"]
    if (node := shrinker.culprit) is not None:
        location = node.meta["location"]
        culprit = getattr(node.target, "__name__", node.target)
        lines.append(f"The first operator that differs is {culprit}, at {location}")
        lines.append(f"    {location.text}")
    if folder := settings.repro_folder():
        lines.append(_write_out(shrinker, backend, folder))
    else:
        lines.append("Set FRAMEJIT_REPRO_DIR to a folder to get a small script that reproduces this.")
    return "\n".join(lines)


def _write_out(shrinker: Shrinker, backend: Backend, folder: Path) -> str:
    try:
        path = repro.write_script(shrinker.smallest_case(), backend, folder)
    except OSError as error:
        return f"No script could be written: {error}"
    return f"{path} reproduces this." if shrinker.culprit else f"{path} holds the graph, which did not fail on its own."

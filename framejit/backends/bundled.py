"""The backends that come with framejit. Each imports what it needs when it first compiles."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from framejit.support import system
from framejit.support.backend_contract import Backend, CompiledGraph, record_of
from framejit.support.errors import FramejitWarning
from framejit.torch_internals.accelerators import GPU

if TYPE_CHECKING:
    from torch.fx import Graph, GraphModule


def native(*, fallback: Iterable[str] = (), cuda_graphs: bool = False) -> Backend:
    """The default backend, with options.

    `fallback` names operators that call ATen, so their results are bitwise eager's. A name is that of a function in
    `torch`, `torch.nn.functional` or `torch.ops.aten`, such as "rms_norm". With `cuda_graphs`, static graphs on CUDA
    tensors are replayed as CUDA graphs.
    """
    if isinstance(fallback, str):
        raise TypeError(f"fallback is a list of operator names: write fallback=[{fallback!r}]")
    compile_fn = functools.partial(_compile_native, frozenset(map(_operator_name, fallback)), cuda_graphs)
    return Backend("native", compile_fn, symbolic_sizes=True, transactional=True, regions=True)


def _operator_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"fallback takes the names of operators, not {name!r}")
    bare = name.removeprefix("aten.").removeprefix("aten::")
    if not any(callable(getattr(home, bare, None)) for home in (torch.ops.aten, torch, torch.nn.functional)):
        raise ValueError(f"fallback names {name!r}, which is not in torch, torch.nn.functional or torch.ops.aten")
    return bare


def _compile_eager(module: GraphModule, inputs: list[Any]) -> CompiledGraph:
    return module.forward


def _compile_aten(module: GraphModule, inputs: list[Any]) -> CompiledGraph:
    from framejit.aten.record.graphs import Consumer
    from framejit.aten.run.interpreter import interpret
    from framejit.backends.functional import compile_functional

    return compile_functional(module, inputs, Consumer(interpret))


def _may_run_generated_code() -> bool:
    """LLVM aborts the process if it tries in vain. Asked for each graph, since a process can give up the right."""
    if not (allowed := system.allows_executable_memory()):
        _warn_once_of_no_kernels()
    return allowed


@functools.cache
def _warn_once_of_no_kernels() -> None:
    message = (
        "this process may not make memory executable, as under systemd's MemoryDenyWriteExecute, "
        "so framejit generates no kernels and runs each graph's operators through ATen"
    )
    warnings.warn(message, FramejitWarning, 2)


def _compile_native(
    fallbacks: frozenset[str], cuda_graphs: bool, module: GraphModule, inputs: list[Any]
) -> CompiledGraph:
    from framejit.aten.run.steps import describe_steps, restore_steps
    from framejit.compiler.program_cache import CachedProgram
    from framejit.shapes import ShapeContext

    if not _may_run_generated_code():
        return _compile_aten(module, inputs)
    record, shapes = record_of(module), module.meta.setdefault("shapes", ShapeContext())
    with record.owner.phase("load"):
        cached = CachedProgram.of_captured(module, inputs, fallbacks, record)
        if (known := cached.read()) is not None:
            blueprint, steps = known
            return restore_steps(steps, blueprint.link())

    from framejit import compiler
    from framejit.aten.record.graphs import Consumer
    from framejit.aten.run.interpreter import interpret
    from framejit.backends.functional import compile_functional

    blueprints = {}

    def compile_graph(graph: Graph) -> CompiledGraph:
        if not _may_run_generated_code():  # a backward graph is compiled later
            return interpret(graph)
        program, blueprints[program] = compiler.compile_graph(graph, record, shapes, cuda_graphs)
        return program

    defers = not module.meta.get("in_background")
    consumer = Consumer(compile_graph, compiler.is_lowered, fallbacks, defers, fuses_attention_on=frozenset({GPU}))
    compiled = compile_functional(module, inputs, consumer)
    if len(blueprints) == 1:
        ((program, only),) = blueprints.items()
        if only is not None and (steps := describe_steps(compiled, program)) is not None:
            cached.write(only, steps)
    return compiled


BUNDLED = (
    Backend("eager", _compile_eager, symbolic_sizes=True),
    Backend("aten", _compile_aten, symbolic_sizes=True, transactional=True, regions=True),
    native(),
)

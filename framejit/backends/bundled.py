"""The backends that come with framejit. Each imports what it needs when it first compiles."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from framejit.support import system
from framejit.support.backend_contract import Backend, CompiledGraph
from framejit.support.errors import FramejitWarning

if TYPE_CHECKING:
    from torch.fx import GraphModule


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
    from framejit.backends.generating import Generation

    if not _may_run_generated_code():
        return _compile_aten(module, inputs)
    return Generation(module, fallbacks, cuda_graphs, _may_run_generated_code).compile_or_load(inputs)


BUNDLED = (
    Backend("eager", _compile_eager, symbolic_sizes=True),
    Backend("aten", _compile_aten, symbolic_sizes=True, transactional=True, regions=True),
    native(),
)

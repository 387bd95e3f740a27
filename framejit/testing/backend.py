"""The GPU's half of the kernel compiler, as a backend for CPU tensors."""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from framejit.aten.record.graphs import Consumer
from framejit.backends.functional import compile_functional
from framejit.compiler import is_lowered
from framejit.compiler.gpu.contract import Gpu
from framejit.compiler.gpu.loader import compile_with_gpus
from framejit.support.backend_contract import Backend, CompiledGraph, record_of
from framejit.testing.interpreter import Interpreter


class _CallableBackend(Backend):
    """It declares what it accepts to `jit`, and is a plain `compile_fn` to everyone else."""

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> CompiledGraph:
        return self.compile_fn(module, inputs)


def backend_on(gpu: Gpu) -> _CallableBackend:
    """A backend that runs the kernels for `gpu.device` on this stand-in for a GPU."""

    def compile_fn(module: fx.GraphModule, inputs: list[Any]) -> CompiledGraph:
        compile_graph = functools.partial(
            compile_with_gpus, record=record_of(module), other_targets={}, gpus={gpu.device: gpu}
        )
        consumer = Consumer(compile_graph, is_lowered, fuses_attention_on=frozenset({gpu.device.type}))
        return compile_functional(module, inputs, consumer)

    return _CallableBackend("triton_interpreter", compile_fn, symbolic_sizes=True, transactional=True, regions=True)


triton_interpreter = backend_on(Interpreter())

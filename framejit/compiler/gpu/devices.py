"""Finds the GPUs of a graph that kernels can be generated for, and says once why any other device is left to ATen."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Iterable

import torch
from torch import fx

from framejit.compiler.gpu.contract import Gpu
from framejit.support.errors import FramejitWarning
from framejit.support.nested import leaves

_LEAST_CAPABILITY = (8, 0)
_LEAST_TRITON = (3, 6)


def devices_of(graph: fx.Graph) -> set[torch.device]:
    """The devices of a graph's tensors, besides the CPU."""
    examples = leaves([node.meta.get("val") for node in graph.nodes])
    return {device for device in {x.device for x in examples if isinstance(x, torch.Tensor)} if device.type != "cpu"}


def find_gpus(devices: Iterable[torch.device]) -> dict[torch.device, Gpu]:
    """All the CUDA devices among these, or none."""
    obstacles = {device: _obstacle(device) for device in devices}
    for obstacle in filter(None, obstacles.values()):
        _say_once(obstacle)
    cuda = [device for device in obstacles if device.type == "cuda"]
    return {} if any(obstacles[device] for device in cuda) else {device: _gpu(device) for device in cuda}


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it has no code generator for {device.type} tensors"
    if torch.version.hip:
        return "it generates code for NVIDIA's GPUs only"
    if not _has_triton():
        return "CUDA kernels need Triton 3.6 or later: pip install 'framejit[gpu]'"
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return "Triton needs a GPU of compute capability 8.0 or later"
    return _failed_self_test(device)


@functools.cache
def _failed_self_test(device: torch.device) -> str | None:
    from framejit.compiler.gpu.self_test import failure

    gpu = _gpu(device)
    return (found := failure(gpu)) and f"generated code failed its self-test on {gpu.kind}: {found}"


def _has_triton() -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) >= _LEAST_TRITON


@functools.cache
def _say_once(obstacle: str) -> None:
    warnings.warn(f"framejit runs these operators through ATen, unfused, because {obstacle}.", FramejitWarning, 2)


@functools.cache
def _gpu(device: torch.device) -> Gpu:
    from framejit.compiler.gpu.driver import CudaGpu

    return CudaGpu(device)

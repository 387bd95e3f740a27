"""What the device-neutral parts of framejit need to know of torch's GPUs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

GPU = "cuda"  # the device type that framejit generates code for, beside the CPU
FIXED_QUESTIONS = (
    *(torch.cuda.is_available, torch.cuda.device_count, torch.backends.mps.is_available, torch.xpu.is_available),
    *(torch.mtia.is_available, torch.accelerator.is_available, torch.accelerator.current_accelerator),
)


def device_of_tensor_type(tensor_type: Any) -> str:
    """The device type of a class such as `torch.FloatTensor`."""
    return GPU if tensor_type.is_cuda else "cpu"


def wait_for_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default generators that a graph with inputs on these devices may draw from. It starts no GPU."""
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    indices = {device.index for device in devices if device.type == GPU} or {torch.cuda.current_device()}
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in indices)]

"""The state of torch's switches when a trace began, which its guards require again."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from framejit.guards import _evaluator
from framejit.torch_internals import switches
from framejit.torch_internals.dispatch import default_device, function_modes_apply

_evaluator.set_settings(*switches.all_codes)


class TorchState(NamedTuple):
    codes: bytes  # what the evaluator compares
    values: tuple[Any, ...]
    obstacle: str | None  # what is active that keeps code from being traced
    default_device: torch.device | None  # not among the codes: it needs a guard of its own

    def change_since(self, earlier: TorchState) -> str:
        for switch, before, after in zip(switches.ALL, earlier.values, self.values, strict=True):
            if before != after and switch.is_obstacle:
                return f"{switch.name} is {'now' if after > before else 'no longer'} active"
            if before != after:
                return f"{switch.name} changed from {before} to {after}"
        return "torch's settings changed"

    def __str__(self) -> str:
        is_on = self.values[switches.ALL.index(switches.GRAD_MODE)]
        return f"grad mode is {'on' if is_on else 'off'}, and torch's other settings are unchanged"


def snapshot() -> TorchState:
    values, device = switches.read(switches.ALL), default_device()
    active = [switch for switch, value in zip(switches.ALL, values, strict=True) if switch.is_obstacle and value]
    if device is not None or not function_modes_apply():
        active = [switch for switch in active if switch is not switches.FUNCTION_MODE]
    return TorchState(switches.all_codes(), tuple(values), active[0].name if active else None, device)

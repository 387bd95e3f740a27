"""Measures, in this process, an import, compiling a program of a given size, or a server's first requests."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any


def import_times() -> dict[str, float]:
    start = time.perf_counter()
    import torch  # noqa: F401

    middle = time.perf_counter()
    import framejit

    imported = time.perf_counter()
    framejit.jit(lambda x: x)
    return {"torch": middle - start, "framejit": imported - middle, "jit": time.perf_counter() - middle}


def compile_cost(kind: str, size: int) -> dict[str, Any]:
    """A compile of another small program comes first, so that costs paid once cannot hide the growth."""
    import torch

    import framejit
    from benchmarks.memory import peak_bytes

    def stack(depth: int, width: int) -> torch.nn.Module:
        def block() -> torch.nn.Module:
            linear, norm = torch.nn.Linear, torch.nn.LayerNorm
            return torch.nn.Sequential(norm(width), linear(width, 2 * width), torch.nn.GELU(), linear(2 * width, width))

        return torch.nn.Sequential(*(block() for _ in range(depth))).requires_grad_(False)

    def loop(x: torch.Tensor) -> torch.Tensor:
        for _ in range(size):
            x = x + 0.01 * torch.sin(x)
        return x

    framejit.jit(stack(1, 48))(torch.randn(4, 48))
    jitted, x = framejit.jit(stack(size, 64) if kind == "layers" else loop), torch.randn(16, 64)
    seconds = []

    def first_call() -> None:
        start = time.perf_counter()
        jitted(x)
        seconds.append(time.perf_counter() - start)

    return {"bytes": peak_bytes(first_call), "seconds": seconds[0]}


def first_requests() -> dict[str, float]:
    """Three prompts of different shapes, with 8 new tokens each: the first time, and once they are compiled."""
    import torch

    import framejit
    from benchmarks import pretrained
    from benchmarks.case import Setting

    setting = Setting("cpu", from_configs=False)
    model = pretrained.load("smollm2", setting)
    prompts = [pretrained.tokens(*shape, setting) for shape in ((1, 8), (1, 20), (3, 12))]

    def serve(server: Any) -> tuple[float, list[Any]]:
        start, options = time.perf_counter(), {"do_sample": False, "min_new_tokens": 8, "max_new_tokens": 8}
        answers = [server.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist() for ids in prompts]
        return time.perf_counter() - start, answers

    jitted, (_, expected) = framejit.jit(model), serve(model)
    (first, answers), *_, (compiled, _) = [serve(jitted) for _ in range(4)]  # helpers are compiled once they are hot
    assert answers == expected, "the tokens differ from eager's"
    return {"first": first, "compiled": compiled}


if __name__ == "__main__":
    kind, size = json.loads(sys.argv[1])
    measure = {"import": import_times, "first-requests": first_requests}.get(kind, lambda: compile_cost(kind, size))
    Path(sys.argv[2]).write_text(json.dumps(measure()))

"""Measures one workload in this process. It reads a Job as JSON from its argument, and writes results as JSON."""

from __future__ import annotations

import functools
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import catalog, contenders
from benchmarks.case import Case, Setting, Step
from benchmarks.jobs import RESULTS, Job
from benchmarks.memory import peak_bytes, return_freed_memory

_TURN_SECONDS = 0.03
_SPIN_SECONDS = 0.3  # idle threads of torch and of ONNX Runtime spin for a while, and would slow each other
_TOLERANCE = 2e-3  # of the largest magnitude in a tensor


class Entrant:
    """One contender in one workload."""

    def __init__(self, name: str, job: Job, case: Case) -> None:
        self.name, self.job, self.case = name, job, case
        self.figures: dict[str, Any] = {}
        self.times: list[float] = []
        self.calls_per_turn = 1
        self._synchronize = torch.get_device_module(job.device).synchronize
        self._started = 0.0

    def first_call(self) -> Any:
        self.step = self._bind()
        result = self.step(0)
        self._synchronize()
        self.figures["first_result_s"] = time.perf_counter() - self._started
        return result

    def _bind(self) -> Step:
        if self.name in self.case.variants:
            return self.case.variants[self.name]()
        if self.name == catalog.ONNX_RUNTIME:
            weights = "random" if self.job.from_configs else "pretrained"
            return contenders.onnx_step(self.case, RESULTS / "onnx" / f"{self.job.workload}-{weights}.onnx")
        return self.case.bind(self._wrap)

    def _wrap(self, target: Any) -> Any:
        self._started = self._started or time.perf_counter()
        return contenders.wrap(self.name, self.case, target)

    def warm_up(self) -> list[list[torch.Tensor]]:
        """Make the first calls, and keep their results."""
        results = (self.step(number) if number else self.first_call() for number in range(self.case.checked_steps))
        # CUDA graphs may reuse the memory of a result.
        return [[tensor.detach().clone() for tensor in tree_leaves(result)] for result in results]

    def calibrate(self) -> None:
        while self._time(0) * self.calls_per_turn < _TURN_SECONDS:
            self.calls_per_turn *= 2

    def take_turn(self, number: int) -> None:
        pause = _SPIN_SECONDS if self.name == catalog.ONNX_RUNTIME else 0
        time.sleep(pause)
        self.times.append(self.counting_graphs(lambda: self._time(number)))
        time.sleep(pause)

    def counting_graphs(self, action: Callable[[], Any]) -> Any:
        before = contenders.graph_count(self.name) if self._may_import else 0
        result = action()
        if (after := contenders.graph_count(self.name)) is not None:
            self.figures["graphs"] = self.figures.get("graphs", 0) + after - before
        return result

    @property
    def _may_import(self) -> bool:
        """The compiler's imports belong to the first call's time, if it is the one being measured."""
        return self.name != self.job.contenders[0] or "first_result_s" in self.figures

    def _time(self, number: int) -> float:
        step, calls = self.step, range(self.calls_per_turn)
        self._synchronize()
        start = time.perf_counter()
        for _ in calls:
            step(number)
        self._synchronize()
        return (time.perf_counter() - start) / self.calls_per_turn


def check(name: str, actual: list[list[torch.Tensor]], expected: list[list[torch.Tensor]]) -> None:
    for number, (results, references) in enumerate(zip(actual, expected, strict=True)):
        for result, reference in zip(results, references, strict=True):
            allowed = _TOLERANCE * reference.abs().max().item() + 1e-6 if reference.is_floating_point() else 0
            describe = f"{name} differs from eager at step {number}: {{}}".format
            torch.testing.assert_close(result, reference, rtol=0, atol=allowed, msg=describe)


def steady(job: Job, case: Case) -> dict[str, dict[str, Any]]:
    names = [name for name in job.contenders if name != catalog.ONNX_RUNTIME or case.export]
    names += case.variants if catalog.FRAMEJIT in names else ()
    entrants = [Entrant(name, job, case) for name in names]
    # torch.compile's first call patches torch, which would make framejit compile again while it is being timed.
    order = sorted(entrants, key=lambda entrant: bool(case.distinct_steps) and entrant.name != catalog.PEER)
    results = {entrant.name: entrant.counting_graphs(entrant.warm_up) for entrant in order}
    wrong = {}
    for name, result in results.items():
        try:
            check(name, result, results[catalog.EAGER])
        except AssertionError:
            if name.startswith(catalog.FRAMEJIT):
                raise
            wrong[name] = {"note": "differs from eager"}
    results.clear()
    entrants = [entrant for entrant in entrants if entrant.name not in wrong]

    if case.distinct_steps:
        numbers = list(range(case.checked_steps, case.checked_steps + case.distinct_steps))
    else:
        numbers = [0] * job.rounds
        for entrant in entrants:
            entrant.calibrate()
    for turn, number in enumerate(numbers):
        first = turn % len(entrants)
        for entrant in entrants[first:] + entrants[:first]:
            entrant.take_turn(number)

    average = statistics.fmean if case.distinct_steps else statistics.median
    for entrant in entrants:
        entrant.figures["latency_s"] = seconds = average(entrant.times)
        entrant.figures["tokens_per_s"] = case.tokens / seconds or None
    if case.traffic is not None:
        from benchmarks.limits import least_seconds

        least, bound = least_seconds(case, job.device)
        for entrant in entrants:
            entrant.figures |= {"share_of_limit": least / entrant.figures["latency_s"], "limit": bound}
    return_freed_memory()
    for entrant in entrants:
        if entrant.name != catalog.ONNX_RUNTIME:  # it keeps its arena for good, so a call shows nothing
            peak = peak_bytes(functools.partial(entrant.step, numbers[-1]), job.device)
            entrant.figures["peak_bytes"] = None if peak is None else peak + contenders.kept_bytes(entrant.name)
    return {entrant.name: entrant.figures for entrant in entrants} | wrong


def measure(job: Job) -> dict[str, dict[str, Any]]:
    torch.manual_seed(0)
    build = getattr(importlib.import_module(f"benchmarks.workloads.{job.group}"), job.workload.replace("-", "_"))
    case = build(Setting(job.device, job.from_configs))
    with torch.set_grad_enabled(case.needs_grad):
        if job.rounds:
            return steady(job, case)
        entrant = Entrant(job.contenders[0], job, case)
        entrant.first_call()
        return {entrant.name: entrant.figures}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(Job(**json.loads(sys.argv[1])))))

"""Measures one workload in this process. It reads a Job as JSON from its argument, and writes results as JSON."""

from __future__ import annotations

import functools
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import catalog, contenders
from benchmarks.case import Case, Setting, Step, Training
from benchmarks.jobs import RESULTS, Job
from benchmarks.memory import peak_bytes, return_freed_memory

_TURN_SECONDS = 0.03
_SPIN_SECONDS = 0.3  # idle threads of each pool spin for a while, and would slow another pool's
_SLOW_SECONDS = 2  # an eager step that takes longer is timed only once
_TOLERANCE = 2e-3  # of the largest magnitude in a tensor
# Of the length of the whole change to the weights. Adam scales up gradients that are mere rounding, so it is wide.
_TRAINING_TOLERANCE = 0.03
_MOST_ERROR = 1.25  # times eager's, which itself changes by about as much with the order of a sum


class Entrant:
    """One contender in one workload."""

    def __init__(self, name: str, job: Job, case: Case) -> None:
        self.name, self.job, self.case = name, job, case
        self.figures: dict[str, Any] = {}
        self.times: list[float] = []
        self.calls_per_turn = 1
        self._synchronize = torch.get_device_module(job.device).synchronize
        self.weights: Sequence[torch.Tensor] = ()
        self._started = 0.0

    def first_call(self) -> Any:
        self.step = self._bind()
        if isinstance(self.step, Training):
            self.weights = self.step.weights
        self._first_weights = _flat(self.weights)
        result = self.step(0)
        self._synchronize()
        self.figures["first_result_s"] = time.perf_counter() - self._started
        return result

    def _bind(self) -> Step:
        if self.name in self.case.variants:
            return self.case.variants[self.name]()
        if self.name in (catalog.ONNX_RUNTIME, catalog.OPENVINO):
            model, weights = self.job.workload.split("-")[0], "random" if self.job.from_configs else "pretrained"
            bind = contenders.onnx_step if self.name == catalog.ONNX_RUNTIME else contenders.openvino_step
            return bind(self.case, RESULTS / "onnx" / f"{model}-{weights}.onnx")
        if self.name == catalog.JAX:
            return contenders.jax_step(self.job.workload, self._start_clock)
        return self.case.bind(self._wrap)

    def _start_clock(self) -> None:
        self._started = self._started or time.perf_counter()

    def _wrap(self, target: Any) -> Any:
        self._start_clock()
        return contenders.wrap(self.name, self.case, target)

    def warm_up(self) -> list[list[torch.Tensor]]:
        """Make the first calls, and keep their results."""
        results = []
        with contenders.compiling(self.name):
            for number in range(self.case.checked_steps):
                start = time.perf_counter()
                results.append(_kept(self.step(number) if number else self.first_call()))
                seconds = time.perf_counter() - start
        if self.name == catalog.EAGER and seconds > _SLOW_SECONDS and not self.case.distinct_steps:
            self.times.append(seconds)
        return results

    def learnt(self) -> torch.Tensor:
        return _flat(self.weights) - self._first_weights

    def calibrate(self) -> None:
        while self._time(0) * self.calls_per_turn < _TURN_SECONDS:
            self.calls_per_turn *= 2

    def take_turn(self, number: int) -> None:
        self.times.append(self.counting_graphs(lambda: self._time(number)))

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


def _kept(result: Any) -> list[torch.Tensor]:
    """Copies, since CUDA graphs may reuse the memory of a result."""
    return [leaf.detach().clone() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _flat(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in weights] or [torch.zeros(0)])


def check_training(name: str, learnt: torch.Tensor, expected: torch.Tensor, rounding: float = 1) -> None:
    error, length = (learnt - expected).norm().item(), expected.norm().item()
    if not error <= _TRAINING_TOLERANCE * rounding * length:
        raise AssertionError(f"{name} moves the weights {error:.3g} away from eager's, which moved by {length:.3g}")


def check(name: str, actual: list[list[torch.Tensor]], expected: list[list[torch.Tensor]], rounding: float = 1) -> None:
    for number, (results, references) in enumerate(zip(actual, expected, strict=True)):
        for result, reference in zip(results, references, strict=True):
            is_exact = not (reference.is_floating_point() or reference.is_complex())
            allowed = 0 if is_exact else _TOLERANCE * rounding * reference.abs().max().item() + 1e-6
            describe = f"{name} differs from eager at step {number}: {{}}".format
            torch.testing.assert_close(result, reference, rtol=0, atol=allowed, msg=describe)


def _check_against_float32(entrants: list[Entrant], results: dict[str, Any], reference: torch.Tensor) -> None:
    """Rivals quantise in their own ways, so their error is only reported."""
    errors = {name: ((steps[0][0] - reference).norm() / reference.norm()).item() for name, steps in results.items()}
    for entrant in entrants:
        entrant.figures["error"] = errors[entrant.name]
    if not errors.get(catalog.FRAMEJIT, 0) <= _MOST_ERROR * errors[catalog.EAGER]:
        raise AssertionError(f"framejit is further from float32's results than eager is: {errors}")


def _warm_up(entrants: list[Entrant], case: Case) -> list[str]:
    """Returns the rivals that differ from eager. JAX has data of its own, so it is not compared."""
    # torch.compile's first call patches torch, which would make framejit compile again while it is being timed.
    order = sorted(entrants, key=lambda entrant: bool(case.distinct_steps) and entrant.name != catalog.PEER)
    results = {entrant.name: entrant.counting_graphs(entrant.warm_up) for entrant in order}
    eager = next(entrant for entrant in entrants if entrant.name == catalog.EAGER)
    if case.reference:
        _check_against_float32(entrants, results, case.reference(0))
        return []
    wrong = []
    for entrant in (entrant for entrant in entrants if entrant.name != catalog.JAX):
        try:
            check(entrant.name, results[entrant.name], results[eager.name], case.rounding)
            check_training(entrant.name, entrant.learnt(), eager.learnt(), case.rounding)
        except AssertionError:
            if entrant.name.startswith(catalog.FRAMEJIT):
                raise
            wrong.append(entrant.name)
    return wrong


def _take_turns(entrants: list[Entrant], numbers: list[int]) -> None:
    previous = entrants[-1]
    for turn, number in enumerate(numbers):
        first = turn % len(entrants)
        for entrant in entrants[first:] + entrants[:first]:
            if entrant is not previous and {entrant.name, previous.name}.intersection(catalog.OWN_THREADS):
                time.sleep(_SPIN_SECONDS)
                entrant.step(number)  # wakes its threads and the processor again
            entrant.take_turn(number)
            previous = entrant


def steady(job: Job, case: Case) -> dict[str, dict[str, Any]]:
    names = [*job.contenders, *(case.variants if catalog.FRAMEJIT in job.contenders else ())]
    entrants = [Entrant(name, job, case) for name in names]
    wrong = {name: {"note": "differs from eager"} for name in _warm_up(entrants, case)}
    entrants = [entrant for entrant in entrants if entrant.name not in wrong]

    untimed = [entrant for entrant in entrants if not entrant.times]
    if case.distinct_steps:
        numbers = list(range(case.checked_steps, case.checked_steps + case.distinct_steps))
    else:
        numbers = [0] * job.rounds
        for entrant in untimed:
            entrant.calibrate()
    if untimed:
        _take_turns(untimed, numbers)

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
        if entrant.name not in catalog.OWN_THREADS:  # they keep their arenas for good, so a call shows nothing
            peak = peak_bytes(functools.partial(entrant.step, numbers[-1]), job.device)
            entrant.figures["peak_bytes"] = None if peak is None else peak + contenders.kept_bytes(entrant.name)
    figures = {entrant.name: entrant.figures for entrant in entrants} | wrong
    if job.llama_bench:
        from benchmarks import llama

        seconds = llama.seconds(job.llama_bench, RESULTS / "gguf", job.workload, case.tokens, torch.get_num_threads())
        figures[catalog.LLAMA] = {"latency_s": seconds, "tokens_per_s": case.tokens / seconds}
    return figures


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

"""Research jobs, written as their users write them. Each is a function from a `jit` to a Job."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.case import Case, Setting, Step, Training, Wrap
from benchmarks.workloads.research import derivatives, loops, numerics, training
from benchmarks.workloads.research.job import Job


def __getattr__(name: str) -> Callable[[Setting], Case]:
    for module in (derivatives, loops, numerics, training):
        if hasattr(module, name):
            return partial(_case, getattr(module, name))
    raise AttributeError(name)


def _case(build: Callable[[Wrap], Job], setting: Setting) -> Case:
    def seeded(wrap: Wrap) -> Job:
        torch.manual_seed(0)  # every contender gets the same weights, data and random numbers
        with torch.device(setting.device):
            return build(wrap)

    def bind(wrap: Wrap) -> Step:
        job = seeded(wrap)
        call, batches = job.call, job.batches
        if len(batches) == 1 and not job.weights:
            return lambda _: call(*batches[0])
        return Training(lambda _: [call(*batch) for batch in batches], job.weights)

    job = seeded(lambda target: target)
    return Case(bind, needs_grad=True, checked_steps=job.warm_steps, rounding=job.rounding)

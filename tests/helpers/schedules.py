"""Compares a jitted function with eager, and shows the schedules that the kernel compiler made for it."""

import contextlib
from unittest import mock

import torch

import framejit
from framejit.compiler.cpu import loader
from framejit.compiler.program_cache import CachedProgram
from framejit.compiler.schedule import Call, Launch, TemplateLaunch


def twin(x):
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach()).requires_grad_(x.requires_grad)


class Compiled:
    def __init__(self, function, dynamic=False):
        framejit.reset()
        self.function, self.schedules = function, []
        self._jitted = framejit.jit(function, fullgraph=True, dynamic=dynamic)

    def __call__(self, *args):
        with self.watching():
            return self._jitted(*args)

    @contextlib.contextmanager
    def watching(self):
        write_blueprint = loader.write_blueprint

        def keep(schedule, *args):
            self.schedules.append(schedule)
            return write_blueprint(schedule, *args)

        with (
            mock.patch.object(loader, "write_blueprint", keep),
            mock.patch.object(CachedProgram, "read", lambda _: None),
        ):
            yield

    def check(self, *args, **tolerance):
        """The results, their strides, and the arguments afterwards must be eager's."""
        ours, theirs = [twin(x) for x in args], [twin(x) for x in args]
        actual, expected = self(*ours), self.function(*theirs)
        torch.testing.assert_close((actual, ours), (expected, theirs), equal_nan=True, check_stride=True, **tolerance)
        return self

    def steps(self, kind):
        return [step for schedule in self.schedules for step in schedule.steps if isinstance(step, kind)]

    @property
    def kernels(self):
        """One for each launch."""
        return [launch.kernel for launch in self.steps(Launch)]

    @property
    def templates(self):
        return self.steps(TemplateLaunch)

    @property
    def fallbacks(self):
        return [str(call.function) for call in self.steps(Call) if isinstance(call.function, torch._ops.OpOverload)]


def generated(function, *args, dynamic=False, **tolerance):
    """Check a function that must become generated code alone."""
    compiled = Compiled(function, dynamic).check(*args, **tolerance)
    assert compiled.kernels or compiled.templates
    assert compiled.fallbacks == []
    return compiled

"""Runs a function plainly and jitted, on copies of its arguments, and compares all that a caller could observe."""

import copy
import dataclasses
import math
import types
from collections import deque

import torch

import framejit


def strides_in_use(tensor):
    """A stride addresses nothing in a dimension of size 1, or in an empty tensor."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same(actual, expected, where="result", seen=None):
    """Values, types, order, tensor metadata, and which parts are one object."""
    seen = {} if seen is None else seen
    assert type(actual).__qualname__ == type(expected).__qualname__, f"{where}: {actual!r} is not {expected!r}"
    if isinstance(expected, list | dict | set | deque | torch.Tensor) or hasattr(expected, "__dict__"):
        known = id(expected) in seen
        assert seen.setdefault(id(expected), (actual, expected))[0] is actual, f"{where}: should be an alias"
        assert seen.setdefault((id(actual),), expected) is expected, f"{where}: should not be an alias"
        if known:
            return
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{where}: {text}")
        assert strides_in_use(actual) == strides_in_use(expected), f"{where}: strides"
        assert actual.requires_grad == expected.requires_grad, f"{where}: requires_grad"
        assert actual.is_inference() == expected.is_inference(), f"{where}: is_inference"
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()), where, seen)
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), f"{where}: {actual!r} is not {expected!r}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]", seen)
    elif isinstance(expected, BaseException):
        assert str(actual) == str(expected), f"{where}: {actual!r} is not {expected!r}"
        assert_same(actual.__cause__, expected.__cause__, f"{where}.__cause__", seen)
        assert_same(actual.__context__, expected.__context__, f"{where}.__context__", seen)
    elif isinstance(expected, type | types.FunctionType):
        assert actual.__qualname__ == expected.__qualname__, where
    elif hasattr(expected, "__dict__") and (
        type(expected).__eq__ is object.__eq__ or dataclasses.is_dataclass(expected)
    ):
        assert_same(vars(actual), vars(expected), f"vars({where})", seen)
    elif type(expected).__name__ == "ndarray":
        assert_same(actual.tolist(), expected.tolist(), where)
    elif isinstance(expected, float):
        assert repr(actual) == repr(expected) or math.isclose(actual, expected, rel_tol=1e-5), f"{where}: {actual}"
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def outcome(function, *args, **kwargs):
    try:
        return "returned", function(*args, **kwargs)
    except framejit.FramejitError:
        raise
    except Exception as error:
        return "raised", error


class Differential:
    def __init__(self, function, backend="eager", **options):
        self.function = function
        self.jitted = framejit.jit(function, backend=backend, **options)

    @property
    def stats(self):
        return framejit.stats(self.jitted)

    @property
    def break_kinds(self):
        return sorted({cause.kind for cause in framejit.report(self.jitted).breaks})

    def check(self, *args, new_graphs=None, recompiles_on=None):
        """Compare one call, and give the jitted result. There must be a graph, unless `new_graphs` is 0."""
        before, observed = self.stats, []
        for function in (self.function, self.jitted):
            torch.manual_seed(0)
            arguments = copy.deepcopy(args)
            observed.append((outcome(function, *arguments), arguments, torch.is_grad_enabled(), torch.rand(1)))
        assert_same(observed[1], observed[0])
        if new_graphs is None:
            assert self.stats.graphs, "nothing was compiled"
        else:
            assert self.stats.graphs - before.graphs == new_graphs
        if recompiles_on is not None:
            assert recompiles_on in framejit.report(self.jitted).recompiles[-1].reason
        return observed[1][0][1]


def traces_whole(function, *args, **options):
    """One graph and no break, and a second call compiles nothing."""
    run = Differential(function, fullgraph=True, **options)
    result = run.check(*args, new_graphs=1)
    run.check(*args, new_graphs=0)
    assert run.stats.recompiles == 0
    assert not isinstance(result, Exception), result
    return result


def scenario(run):
    """Makes a test of `run(wrap)`, a whole story in which `wrap` is first the identity and then `jit`."""

    def test():
        observed = []
        for wrap in (lambda target: target, framejit.jit):
            framejit.reset()
            torch.manual_seed(0)
            observed.append(run(wrap))
        assert framejit.stats().graphs > 0
        assert_same(observed[1], observed[0])

    test.__doc__ = run.__doc__
    return test

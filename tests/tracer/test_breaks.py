"""Every kind of break has an example here, and a section in the manual."""

import sys
import warnings
import zlib
from pathlib import Path

import pytest
import torch

import framejit
from framejit.tracer.breaks import CATALOGUE

X = torch.arange(4.0)


def except_star(x):
    try:
        raise ExceptionGroup("all", [KeyError()])
    except* KeyError:
        return_value = x + 1
    return return_value


def under_a_mode(x):
    with torch.overrides.BaseTorchFunctionMode():
        framejit.graph_break()
        return x + 1


def appends_in_a_branch(x):
    log = []
    return torch.utils.checkpoint.checkpoint(lambda t: log.append(1) or t + 1, x, use_reentrant=False)


def endless(x):
    return x + sum(1 for _ in range(100_000))


@framejit.disable
def scripted():
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return torch.jit.trace(torch.nn.ReLU(), X)


class Finalized:
    def __del__(self):
        pass


EXAMPLES = {
    "explicit": (lambda x: framejit.graph_break(), X),
    "disabled": (lambda x, f: f(x), X, framejit.disable(torch.sin)),
    "tensor-branch": (lambda x: x + 1 if x.sum() > 0 else x, X),
    "tensor-data": (lambda x: f"{x.sum().item():.1f}", X),
    "tensor-operator": (lambda x: x + torch.ones(3), X),
    "tensor-internals": (lambda x: x.untyped_storage(), X),
    "unusual-tensor": (lambda x: x * 2, X.to_sparse()),
    "torch-state": (under_a_mode, X),
    "subgraph": (appends_in_a_branch, X),
    "derivative": (lambda x: torch.func.vjp(torch.sin, x), X),
    "autograd": (lambda x: x.sum().backward(), X.clone().requires_grad_()),
    "side-effect": (lambda x: print(end=""), X),
    "native-call": (lambda x: x + zlib.crc32(b""), X),
    "opaque-object": (lambda x: Finalized(), X),
    "torchscript": (lambda x: scripted()(x), X),
    "live-iterator": (lambda x, items: x + next(items), X, iter([1])),
    "escaping-value": (lambda x: (x + i for i in range(2)), X),
    "limit": (endless, X),
    "debugger": (lambda x: sys._getframe().f_lineno, X),
    "bytecode": (except_star, X),
}


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
@pytest.mark.parametrize("kind", EXAMPLES)
def test_example_breaks_as_catalogued(kind):
    import torch.utils.checkpoint  # noqa: F401

    function, *args = EXAMPLES[kind]
    fast = framejit.jit(function, backend="eager")
    if kind == "tensor-operator":
        with pytest.raises(RuntimeError):
            fast(*args)
    else:
        fast(*args)
    causes = [cause for cause in framejit.report(fast).breaks if cause.kind == kind]
    assert [cause.filename for cause in causes[:1]] == [__file__]


def test_the_catalogue_is_covered():
    names = [kind.name for kind in CATALOGUE]
    assert set(names) == {*EXAMPLES, "keeps-changing", "recompile-limit", "replaced-builtin"}  # see test_guards.py
    manual = (Path(__file__).parents[2] / "docs/graph-breaks.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in manual] == []

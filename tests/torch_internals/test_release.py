import functools
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import framejit
from framejit.shapes import context
from framejit.torch_internals import native, release, tensor_layout
from framejit.torch_internals.sym_nodes import SymNode


@pytest.fixture
def untested_torch(monkeypatch):
    monkeypatch.setattr(release, "NEWEST_TESTED", (2, 0))
    monkeypatch.setattr(context, "_symbols_work", functools.cache(context._symbols_work.__wrapped__))
    monkeypatch.setattr(release, "_note_losses_once", functools.cache(release._note_losses_once.__wrapped__))


@pytest.fixture
def changed_interface(monkeypatch):
    monkeypatch.setattr(SymNode, "evaluate", lambda self, new_argument: None)


def branch_on_size(x):
    return x * 2 if x.shape[0] > 2 else x + 1


def call_with_three_sizes():
    jitted = framejit.jit(branch_on_size, backend="eager")
    framejit.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in map(torch.randn, (3, 4, 5)):
            assert torch.equal(jitted(x), x * 2)
    assert not framejit.report(jitted).breaks
    return framejit.stats(jitted).graphs, [str(warning.message) for warning in caught]


def test_nothing_is_lost_on_this_torch():
    assert release.losses() == []


def test_an_untested_torch_that_passes_the_checks_loses_nothing(untested_torch):
    assert call_with_three_sizes() == (2, [])


def test_an_untested_torch_whose_symbols_fail_gets_fixed_sizes(untested_torch, changed_interface):
    graphs, (message,) = call_with_three_sizes()
    assert graphs == 3
    assert re.search("sizes cannot be symbolic.*new_argument.*tested with is 2.0", message)


def test_a_lost_shortcut_is_mentioned_once(untested_torch, monkeypatch):
    monkeypatch.setattr(tensor_layout, "find_layout", lambda: None)
    monkeypatch.setattr(native, "_openmp_library", lambda: None)
    _, (message,) = call_with_three_sizes()
    assert "tensors are read through Python" in message and "run on one thread" in message


@pytest.mark.parametrize("function", [lambda x: x[:3] + x[-3:], lambda x: torch.cat([x, x]).view(2, -1).max(1)])
def test_our_own_error_in_shape_inference_is_a_fault_and_no_break(changed_interface, function):
    with pytest.raises(framejit.InternalError, match="new_argument"):
        framejit.jit(function, backend="eager", dynamic=True)(torch.ones(7))


def test_the_users_error_in_shape_inference_stays_the_users():
    with pytest.raises(TypeError, match=r"positional arguments|invalid combination of arguments"):
        framejit.jit(lambda x: x.sum(x.shape[0], "no", 3), backend="eager", dynamic=True)(torch.ones(7))


PROGRAM = """
import os, torch, framejit
x = torch.ones(1 << 20)
x + x
threads = len(os.listdir("/proc/self/task"))
jitted = framejit.jit(lambda x: x * 2 + 1)
assert jitted(x).eq(3).all()
print(len(os.listdir("/proc/self/task")) - threads, framejit.stats(jitted).kernels)
"""


def test_a_preloaded_openmp_is_the_only_pool(tmp_path):
    loaded = re.findall(r"/\S*/libgomp\S*", Path("/proc/self/maps").read_text())
    if not loaded:
        pytest.skip("this torch does not use GNU OpenMP")
    # Under another name of its own, the loader takes the copy for another runtime.
    other = tmp_path / "libother.so"
    other.write_bytes(Path(loaded[0]).read_bytes().replace(b"\0libgomp", b"\0libxomp"))
    environment = os.environ | {"LD_PRELOAD": str(other), "OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True).split() == ["0", "1"]

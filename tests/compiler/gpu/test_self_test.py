"""The check that a GPU gets at its first use."""

import functools

import pytest
import torch

from framejit.compiler.gpu import devices, self_test, tiling, toolchain
from framejit.compiler.gpu.launcher import Launcher
from framejit.compiler.gpu.space import Space
from framejit.support.errors import FramejitWarning
from framejit.testing.interpreter import Interpreter
from tests.helpers.gpu import needs_cuda, real_gpu


class Broken(Interpreter):
    def __init__(self, kind, launch):
        self.kind, self.launch = kind, launch

    def load(self, sources):
        return [functools.partial(self.launch, function) for function in super().load(sources)]


def refuse(function, *arguments):
    raise RuntimeError("CUDA error: device kernel image is invalid")


@pytest.mark.parametrize("processors", [20, 132])
def test_it_has_a_kernel_of_each_tiling(processors):
    def kind(space):
        chosen, _ = tiling.choose(space, *space.measure(), processors)
        return space.column is None, space.is_transposing, bool(space.column_sums), chosen.loops, chosen.is_split

    assert len({kind(Space(case.kernel)) for case in self_test._cases(processors)}) == 6


@pytest.mark.parametrize("capability", [80, 100])
def test_each_tiling_compiles_for_the_other_generations(capability):
    """The other tests compile for sm_90."""
    launchers = [Launcher(case.kernel, Interpreter()) for case in self_test._cases(Interpreter.processors)]
    sources = [source for launcher in launchers for source in launcher.sources([True, True], [])]
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in toolchain.binaries(sources, capability))


def test_a_pass_is_remembered_for_that_kind_of_device():
    assert self_test.failure(Interpreter()) is None
    assert self_test.failure(Broken(Interpreter.kind, refuse)) is None


@pytest.mark.parametrize(
    ("launch", "reason"),
    [(refuse, "image is invalid"), (lambda run, programs, *rest: run(programs - 1, *rest), "gave a wrong result")],
)
def test_a_device_that_fails_is_left_to_aten_with_one_warning(monkeypatch, launch, reason):
    monkeypatch.setattr(devices, "_gpu", lambda device: Broken("a broken GPU", launch))
    monkeypatch.setattr(devices, "_failed_self_test", functools.cache(devices._failed_self_test.__wrapped__))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.warns(FramejitWarning, match=f"self-test on a broken GPU: .*{reason}") as caught:
        assert [devices.find_gpus([torch.device("cuda", 0)]) for _ in range(2)] == [{}, {}]
    assert len(caught) == 1


class TestOnHardware:
    pytestmark = needs_cuda

    def test_it_passes(self):
        assert self_test._first_difference(real_gpu()) is None

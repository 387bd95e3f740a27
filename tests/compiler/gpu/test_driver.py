"""The launch path, against a stand-in for libcuda that hands each launch's parameters to the interpreter."""

import ctypes
import re
import subprocess
import threading
from ctypes import CFUNCTYPE, byref, c_char_p, c_double, c_int, c_int64, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.testing import assert_close

from framejit.compiler.gpu import driver, toolchain
from framejit.testing.backend import backend_on
from framejit.testing.interpreter import interpret
from tests.helpers.captured import check, compiled

CONTEXT, ASSERTION_FAILED = 1 << 40, 710


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, headers = (
        tmp_path_factory.mktemp("driver") / "libcuda.so",
        Path(triton.__path__[0], "backends/nvidia/include"),
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", headers, Path(__file__).with_name("fake_driver.c"), "-o", path], check=True
    )
    return str(path)


class FakeDriver:
    def __init__(self, library, monkeypatch):
        self.cuda, self.stream, self.binaries, self.launches = ctypes.CDLL(library), 0, [], []
        self.hooks = {
            "on_load": CFUNCTYPE(c_int64, c_void_p, c_char_p)(self.on_load),
            "on_launch": CFUNCTYPE(c_int, c_int64, c_int64, *[c_uint] * 3, c_int64, ctypes.POINTER(c_void_p))(
                self.on_launch
            ),
        }
        for name, hook in self.hooks.items():
            c_void_p.in_dll(self.cuda, name).value = ctypes.cast(hook, c_void_p).value
        self.find_binaries = toolchain.binaries
        properties = SimpleNamespace(
            name="H100", multi_processor_count=4, major=9, minor=0, shared_memory_per_block_optin=1 << 16
        )
        monkeypatch.setattr(toolchain, "binaries", self.note_binaries)
        monkeypatch.setattr(driver, "_LIBRARY", library)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: self.stream, raising=False)

    def backend(self, index=0):
        gpu = driver.CudaGpu(torch.device("cuda", index))
        return backend_on(SimpleNamespace(device=torch.device("cpu"), processors=gpu.processors, load=gpu.load))

    def note_binaries(self, sources, capability):
        binaries = self.find_binaries(sources, capability)
        self.binaries += zip(sources, binaries, strict=True)
        return binaries

    def on_load(self, image, name):
        for number, (source, (cubin, _)) in enumerate(self.binaries):
            is_image = all(ctypes.string_at(image + at, 1) == cubin[at : at + 1] for at in range(len(cubin)))
            if is_image and name.decode() == source.name and b"\0.text." + name + b"\0" in cubin:
                return 1 << 41 | number
        return 0

    def on_launch(self, function, context, programs, threads, shared, stream, parameters):
        source, binary = self.binaries[function ^ 1 << 41]
        types = [c_double if parameter.type == "fp64" else c_int64 for parameter in source.parameters] + [c_int64] * 2
        values = [kind.from_address(parameters[position]).value for position, kind in enumerate(types)]
        self.launches.append(SimpleNamespace(source=source, context=context, stream=stream, threads=threads))
        if shared != binary.shared_bytes or values[-2:] != [0, 0]:
            return 1
        try:
            interpret(source, programs, *values[:-2])
        except RuntimeError:
            return ASSERTION_FAILED
        return 0

    def current_context(self):
        self.cuda.cuCtxGetCurrent(byref(context := c_void_p()))
        return context.value


@pytest.fixture
def fake(library, monkeypatch):
    return FakeDriver(library, monkeypatch)


def test_parameters_are_laid_out_as_the_compiled_kernel_expects(fake):
    later = [[torch.randn(3, 70_000), 0.25]]
    check(
        lambda x, scale: (x * scale).sum(1),
        torch.randn(5, 7),
        2.5,
        backend=fake.backend(),
        dynamic=True,
        later=later,
        atol=1e-3,
        rtol=1e-4,
    )
    assert len({launch.source for launch in fake.launches}) == 3
    for launch in fake.launches[::2]:
        ptx = toolchain.compile_stages(launch.source, 90)["ptx"]
        declared = re.findall(r"^\s*\.param \.(\w+)", ptx, re.MULTILINE)
        assert declared == ["f64" if p.type == "fp64" else "u64" for p in launch.source.parameters] + ["u64"] * 2
        assert re.search(rf"\.reqntid {launch.threads}\b", ptx)


def test_launches_use_the_current_stream_and_their_own_devices_context(fake):
    x, graph = torch.randn(9), compiled(torch.neg, torch.randn(9), backend=fake.backend(index=1))
    for fake.stream, current in ((0, CONTEXT), (1 << 42, CONTEXT | 1)):
        fake.cuda.cuCtxPushCurrent_v2(c_void_p(current))
        assert_close(graph(x), (-x,))
        assert fake.current_context() == current
        fake.cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    without_a_context = threading.Thread(target=graph, args=(x,))
    without_a_context.start()
    without_a_context.join()
    assert [(launch.context, launch.stream) for launch in fake.launches] == [
        (CONTEXT | 1, s) for s in (0, 1 << 42, 1 << 42)
    ]


def test_the_drivers_errors_are_raised(fake):
    graph = compiled(lambda x, at: x[at], torch.randn(9), torch.tensor([1, 2]), backend=fake.backend())
    with pytest.raises(RuntimeError, match="CUDA error: device-side assert triggered"):
        graph(torch.randn(9), torch.tensor([1, 9]))
    assert fake.current_context() is None


def test_much_shared_memory_is_asked_for(fake, monkeypatch):
    find = fake.find_binaries
    fake.find_binaries = lambda *args: [binary._replace(shared_bytes=1 << 16) for binary in find(*args)]
    check(torch.neg, torch.randn(9), backend=fake.backend())
    assert c_int.in_dll(fake.cuda, "shared_bytes_allowed").value == 1 << 16


def test_a_kernel_that_needs_more_shared_memory_than_there_is_says_so(fake):
    find = fake.find_binaries
    fake.find_binaries = lambda *args: [binary._replace(shared_bytes=1 << 17) for binary in find(*args)]
    with pytest.raises(RuntimeError, match="more shared memory"):
        check(torch.neg, torch.randn(9), backend=fake.backend())


def test_a_stream_for_captures_is_made_in_the_devices_context(fake, monkeypatch):
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, device: handle)
    assert driver.CudaGpu(torch.device("cuda", 0)).new_stream() == 1 << 43


def test_kernels_compile_before_the_first_call_and_come_from_the_disk_cache_afterwards(fake, monkeypatch):
    def function(x):
        return x.softmax(1)[:, 1:].sum(0)

    graph = compiled(function, torch.randn(64, 33), backend=fake.backend())
    compiled_ahead = len(fake.binaries)
    graph(torch.randn(64, 33))
    assert len(fake.binaries) == compiled_ahead == len(fake.launches)
    monkeypatch.setattr(toolchain, "compile_stages", None)
    check(function, torch.randn(64, 33), backend=fake.backend())

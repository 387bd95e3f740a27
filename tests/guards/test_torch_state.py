import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from framejit.guards import _evaluator, kinds, torch_state
from framejit.guards.program import GuardProgram
from framejit.torch_internals import switches


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


class Passive(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.fixture(params=["native", "public"])
def program(request, monkeypatch):
    reader = switches.all_codes
    if request.param == "public":
        public = [each._replace(getter="", returns=switches.Returns.BYTE) for each in switches.ALL]
        monkeypatch.setattr(switches, "all_codes", switches.Reader.of(public))
        _evaluator.set_settings(*switches.all_codes)
    yield GuardProgram([kinds.TorchStateIs(torch_state.snapshot())], [])
    _evaluator.set_settings(*reader)


def toggled(read, write):
    return lambda: setting(write, not read(), read())


def other_thread_count():
    return setting(torch.set_num_threads, 1 if torch.get_num_threads() > 1 else 2, torch.get_num_threads())


def precision(backend):
    return lambda: setting(lambda value: setattr(backend.matmul, "fp32_precision", value), "tf32", "none")


@pytest.mark.parametrize(
    ("context", "words", "traceable"),
    [
        (torch.no_grad, "grad mode changed from True to False", True),
        (torch.inference_mode, "mode changed", True),
        (lambda: torch.autocast("cpu"), "autocast on cpu", True),
        (lambda: setting(lambda on: torch.set_autocast_enabled("cuda", on), True, False), "autocast on cuda", True),
        (lambda: torch.autocast("cpu", torch.float16, enabled=False), "autocast dtype", True),
        (lambda: setting(torch.set_default_dtype, torch.float64, torch.float32), "default dtype", True),
        (lambda: setting(torch._C._set_deterministic_algorithms, True, False), "deterministic", True),
        (lambda: setting(torch._C._set_mkldnn_enabled, False, True), "mkldnn", True),
        (precision(torch.backends.mkldnn), "mkldnn matmul precision", True),
        (precision(torch.backends.cuda), "cuda matmul precision", True),
        (lambda: sdpa_kernel(SDPBackend.MATH), "flash attention", True),
        (lambda: sdpa_kernel(list(SDPBackend.__members__.values())[1:], True), "order of attention", True),
        (toggled(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp), "math att", True),
        (lambda: setting(torch.set_flush_denormal, True, False), "subnormal", True),
        (lambda: setting(torch._C._set_deterministic_fill_uninitialized_memory, False, True), "uninitialized", True),
        (lambda: torch.backends.nnpack.flags(False), "NNPACK", True),
        (other_thread_count, "several threads", True),
        (torch._C.DisableTorchFunction, "__torch_function__", True),
        (torch._C.DisableTorchFunctionSubclass, "__torch_function__", True),
        (lambda: torch.device("meta"), "function mode is now active", True),
        (torch.overrides.BaseTorchFunctionMode, "function mode is now active", False),
        (Passive, "dispatch mode is now active", False),
        (forward_ad.dual_level, "forward-mode AD", False),
    ],
)
def test_change_of_setting_fails_the_guard(program, context, words, traceable):
    with context():
        assert program() is None
        assert words in program.explain()
        assert (torch_state.snapshot().obstacle is None) == traceable
    assert program() == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_and_tracing_are_obstacles(program):
    seen = []

    def look(x):
        seen.append((program(), torch_state.snapshot().obstacle))
        return x + 1

    torch.vmap(look)(torch.ones(2))
    assert seen.pop() == (None, "a torch.func transform")
    if hasattr(torch.jit, "trace"):  # gone in torch 2.16
        torch.jit.trace(look, torch.ones(2), check_trace=False)
        assert seen.pop() == (None, "torch.jit.trace")


def test_settings_belong_to_the_calling_thread(program):
    with torch.no_grad(), ThreadPoolExecutor(1) as pool:
        assert (program(), pool.submit(program).result()) == (None, ())

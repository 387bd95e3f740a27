import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from framejit.guards import kinds, torch_state
from framejit.guards.program import GuardProgram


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
def program(request):
    settings = torch_state._SETTINGS[:-1]
    if request.param == "public":
        torch_state._install([each._replace(getter="") for each in settings])
    yield GuardProgram([kinds.TorchStateIs(torch_state.snapshot())], [])
    torch_state._install(settings)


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
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == [(None, "a torch.func transform"), (None, "torch.jit.trace")]


def test_settings_belong_to_the_calling_thread(program):
    with torch.no_grad(), ThreadPoolExecutor(1) as pool:
        assert (program(), pool.submit(program).result()) == (None, ())


def test_every_native_getter_works():
    assert [each.name for each in torch_state._SETTINGS if each.getter and torch_state._getter(each) is None] == []


def test_current_device_is_guarded_where_there_are_several(program, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    torch_state._install(list(torch_state._thread_settings()))
    on_first_device = GuardProgram([kinds.TorchStateIs(torch_state.snapshot())], [])
    assert on_first_device() == ()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert on_first_device() is None

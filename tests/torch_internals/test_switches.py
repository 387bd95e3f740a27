import contextlib

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import framejit
from framejit.torch_internals import switches
from tests.helpers.differential import Differential

# Settings of torch that no compiled code depends on: ATen reads them as it runs, or they only warn.
READ_BY_ATEN = """
    autograd_fallback_mode backcompat_broadcast_warn backcompat_keepdim_warn warnAlways qengine miopen_immediate
    blas_preferred_backend linalg_preferred_backend rocm_fa_preferred_backend sm_carveout_experimental
    cpu_allow_fp16_reduced_precision_reduction mkldnn_deterministic onednn_allow_tf32 cudnn_depthwise_kernel
    cublaslt_prefer_grouped_gemm native_aot_enabled native_aot_unconditional_masked
    dtensor_allow_implicit_replication graph_exec_group graph_executor_optimize symbolize_mode thread_name
"""
# Other names for switches that are in the list, and functions that are not settings.
NOT_SWITCHES = """
    cublas_allow_tf32 cudnn_allow_tf32 float32_matmul_precision dispatch_mode tracing_state value_trace tensor_metadata
    fake_constant fake_dispatch_keys fake_item_memo fake_sym_memo real_tensor
"""


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def test_every_native_getter_works():
    listed = [*switches.ALL, *switches.gpu_switches(1)]
    assert [each.name for each in listed if each.getter and each.native_getter() is None] == []
    assert len(switches.all_codes.readers) <= 1 + (torch.cuda.device_count() > 1)


def test_every_setting_of_this_torch_has_been_considered():
    names = {name[5:] for name in dir(torch._C) if name.startswith("_get_") and hasattr(torch._C, "_set" + name[4:])}
    listed = {getattr(each.read, "__name__", "")[5:] for each in (*switches.ALL, *switches.gpu_switches(1))}
    assert names - listed - set(READ_BY_ATEN.split()) - set(NOT_SWITCHES.split()) == set()


def test_current_device_is_read_where_there_are_several(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    codes = switches.Reader.of(switches.gpu_switches(2))
    on_first_device = codes()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert codes() != on_first_device


def test_applied_puts_back_what_it_changed():
    before = switches.all_codes()
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True), torch.autocast("cpu"):
        values, inside = switches.read(switches.WRITABLE), switches.all_codes()
    after = switches.all_codes()
    with switches.applied(switches.WRITABLE, values):
        assert switches.all_codes() == inside != before
    assert switches.all_codes() == after


def test_code_compiled_while_subnormals_were_flushed_is_not_used_afterwards():
    x = torch.zeros(64)
    same = framejit.jit(lambda x: x.clamp(min=1e-40).log())
    with setting(torch.set_flush_denormal, True, False):
        assert torch.equal(same(x), x.clamp(min=1e-40).log())
    other = framejit.jit(lambda y: y.clamp(min=1e-40).log())
    for function in (same, other):
        assert function(x)[0].item() == pytest.approx(-92.1034)
        assert framejit.stats(function).kernels


def test_half_precision_in_math_attention_is_followed():
    run = Differential(lambda q: functional.scaled_dot_product_attention(q, q, q), backend="aten")
    q = torch.randn(1, 2, 8, 16).bfloat16()
    with sdpa_kernel(SDPBackend.MATH):
        exact = run.check(q, new_graphs=1)
        with setting(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False):
            rounded = run.check(q, new_graphs=1)
            assert torch.equal(rounded, run.function(q)) and not torch.equal(rounded, exact)


def test_strides_follow_the_thread_count():
    jitted = framejit.jit(lambda x, weight: functional.conv3d(x, weight) + 1)
    x = torch.randn(2, 4, 3, 5, 5).contiguous(memory_format=torch.channels_last_3d)
    weight = torch.randn(6, 4, 1, 1, 1)
    for threads in (2, 1, 2):
        with setting(torch.set_num_threads, threads, torch.get_num_threads()):
            torch.testing.assert_close(jitted(x, weight), functional.conv3d(x, weight) + 1, check_stride=True)
    assert framejit.stats(jitted).graphs == 2


def test_default_device_does_not_apply_while_torch_function_is_off():
    jitted = framejit.jit(lambda: torch.ones(2) + 1, backend="eager", fullgraph=True)
    with torch.device("meta"):
        assert jitted().is_meta
        with torch._C.DisableTorchFunction():
            assert jitted().is_cpu
        assert jitted().is_meta

"""What `native` makes of graphs on other devices than the CPU. CUDA tensors are fake here, so nothing runs on them."""

import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention.varlen import varlen_attn

import framejit
from framejit.backends import native
from framejit.compiler.gpu import devices
from framejit.shapes import CannotInfer, ShapeContext, inference
from framejit.support.errors import FramejitWarning
from tests.helpers.captured import capture
from tests.helpers.gpu import CompilingInterpreter


@pytest.fixture
def h100(monkeypatch):
    gpu = CompilingInterpreter()
    gpu.device, gpu.processors = torch.device("cuda", 0), 132
    monkeypatch.setattr(devices, "_gpu", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(devices, "_failed_self_test", lambda device: None)
    devices._say_once.cache_clear()
    return gpu


def on_cuda(*sizes, dtype=torch.float32):
    with FakeTensorMode():
        return torch.empty(sizes, dtype=dtype, device="cuda:0")


def record_of(function, *inputs, dynamic=False, **options):
    module = capture(function, inputs, dynamic)
    native(**options).compile_fn(module, list(inputs))
    return module.meta["record"]


def test_each_device_of_a_mixed_graph_gets_its_own_kernels(h100):
    def function(x, weight, y):
        return F.layer_norm(x @ weight, (64,)).relu(), y.sin() + 1

    record = record_of(function, on_cuda(9, 64, dtype=torch.half), on_cuda(64, 64, dtype=torch.half), torch.randn(5))
    assert (len(record.kernels), len(h100.sources), list(record.fallbacks)) == (2, 1, ["aten.mm.default"])


def test_batch_norm_takes_half_precision_beside_float32_statistics(h100):
    x, statistics = on_cuda(4, 8, 5, 5, dtype=torch.half), [on_cuda(8) for _ in range(4)]
    record = record_of(lambda *args: torch.native_batch_norm(*args, False, 0.1, 1e-5)[0], x, *statistics)
    assert record.kernels and not record.fallbacks


def test_small_calls_of_common_operators_are_inferred_without_fake_tensors(h100, monkeypatch):
    def function(x, weight):
        return F.layer_norm(F.gelu(x @ weight), (23,)).log_softmax(1).sum(0)

    inputs = on_cuda(7, 19), on_cuda(19, 23)
    monkeypatch.setattr(inference, "FakeProbe", None)
    assert list(record_of(function, *inputs).fallbacks) == ["aten.mm.default"] and h100.sources


def test_recurrent_layers_never_run_on_examples_of_cuda_tensors():
    x, state, weight = on_cuda(5, 1, 4), on_cuda(1, 1, 4), on_cuda(4, 4)
    shapes = ShapeContext()
    x, state, weight = (shapes.tensor(tensor, number, ()) for number, tensor in enumerate((x, state, weight)))
    with pytest.raises(CannotInfer, match="its weights' memory"):
        shapes.run(torch.rnn_tanh, (x, state, [weight, weight], False, 1, 0.5, True, False, False), {})


def test_a_cpu_scalar_is_passed_to_kernels_as_a_number(h100):
    def function(x, scale, count):
        return (x * scale + scale).sin() / count

    record = record_of(function, on_cuda(9, dtype=torch.half), torch.tensor(2.0), torch.tensor(3))
    (source,) = h100.sources
    assert [parameter.type for parameter in source.parameters[:4]] == ["*fp16", "*fp16", "i64", "fp64"]
    assert not record.fallbacks


def test_a_scaled_product_sits_between_generated_casts(h100):
    def function(a, b, scale):
        a, b = ((x / scale).to(torch.float8_e4m3fn) for x in (a, b))
        return F.scaled_mm(a, b.T, scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise).relu()

    record = record_of(function, on_cuda(32, 32), on_cuda(16, 32), on_cuda())
    assert {name.split(".")[1] for name in record.fallbacks} == {"view", "_scaled_mm_v2"}


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (devices, "_LEAST_TRITON", (99, 0), r"framejit\[gpu\]"),
        (devices.importlib.util, "find_spec", lambda name, package=None: None, r"framejit\[gpu\]"),
        (devices, "_LEAST_CAPABILITY", (99, 0), "compute capability"),
        (torch.version, "hip", "7.0", "NVIDIA"),
    ],
)
def test_cuda_graphs_without_a_code_generator_call_aten_and_say_so_once(h100, monkeypatch, owner, name, value, reason):
    x = on_cuda(4)
    monkeypatch.setattr(owner, name, value)
    with pytest.warns(FramejitWarning, match=reason) as caught:
        records = [record_of(function, x) for function in (torch.sin, torch.cos)]
    assert sum(warning.category is FramejitWarning for warning in caught) == 1
    assert [(record.kernels, record.fallbacks.total()) for record in records] == [([], 1)] * 2


@pytest.mark.filterwarnings("ignore:framejit runs these operators through ATen")
def test_packed_attention_and_scaled_products_stay_in_the_graph():
    def function(x, starts, weight, scale):
        x = varlen_attn(x, x, x, starts, starts, 40, 40).flatten(1).to(weight.dtype)
        return F.scaled_mm(x, weight.T, scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise)

    jitted = framejit.jit(function, fullgraph=True)
    with torch.device("meta"):
        x, weight = torch.empty(64, 2, 16, dtype=torch.half), torch.empty(16, 32, dtype=torch.float8_e4m3fn)
        starts, scale = torch.empty(3, dtype=torch.int32), torch.empty(())
    assert jitted(x, starts, weight, scale).shape == (64, 16) and framejit.stats(jitted).graphs == 1


def test_another_device_type_runs_through_aten_and_says_so_once():
    devices._say_once.cache_clear()
    jitted = framejit.jit(lambda x, y: (x.sin().sum(1), y.cos() + 1))
    with pytest.warns(FramejitWarning, match="no code generator for meta tensors"):
        jitted(torch.empty(3, 4, device="meta"), torch.zeros(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FramejitWarning)
        on_meta, on_cpu = jitted(torch.empty(3, 4, 5, device="meta"), torch.zeros(2))
    assert (on_meta.device.type, on_meta.shape, on_cpu.tolist()) == ("meta", (3, 5), [2, 2])
    assert framejit.stats(jitted).kernels == 2


@pytest.mark.parametrize(
    ("function", "other", "dynamic", "reason"),
    [
        (lambda x, y: F.dropout(x @ y).relu(), None, False, None),
        (lambda x, y: x @ y, None, True, "symbolic sizes"),
        (lambda x, y: x * y, torch.tensor(2.0), False, "one GPU"),
        (lambda x, y: torch.linalg.solve(x, y), None, False, "may need the host"),
    ],
)
def test_only_static_graphs_that_never_need_the_host_are_replayed(h100, caplog, function, other, dynamic, reason):
    with caplog.at_level(logging.DEBUG, "framejit.graphs"):
        record_of(function, on_cuda(4, 4), on_cuda(4, 4) if other is None else other, dynamic=dynamic, cuda_graphs=True)
    refusals = [message for message in caplog.messages if message.startswith("not replayed")]
    assert [reason in message for message in refusals] == [True] * bool(reason)

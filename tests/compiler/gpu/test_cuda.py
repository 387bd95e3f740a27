"""What only hardware can show: streams, devices, failures and CUDA graphs, all through `jit`."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import framejit
from tests.helpers.gpu import Transformer, needs_cuda

pytestmark = needs_cuda

_CYCLES = 200_000_000  # long enough for a kernel on the wrong stream to run first


def randn(*sizes, **options):
    return torch.randn(sizes, device="cuda", **options)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph)))
    return seen


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_transformer_trains_as_in_eager(cuda_graphs, replays):
    model = Transformer().cuda()
    twin = copy.deepcopy(model)
    jitted = framejit.jit(twin, fullgraph=True, cuda_graphs=cuda_graphs)
    optimizer = torch.optim.SGD([*model.parameters(), *twin.parameters()], lr=0.1)
    for tokens in torch.randint(50, (5, 8, 33), device="cuda"):
        losses = [module(tokens) for module in (jitted, model)]
        torch.autograd.backward(losses)
        assert_close(*losses, atol=1e-4, rtol=1e-4)
        assert_close(*([p.grad for p in module.parameters()] for module in (twin, model)), atol=1e-4, rtol=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert framejit.stats(jitted).kernels >= 10 and bool(replays) == cuda_graphs


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_and_dropout_keep_eagers_random_stream(dtype, cuda_graphs):
    def function(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x.sin(), is_causal=True), 0.3) * 2

    def three_steps(function):
        torch.manual_seed(1)
        return [(y := function(x), torch.autograd.grad(y.sum(), x), randn(2)) for _ in range(3)]

    x, jitted = randn(2, 4, 64, 32, dtype=dtype, requires_grad=True), framejit.jit(function, cuda_graphs=cuda_graphs)
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    assert_close(three_steps(jitted), three_steps(function), atol=tolerance, rtol=tolerance)


def test_batch_norm_updates_its_statistics():
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU()).cuda()
    twin, x = copy.deepcopy(model), randn(16, 8, 64, 64)
    assert_close(framejit.jit(twin, fullgraph=True)(x), model(x))
    assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_kernels_run_on_the_current_stream(cuda_graphs):
    jitted, x, side = framejit.jit(lambda x: x * 2 + 1, cuda_graphs=cuda_graphs), randn(1000), torch.cuda.Stream()
    jitted(x), jitted(x), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(_CYCLES)
        x.fill_(3)
        assert jitted(x).eq(7).all()


def test_streams_and_events_in_traced_code_keep_their_order():
    def function(x, side, event):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(_CYCLES)
            y = x.sin() + 1
            event.record()
        event.wait()
        return y * y + x

    jitted, side, event = framejit.jit(function), torch.cuda.Stream(), torch.cuda.Event()
    for x in randn(3, 1000):
        assert_close(jitted(x, side, event), function(x, side, event))
    assert framejit.stats(jitted).kernels >= 2


def test_a_graph_may_mix_devices():
    def function(x, y, scale):
        return ((x * scale).cos() + y.sin().cuda()).sum(0).cpu().exp() + 1

    jitted, inputs = framejit.jit(function, fullgraph=True), (randn(4, 5), torch.randn(5), torch.tensor(2.0))
    assert_close(jitted(*inputs), function(*inputs))
    assert framejit.stats(jitted).kernels >= 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_their_tensors_device_and_new_tensors_on_the_current_one():
    jitted, x = framejit.jit(lambda x: (x.sin() + 1, torch.ones(2, device="cuda"))), torch.randn(9, device="cuda:1")
    for current in (0, 1):
        with torch.cuda.device(current):
            assert_close(jitted(x), (x.sin() + 1, torch.ones(2, device="cuda")))
            assert torch.cuda.current_device() == current


def test_outputs_of_earlier_replays_stay_valid(replays):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda(), randn(5, 8, 64)
    jitted = framejit.jit(model, cuda_graphs=True)
    with torch.no_grad():
        assert_close([jitted(x) for x in inputs], [model(x) for x in inputs])
        model[0].weight.data.mul_(2)
        assert_close(jitted(inputs[0]), model(inputs[0]))
    assert len(replays) == 5


def test_graphs_outlive_each_other_and_their_own_recapture(replays):
    """Their products need cuBLAS's workspace, which torch frees with any graph that was captured on its stream."""

    def function(x, weight):
        return (x @ weight).tanh() @ weight.T

    x, weights = randn(16, 8192), randn(3, 8192, 16) / 90
    kept, dropped = (framejit.jit(f, cuda_graphs=True) for f in (function, lambda *args: function(*args)))
    for jitted in (dropped, kept):
        for weight in (weights[0], weights[0], *weights):
            assert_close(jitted(x, weight), function(x, weight), atol=1e-4, rtol=1e-4)
    del dropped, jitted
    gc.collect(), torch.cuda.empty_cache()
    bystanders = torch.zeros(1 << 26, device="cuda")
    assert_close(kept(x, weights[1]), function(x, weights[1]), atol=1e-4, rtol=1e-4)
    assert len(replays) == 9 and not bystanders.any()


def test_the_graphs_of_one_callable_share_their_memory(replays):
    def reserved_after(rows):
        x = randn(rows, 8)
        assert_close(*(f(x) for f in (jitted, function)), atol=1e-3, rtol=1e-3), jitted(x)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def function(x):
        return (x @ x.T).amax(1)

    jitted = framejit.jit(function, cuda_graphs=True, dynamic=False)
    first, *_, last = map(reserved_after, (8192, 8000, 7900, 7800))
    assert len(set(replays)) == 4 and last - first < 4 * 7800**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_numbers_and_cpu_scalars_give_eagers_bits(dtype):
    def function(x, scale, count):
        return x / 3.3, x + 0.37, 0.37 - x, x * 1e5, scale * x, x / scale, scale / x, x - scale, x * count, x / count

    jitted, x = framejit.jit(function, fullgraph=True), randn(9999, dtype=dtype)
    for scale in (7e4, 0.3):
        inputs = x, torch.tensor(scale), torch.tensor(int(scale) + 3)
        assert_close(jitted(*inputs), function(*inputs), atol=0, rtol=0)
    assert (framejit.stats(jitted).graphs, framejit.stats(jitted).fallbacks) == (1, 0)


def test_flex_attention_takes_memory_linear_in_the_length():
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 16384, 16384, device="cuda")
    jitted = framejit.jit(lambda x: flex_attention(x, x, x, block_mask=mask), fullgraph=True)
    x = randn(1, 16, 16384, 64, dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), jitted(x)
    torch.autograd.grad(result, x, x)
    assert torch.cuda.max_memory_allocated() - before < 10 * x.nbytes
    assert_close(result, F.scaled_dot_product_attention(x, x, x, is_causal=True), atol=0.05, rtol=0.02)


def test_a_jitted_call_can_be_part_of_the_users_own_cuda_graph():
    jitted, x, graph = framejit.jit(lambda x: x.softmax(0)), randn(1 << 20), torch.cuda.CUDAGraph()
    jitted(x)
    with torch.cuda.graph(graph):
        result = jitted(x)
    x.normal_()
    graph.replay()
    assert_close(result, x.softmax(0))


def test_a_bad_index_fails_as_in_eager(no_kernels_here):
    """In a process of its own, since CUDA is unusable after a device-side assertion."""
    program = (
        "import torch, framejit\n"
        "pick = framejit.jit(lambda x, at: x[at] + 1)\n"
        "print(pick(torch.zeros(4, device='cuda'), torch.tensor([1, 4], device='cuda')).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "device-side assert triggered" in result.stderr
    assert "index out of range" in result.stdout + result.stderr

"""Run by each of two gloo processes under torchrun. Prints the name of every check that passes."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import framejit
from framejit.aten import pipeline
from framejit.aten.run import stage_node

pipeline.MOST_EAGER_OPERATORS = 0  # or these small blocks would be left to eager


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(4)))


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        loss = model(torch.randn(8, 32)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]


def compare(make_jitted, plain):
    kernels = framejit.stats().kernels
    assert_close(train(make_jitted()), train(plain), atol=1e-5, rtol=1e-4)
    assert framejit.stats().kernels > kernels


def jit_inside_ddp():
    compare(lambda: DistributedDataParallel(framejit.jit(network())), DistributedDataParallel(network()))


def jit_outside_ddp():
    compare(lambda: framejit.jit(DistributedDataParallel(network())), DistributedDataParallel(network()))


def buckets_overlap_the_backward():
    original = stage_node.Compiled.backward

    def noting_backward(ctx, *tangents):
        events.append("stage")
        return original(ctx, *tangents)

    def noting_hook(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    stage_node.Compiled.backward = noting_backward
    for inner, outer in ((framejit.jit, lambda module: module), (lambda module: module, framejit.jit)):
        framejit.reset()
        model = DistributedDataParallel(inner(network()), bucket_cap_mb=4096 / 2**20)
        model.register_comm_hook(None, noting_hook)
        model = outer(model)
        for _ in range(2):  # DDP lays out its buckets after the first step
            events = []
            train(model, steps=1)
        assert "stage" in events[events.index("bucket") :], events
    stage_node.Compiled.backward = staticmethod(original)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def jit_inside_fsdp():
    compare(lambda: sharded(nn.Sequential(*map(framejit.jit, network()))), sharded(network()))


def jit_outside_fsdp():
    compare(lambda: framejit.jit(sharded(network())), sharded(network()))


def functional_collectives():
    group = dist.group.WORLD

    def step(x, weight):
        total = collectives.all_reduce(x.sin(), "sum", group) * 2
        small = [collectives.all_reduce(row * 3, "sum", group) for row in x[:2]]
        gathered = collectives.all_gather_tensor(x @ weight, 0, group)
        return total, small[0] + small[1], collectives.reduce_scatter_tensor(gathered.tanh(), "sum", 0, group) + 1

    torch.manual_seed(dist.get_rank())
    jitted, inputs = framejit.jit(step, fullgraph=True), (torch.randn(4, 8), torch.randn(8, 8))
    assert_close(jitted(*inputs), step(*inputs))
    (graph,) = framejit.report(jitted).graphs
    assert graph.kernels
    assert graph.fallbacks["start_bucket"] == 1

    gradients = []
    for function in (jitted, step):
        leaves = [tensor.requires_grad_() for tensor in copy.deepcopy(inputs)]
        gradients.append(torch.autograd.grad(sum(part.square().sum() for part in function(*leaves)), leaves))
    assert_close(*gradients)


def failure_on_one_rank_repeats_no_collective():
    def step(x, before, after):
        try:
            first = x[before]
            total = collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) + 1
            return total[after] + first
        except IndexError:
            return None

    jitted, x, good, bad = framejit.jit(step), torch.arange(3.0), torch.tensor([0]), torch.tensor([7])
    for indices in ((good, good), (good, bad if dist.get_rank() else good), (bad, good), (good, good)):
        x = x + 1  # a collective too many would meet that of the next round
        assert_close(jitted(x, *indices), step(x * 1, *indices))
        assert_close(jitted(x * 2, good, good), step(x * 2, good, good))
    # Inside a `try`, the collective has a graph of its own.
    assert ["all_reduce" in graph.fallbacks for graph in framejit.report(jitted).graphs[:3]] == [False, True, False]


def observed(function, inputs, parameters):
    """The results and gradients, with the placements of those that are DTensors."""
    results = function(*inputs)
    loss = (results[-1] if isinstance(results, tuple) else results).square().sum()
    leaves = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
    tensors = tree_leaves([results, torch.autograd.grad(loss, leaves)])
    placements = [getattr(tensor, "placements", None) for tensor in tensors]
    return placements, [getattr(tensor, "to_local", tensor.clone)().detach() + 0 for tensor in tensors]


def compare_sharded(function, *inputs, collective):
    parameters = list(getattr(function, "parameters", list)())
    jitted = framejit.jit(function, fullgraph=True)
    (placements, values), expected = (observed(run, inputs, parameters) for run in (jitted, function))
    assert placements == expected[0]
    assert_close(values, expected[1], atol=1e-4, rtol=1e-4)
    (graph,) = framejit.report(jitted).graphs
    assert graph.kernels and collective in graph.fallbacks, graph.fallbacks


def dtensor_operators():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def step(local, weight):
        rows = DTensor.from_local(local.sin(), mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
        hidden = (rows @ weight).tanh()
        return hidden.full_tensor() * rows.placements[0].dim, hidden.cos()

    torch.manual_seed(0)
    weight = distribute_tensor(torch.randn(6, 4), mesh, [Shard(0)]).requires_grad_()
    local = (torch.randn(2, 6) + dist.get_rank()).requires_grad_()
    compare_sharded(step, local, weight, collective="all_gather_into_tensor")


def tensor_and_sequence_parallelism():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
    }
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    compare_sharded(model, torch.randint(10, (2, 4)), collective="reduce_scatter_tensor")


def context_parallelism():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    # On the CPU, torch has no rule to shard its other attention kernel.
    with sdpa_kernel(SDPBackend.MATH), context_parallel(mesh, buffers=[torch.zeros(8)], buffer_seq_dims=[0]):
        compare_sharded(
            lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos()), x, collective="all_gather_into_tensor"
        )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        framejit.reset()
        globals()[name]()
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", name, flush=True)
    dist.destroy_process_group()

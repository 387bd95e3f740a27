"""The least time in which this machine could do a step, from its measured arithmetic rate and bandwidth."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.case import Case, tensor_bytes

_LARGEST_BUFFER = 1 << 29
_CHAINS = 12  # independent sums, enough to hide the latency of a multiply-add
_ITERATIONS = 5_000_000
_SPINS = 100  # for longer than the contenders' idle threads keep a core busy


def least_seconds(case: Case, device: str) -> tuple[float, str]:
    """The limit, and whether "FLOP" or "bandwidth" sets it."""
    assert case.traffic is not None
    aten = torch.ops.aten
    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
            *shapes[:4]
        ),
    }
    step = case.bind(lambda target: target)
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        traffic = case.traffic + tensor_bytes(step(0))
    flops = counter.get_total_flops()
    by_arithmetic = flops / _flops_per_second(device) if flops else 0.0
    return max((by_arithmetic, "FLOP"), (traffic / _bytes_per_second(traffic, device), "bandwidth"))


def _best_seconds(action: Callable[[], object], device: str, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        action()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _bytes_per_second(traffic: int, device: str) -> float:
    """The better of reading and copying a buffer as large as the traffic, which may well fit in a cache."""
    size = _LARGEST_BUFFER if device == "cuda" else min(max(traffic, 1 << 20), _LARGEST_BUFFER)
    buffer = torch.ones(2, size // 8, device=device)
    actions = buffer.sum, lambda: buffer[0].copy_(buffer[1])
    return buffer.nbytes / min(_best_seconds(action, device, 8) for action in actions)


def _flops_per_second(device: str) -> float:
    if device == "cuda":
        matrix = torch.ones(8192, 8192, device=device)
        return 2 * 8192**3 / _best_seconds(lambda: matrix @ matrix, device, 4)
    return _cpu_flops_per_second()


def _cpu_flops_per_second() -> float:
    """Multiply-adds on registers alone, on every thread. A library's matrix product may be far below this."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features.flatten())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_multiply_add_loop(lanes)), machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    threads = torch.get_num_threads()
    vectors = [torch.zeros(lanes) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda: list(pool.map(loop, map(torch.Tensor.data_ptr, vectors))), "cpu", _SPINS)
    return 2 * lanes * _CHAINS * _ITERATIONS * threads / seconds


def _multiply_add_loop(lanes: int) -> str:
    vector, fma, chains = f"<{lanes} x float>", f"@llvm.fma.v{lanes}f32", range(_CHAINS)
    return "\n".join(
        [
            f"declare {vector} {fma}({vector}, {vector}, {vector})",
            "define void @spin(ptr %data) {",
            "entry:",
            f"%x = load {vector}, ptr %data",
            *(f"%first{n} = load volatile {vector}, ptr %data" for n in chains),
            "br label %loop",
            "loop:",
            "%count = phi i64 [0, %entry], [%next, %loop]",
            *(f"%old{n} = phi {vector} [%first{n}, %entry], [%new{n}, %loop]" for n in chains),
            *(f"%new{n} = call {vector} {fma}({vector} %x, {vector} %x, {vector} %old{n})" for n in chains),
            "%next = add i64 %count, 1",
            f"%more = icmp ult i64 %next, {_ITERATIONS}",
            "br i1 %more, label %loop, label %done",
            "done:",
            *(f"store volatile {vector} %new{n}, ptr %data" for n in chains),
            "ret void",
            "}",
        ]
    )

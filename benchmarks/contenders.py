"""Turns a case into each contender's step."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import catalog
from benchmarks.case import Case, Step

_PEER_MODES = {catalog.PEER: None, catalog.PEER_GRAPHS: "reduce-overhead", catalog.PEER_TUNED: "max-autotune"}


def wrap(contender: str, case: Case, target: Any) -> Any:
    if contender == catalog.EAGER:
        return target
    if contender in _PEER_MODES:
        return torch.compile(target, mode=_PEER_MODES[contender])
    import framejit

    options = {"cuda_graphs": True} if contender == catalog.FRAMEJIT_GRAPHS else {}
    return framejit.jit(target, fullgraph=case.fullgraph, **options)


def compiling(contender: str) -> contextlib.AbstractContextManager[None]:
    """What must hold while the contender makes its first calls."""
    if contender != catalog.PEER_TUNED:
        return contextlib.nullcontext()
    from torch._inductor import config

    return config.patch(freezing=True)


def graph_count(contender: str) -> int | None:
    """How many graphs the contender's compiler has made in this process."""
    if contender.startswith(catalog.FRAMEJIT):
        import framejit

        return framejit.stats().graphs
    if contender.startswith(catalog.PEER):
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]
    return None


def kept_bytes(contender: str) -> int:
    """Working memory that the contender holds between calls, and that a call's own peak therefore misses."""
    if not contender.startswith(catalog.FRAMEJIT):
        return 0
    from framejit.compiler.runtime._launcher import idle_bytes

    return idle_bytes()


def jax_step(workload: str, starting: Callable[[], None]) -> Step:
    import jax

    from benchmarks.workloads.research import in_jax

    function, args = jax.block_until_ready(getattr(in_jax, workload.replace("-", "_"))())
    starting()
    compiled = jax.jit(function)
    return lambda _: jax.block_until_ready(compiled(*args))


def _exported(case: Case, path: Path) -> Path:
    """Exports the float32 model to `path`, unless an earlier run has."""
    assert case.export is not None
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(*case.export, unfinished, external_data=False)
        unfinished.replace(path)
    return path


def onnx_step(case: Case, path: Path) -> Step:
    import onnxruntime

    path = _exported(case, path)
    if case.number_format == "dynamic8":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(path, path := path.with_suffix(".int8.onnx"), op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), case.export[1], strict=True)}
    return lambda _: torch.from_numpy(session.run(None, feeds)[0])


def openvino_step(case: Case, path: Path) -> Step:
    """On a processor without bfloat16 instructions, OpenVINO computes in float32 whatever it is asked."""
    import openvino

    precision = "bf16" if case.number_format == "bf16" else "f32"
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(_exported(case, path), "CPU", options).create_infer_request()
    feeds = [tensor.numpy() for tensor in case.export[1]]
    return lambda _: torch.from_numpy(request.infer(feeds, share_inputs=True, share_outputs=True)[0])

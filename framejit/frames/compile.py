"""Turns a traced segment into a guard program and a function, by way of the backend."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framejit.backends import resolve_backend
from framejit.frames.hook import RUN_ORIGINAL
from framejit.guards import torch_state
from framejit.guards.kinds import Guard, MemoryOverlapIs
from framejit.guards.program import GuardProgram, memory_overlaps
from framejit.support import settings
from framejit.support.backend_contract import Backend, CannotUndo
from framejit.support.errors import FramejitWarning, InternalError, VerificationError
from framejit.support.records import GraphRecord, Location, Record
from framejit.torch_internals import transforms
from framejit.torch_internals.autograd_state import stops_recomputation
from framejit.tracer import scalars
from framejit.tracer.segment import Segment
from framejit.tracer.torch_rules import graph_modules, modes
from framejit.variables import Scalar, TensorValue

_NEVER_REPLAYED = (MemoryError, torch.OutOfMemoryError, VerificationError)


def report_bug(record: Record, error: Exception) -> None:
    """A fault of ours or of a backend. The caller goes on to run the code in CPython."""
    text = f"{type(error).__name__}: {error}"
    if settings.is_strict():
        raise InternalError(f"framejit failed on {record.name}: {text}") from error
    if not record.internal_errors:
        warnings.warn(f"framejit failed on {record.name}, which runs uncompiled instead. {text}", FramejitWarning, 2)
    record.internal_errors.append(text)


def compile_segment(
    segment: Segment, backend: Backend, record: Record, location: Location, pause: Callable[[list[Any]], Any] | None
) -> tuple[GuardProgram, Callable[..., Any]]:
    """`pause` makes the function's result from the frames' values, unless the segment returns."""
    code, graph = segment.code, segment.tx.graph
    lines: list[str] = []
    guards: list[Guard] = []
    graph_record = None
    if graph.operator_count:
        graph_record = GraphRecord(record, location, operators=graph.operators)
        lines = _compile_graph(segment, backend, graph_record, guards)
    result = segment.results[0] if pause is None else f"{code.constant(pause)}([{', '.join(segment.results)}])"
    with record.phase("guards"):
        program = GuardProgram([*segment.guards(), *guards], list(code.parameters))
        body = "".join(f"\n    {line}" for line in (*lines, *code.lines, f"return {result}"))
        text = f"def segment({', '.join(code.parameters.values())}):{body}"
        exec(compile(text, "<framejit segment>", "exec"), code.namespace)
    if graph_record is not None:
        graph_record.guards = program.describe
        record.add_graph(graph_record)
    return program, code.namespace.pop("segment")


def _compile_graph(segment: Segment, backend: Backend, record: GraphRecord, guards: list[Guard]) -> list[str]:
    """The lines that run the graph, or give up and leave the whole segment to CPython."""
    code, graph = segment.code, segment.tx.graph
    with record.owner.phase("trace"):
        module = graph.scope.finish([graph.argument(output) for output in code.outputs])
        record.code = graph_modules.listing(module.graph)
    module.meta.update(shapes=graph.shapes, record=record, needs_transaction=graph.needs_transaction)
    inputs = list(graph.inputs.values())
    reals = [value.hint if isinstance(value, Scalar) else value.real for value in inputs]
    overlap = _overlap_guard(list(graph.written_inputs), inputs)
    if overlap is not None:
        guards.append(overlap)
        if overlap.expected:
            if graph.needs_transaction:
                raise CannotUndo("its inputs overlap")
            backend = resolve_backend("eager")  # the others may assume that a write shows through no other input
    under = graph.scope.first_modes or graph.entry_modes
    with modes.applied(under), _remaining_time(record.owner, "backend"):
        module.meta["settings"] = repr(torch_state.snapshot().values)
        compiled = backend.compile_fn(module, reals)
    if graph.derivatives.transforms:
        compiled = transforms.unwinding_after(compiled)
    run = modes.running_under(graph.entry_modes, under, compiled, graph.changes_modes)
    if graph.random and graph.fallible:
        run = _rewinding_generators(run, {real.device for real in reals if isinstance(real, torch.Tensor)})
    sources = [scalars.source_of(segment.tx, v) if isinstance(v, Scalar) else v.source for v in inputs]
    call = f"{code.constant(run)}({', '.join(code.parameter(source) for source in sources if source)})"
    recover = _recovery(
        record.owner, is_expected=bool(graph.fallible or graph.random or graph.written_inputs or graph.shapes.symbols)
    )
    return [
        "try:",
        f"    [{', '.join(code.outputs.values())}] = {call}",
        "except Exception as error:",
        f"    return {code.constant(recover)}(error)",
    ]


@contextlib.contextmanager
def _remaining_time(record: Record, phase: str) -> Iterator[None]:
    """Count the time that a backend has not put down to phases of its own."""
    start, counted = time.perf_counter(), record.counters.compile_seconds
    yield
    seconds = max(0.0, time.perf_counter() - start - (record.counters.compile_seconds - counted))
    record.seconds_by_phase[phase] += seconds
    record.count("compile_seconds", seconds)


def _overlap_guard(written: list[TensorValue], inputs: list[TensorValue | Scalar]) -> MemoryOverlapIs | None:
    others = [value for value in inputs if isinstance(value, TensorValue) and value not in set(written)]
    if not written or len(written) + len(others) < 2:
        return None
    overlaps = memory_overlaps([value.real for value in written], [value.real for value in others])
    sources = [tuple(value.source for value in group if value.source) for group in (written, others)]
    return MemoryOverlapIs(sources[0], sources[1], overlaps)


def _recovery(record: Record, is_expected: bool) -> Callable[[Exception], Any]:
    """An operator that fails on its data is replayed in CPython, which raises eager's own exception at its line."""

    def recover(error: Exception) -> Any:
        if isinstance(error, _NEVER_REPLAYED) or stops_recomputation(error):
            raise error
        if not is_expected:
            report_bug(record, error)
        return RUN_ORIGINAL

    return recover


def _rewinding_generators(run: Callable[..., Any], devices: set[torch.device]) -> Callable[..., Any]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        indices = {device.index for device in devices if device.type == "cuda"} or {torch.cuda.current_device()}
        generators += [torch.cuda.default_generators[index] for index in indices]

    def rewinding(*inputs: Any) -> Any:
        states = [generator.get_state() for generator in generators]
        try:
            return run(*inputs)
        except Exception:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            raise

    return rewinding

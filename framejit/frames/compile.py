"""Turns a traced segment into a guard program and a function, by way of the backend."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from framejit.backends.registry import is_bundled, resolve_backend
from framejit.frames.hook import Failure
from framejit.frames.recovery import Draws, Recovery, noticing_writes
from framejit.guards import torch_state
from framejit.guards.kinds import Guard, MemoryOverlapIs, TensorMatches
from framejit.guards.program import GuardProgram, memory_overlaps
from framejit.guards.sources import Computed, Source
from framejit.support import interrupts
from framejit.support.backend_contract import Backend, CannotUndo, CompiledGraph
from framejit.support.records import GraphRecord, Location, Record
from framejit.torch_internals import lending, transforms, wrappers
from framejit.tracer import scalars
from framejit.tracer.builtin import storage
from framejit.tracer.segment import Segment
from framejit.tracer.torch_rules import graph_modules, modes
from framejit.variables import DictValue, ScalarValue, TensorValue

_LEAST_WORK_TO_LACK_MEMORY = 100_000  # elements

Pause = Callable[[list[Any]], Any]
OnFailure = Callable[[Recovery, BaseException, list[Any]], Any]


def compile_segment(
    segment: Segment,
    backend: Backend,
    record: Record,
    location: Location,
    pause: Pause | None,
    on_failure: OnFailure,
    more_guards: Sequence[Guard],
) -> tuple[GuardProgram, Callable[..., Any]]:
    """`pause` makes the function's result from the frames' values, unless the segment returns."""
    code, graph = segment.code, segment.tx.graph
    lines: list[str] = []
    guards = list(more_guards)
    graph_record = None
    if graph.operator_count:
        graph_record = GraphRecord(record, location, operators=graph.operators, regions=graph.regions.kept)
        graph_record.unrolled = graph.regions.refused_loops()
        with wrappers.without_overrides() if graph.has_wrappers else contextlib.nullcontext():
            recovery, lines = _compile_graph(segment, backend, graph_record, guards, on_failure)
    result = segment.results[0] if pause is None else f"{code.constant(pause)}([{', '.join(segment.results)}])"
    with record.phase("guards"):
        program = GuardProgram([*segment.guards(), *guards], list(code.parameters))
        body = "".join(f"\n    {line}" for line in (*lines, *code.lines, f"return {result}"))
        text = f"def segment({', '.join(code.parameters.values())}):{body}"
        exec(compile(text, "<framejit segment>", "exec"), code.namespace)
    if graph_record is not None:
        recovery.program = program
        graph_record.guards = program.describe
        record.add_graph(graph_record)
    return program, code.namespace.pop("segment")


def _compile_graph(
    segment: Segment, backend: Backend, record: GraphRecord, guards: list[Guard], on_failure: OnFailure
) -> tuple[Recovery, list[str]]:
    """The lines that run the graph, or else end the segment with a `Failure`."""
    code, graph = segment.code, segment.tx.graph
    with record.owner.phase("trace"):
        module = graph.scope.finish([graph.argument(output) for output in code.outputs])
        record.code = graph_modules.listing(module.graph)
    module.meta.update(shapes=graph.shapes, record=record, needs_transaction=graph.needs_transaction)
    module.meta["has_wrappers"] = graph.has_wrappers
    inputs = list(graph.inputs.values())
    reals = [value.hint if isinstance(value, ScalarValue) else value.real for value in inputs]
    if segment.tx.copies is not None:
        module.meta["in_background"] = True
        reals = [_as_guarded(segment, value, real) for value, real in zip(inputs, reals, strict=True)]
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
        compiled = _call_backend(backend, module, reals)
    recovery = _recovery(segment, backend, record.owner)
    if graph.is_interruptible:
        compiled = types.MethodType(interrupts.interruptible, compiled)
    elif graph.written_inputs and (graph.exits.has_gradients or not backend.transactional):
        compiled = noticing_writes(compiled, [at for at, value in enumerate(inputs) if value in graph.written_inputs])
    if graph.has_wrappers:
        compiled = wrappers.below_overrides(compiled)
    if graph.derivatives.transforms:
        compiled = transforms.unwinding_after(compiled)
    run = modes.running_under(graph.entry_modes, under, compiled, graph.changes_modes)
    may_fail = graph.exits.is_fallible or graph.shapes.symbols or graph.exits.work > _LEAST_WORK_TO_LACK_MEMORY
    if graph.random and may_fail:
        recovery.draws = Draws({real.device for real in reals if isinstance(real, torch.Tensor)})
        run = recovery.draws.around(run)
    sources = [scalars.source_of(segment.tx, v) if isinstance(v, ScalarValue) else v.source for v in inputs]
    lent, lines = _lent_inputs(segment), []
    if lent:
        lines.append(f"lent = {code.spell_call(lending.lend, code.parameter(Computed(_together, *lent)))}")
    arguments = (f"lent[{lent[source]}]" if source in lent else code.parameter(source) for source in sources if source)
    call = code.spell_call(run, *arguments)
    return recovery, [
        *lines,
        "try:",
        f"    [{', '.join(code.outputs.values())}] = {call}",
        "except BaseException as error:",
        f"    return {code.constant(Failure)}({code.constant(functools.partial(on_failure, recovery))}, error)",
    ]


def _lent_inputs(segment: Segment) -> dict[Source, int]:
    """Numbers the tensors that are only extended by `cat`, and whose place in a dict the result then takes."""
    graph, found = segment.tx.graph, list[Source]()
    mappings = [target for target in segment.tx.changed if isinstance(target, DictValue) and target.source]
    for mapping, key in ((m, key) for m in mappings for key in m.changes if not graph.exits.has_gradients):
        node = getattr(mapping.entries.get(key), "node", None)
        if node is not None and node.target in (torch.cat, torch.concat):
            first = node.all_input_nodes[0]
            old, users = graph.inputs.get(first), {user for user in first.users if user.target != "size"}
            is_only_extended = isinstance(old, TensorValue) and old.type is torch.Tensor and users == {node}
            if old and is_only_extended and old.source and old.source == storage.entry_source(mapping, key):
                found.append(old.source)
    found = [source for source in found if source not in segment.code.parameters]  # which the effects would keep
    return {source: number for number, source in enumerate(found)} if len(found) >= lending.FEWEST_TENSORS else {}


def _together(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensors


def _as_guarded(segment: Segment, value: TensorValue | ScalarValue, real: Any) -> Any:
    """Calls go on during a compile in the background, and may freeze or thaw a leaf."""
    guard = segment.tx.guards.get((value.source, TensorMatches))
    if not isinstance(guard, TensorMatches) or not real.is_leaf or (real.is_inference() and guard.requires_grad):
        return real
    return real.detach().requires_grad_(guard.requires_grad)


def _call_backend(backend: Backend, module: GraphModule, inputs: list[Any]) -> CompiledGraph:
    if is_bundled(backend):
        return backend.compile_fn(module, inputs)
    with interrupts.with_forks():
        return interrupts.call_foreign(backend.compile_fn, module, inputs)


def _recovery(segment: Segment, backend: Backend, record: Record) -> Recovery:
    tx, graph = segment.tx, segment.tx.graph
    return Recovery(
        record,
        operator_lines=frozenset(location[:2] for location in graph.operators) | graph.exits.raising_lines,
        work=sys.maxsize if graph.regions.kept else tx.work,
        is_fallible=graph.exits.is_fallible,
        writes=bool(graph.written_inputs),
        has_gradients=graph.exits.has_gradients,
        is_users_code=backend is resolve_backend("eager"),
        once=graph.exits.once,
        landing=None if graph.exits.once else graph.exits.landing(bool(graph.written_inputs)),
        told_compiling=frozenset(frame.listing for frame in tx.asked_if_compiling),
    )


@contextlib.contextmanager
def _remaining_time(record: Record, phase: str) -> Iterator[None]:
    """Count the time that a backend has not put down to phases of its own."""
    start, counted = time.perf_counter(), record.counters.compile_seconds
    yield
    seconds = max(0.0, time.perf_counter() - start - (record.counters.compile_seconds - counted))
    record.seconds_by_phase[phase] += seconds
    record.count("compile_seconds", seconds)


def _overlap_guard(written: list[TensorValue], inputs: list[TensorValue | ScalarValue]) -> MemoryOverlapIs | None:
    others = [value for value in inputs if isinstance(value, TensorValue) and value not in set(written)]
    written, others = ([value for value in group if not wrappers.has_parts(value.real)] for group in (written, others))
    if not written or len(written) + len(others) < 2:
        return None
    overlaps = memory_overlaps([value.real for value in written], [value.real for value in others])
    sources = [tuple(value.source for value in group if value.source) for group in (written, others)]
    return MemoryOverlapIs(sources[0], sources[1], overlaps)

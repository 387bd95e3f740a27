"""The functions behind `nn.LSTM`, `nn.GRU` and `nn.RNN`. Running them on examples would unroll them for one length."""

from __future__ import annotations

from typing import Any

import torch

from framejit.polyfills import packing
from framejit.shapes import CannotInfer, Inferred
from framejit.shapes.recurrent import GATES, Recurrence, read_recurrence
from framejit.shapes.torch_messages import refusing
from framejit.support.nested import tensors_in
from framejit.torch_internals.functions import PACK_SEQUENCES, PAD_SEQUENCES
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import operators
from framejit.tracer.torch_rules.subgraphs import fresh_example
from framejit.variables import Value


@handles_each(*GATES)
def _recurrent(function: Any, tx: Tracer, /, *args: Value) -> Value | None:
    graph = tx.graph
    if not tx.policy.keeps_regions or graph.derivatives.levels.kinds or tx.history.runs_subgraphs:
        return None
    examples = operators.examples_of(tx, args)
    try:
        with refusing():
            call = read_recurrence(function, examples)
    except CannotInfer:
        return None
    if call is None:
        return None
    needs_gradients = graph.modes.grad and any(tensor.requires_grad for tensor in tensors_in(examples))
    results = tuple(fresh_example(tx, result, needs_gradients) for result in _results(tx, call))
    is_random = bool(call.dropout) and len(call.layers) > 1
    inferred = Inferred(results, fallible=call.batch_sizes is not None, random=is_random, heavy=True)
    result = operators.add_call(tx, function, args, {}, inferred)
    graph.regions.kept.append(("loop", next(iter(reversed(graph.scope.graph.nodes))).meta["location"]))
    return result


def _results(tx: Tracer, call: Recurrence) -> list[torch.Tensor]:
    def empty(sizes: Any, order: Any) -> torch.Tensor:
        options = {"dtype": call.data.dtype, "device": "cpu"}
        return tx.graph.shapes.run(torch.empty_permuted, (sizes, order), options).value  # type: ignore[no-any-return]

    sizes = call.output_sizes
    order = (1, 0, 2) if call.batch_first else tuple(range(len(sizes)))
    return [empty([sizes[dim] for dim in order], order), *(empty(state.shape, (0, 1, 2)) for state in call.states)]


@handles(PACK_SEQUENCES)
def _pack(tx: Tracer, /, *args: Value) -> Value | None:
    return calls.call_polyfill(tx, packing.pack, *args) if tx.policy.keeps_regions and len(args) == 3 else None


@handles(PAD_SEQUENCES)
def _pad(tx: Tracer, /, *args: Value) -> Value | None:
    return calls.call_polyfill(tx, packing.pad, *args) if tx.policy.keeps_regions and len(args) == 5 else None

"""`torch.cond`, `torch.while_loop`, the scans, activation checkpointing and `flex_attention`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from framejit.polyfills import attention, scans
from framejit.support import higher_order
from framejit.torch_internals.functions import ASSOCIATIVE_SCAN, MAP, SCAN
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles, handles_named
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.modes import AUTOCAST_DEVICES
from framejit.tracer.torch_rules.subgraphs import call_inside, close, fresh_example, layout, tensors_of, with_tensors
from framejit.variables import FALSE, NONE, Constant, Object, ScalarValue, TensorValue, Value

# The values that make no difference to a block without effects.
_CHECKPOINT_OPTIONS = {
    "preserve_rng_state": (True, False),
    "determinism_check": ("default", "none"),
    "debug": (False,),
    "early_stop": (True, False),
}


def _is_decided_by_data(value: Value) -> bool:
    return isinstance(value, TensorValue) or (isinstance(value, ScalarValue) and value.depends_on_data)


def _outline(tx: Tracer, tree: Value) -> Any:
    """All but the tensors' contents, to compare two results."""
    return constants.unwrap(tx, subgraphs.map_tensors(tx, tree, lambda t: Constant(layout(tx.graph.example(t)))))


def _captured(*scopes: GraphScope) -> list[torch.fx.Node]:
    return list(dict.fromkeys(node for scope in scopes for node in scope.captured))


@contextlib.contextmanager
def _conditional(tx: Tracer, purpose: str) -> Iterator[GraphScope]:
    """A subgraph that may not run. What inference assumes of sizes it assumes everywhere, so it would go unchecked."""
    checks = tx.graph.shapes.check_count()
    with tx.graph.subgraph(purpose) as scope:
        yield scope
    if tx.graph.shapes.check_count() > checks:
        raise breaks.SUBGRAPH(f"{purpose} needs something of a size that depends on data")


@handles(torch.cond)
def _cond(tx: Tracer, /, pred: Value, true_fn: Value, false_fn: Value, operands: Value = NONE) -> Value:
    graph, args = tx.graph, [] if operands is NONE else iteration.unpack(tx, operands)
    if not _is_decided_by_data(pred):
        return calls.call(tx, true_fn if operators.truth(tx, pred) else false_fn, args)
    if isinstance(pred, TensorValue) and graph.example(pred).numel() != 1:
        raise breaks.SUBGRAPH("`torch.cond` is chosen by more than one value")
    scopes, results, outputs = [], [], []
    for branch in (true_fn, false_fn):
        with _conditional(tx, "`torch.cond`") as scope:
            results.append(call_inside(tx, branch, args))
            outputs.append([*map(graph.argument, tensors_of(tx, results[-1]))])
            scopes.append(scope)
    if _outline(tx, results[0]) != _outline(tx, results[1]):
        raise breaks.SUBGRAPH("`torch.cond` returns other shapes or strides than its sibling")
    captured = _captured(*scopes)
    branches = [close(tx, scope, nodes, captured) for scope, nodes in zip(scopes, outputs, strict=True)]
    pairs = zip(*([graph.example(tensor) for tensor in tensors_of(tx, result)] for result in results), strict=True)
    examples = [fresh_example(tx, first, first.requires_grad or second.requires_grad) for first, second in pairs]
    tensors = subgraphs.add_call(tx, higher_order.cond, (graph.argument(pred), *branches, captured), examples)
    return with_tensors(tx, results[0], tensors)


@handles(torch.while_loop)
def _while_loop(tx: Tracer, /, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Value:
    graph, carried = tx.graph, tx.new_tuple(iteration.unpack(tx, carried_inputs))
    starts = [graph.example(tensor) for tensor in tensors_of(tx, carried)]
    scopes, results, outputs = [], [], []
    for function in (cond_fn, body_fn):
        with _conditional(tx, "`torch.while_loop`") as scope:
            inputs = [subgraphs.new_input(tx, fresh_example(tx, start, start.requires_grad)) for start in starts]
            results.append(call_inside(tx, function, iteration.unpack(tx, with_tensors(tx, carried, inputs))))
            outputs.append([*map(graph.argument, tensors_of(tx, results[-1]))])
            scopes.append(scope)
    condition, following = results
    is_sequence = following.type in (tuple, list)
    if not isinstance(condition, TensorValue) or not is_sequence:
        raise breaks.SUBGRAPH("`torch.while_loop` returns no tensor")
    if _outline(tx, tx.new_tuple(iteration.unpack(tx, following))) != _outline(tx, carried):
        raise breaks.SUBGRAPH("`torch.while_loop` returns other shapes, strides or numbers than it takes")
    ends = [graph.example(tensor) for tensor in tensors_of(tx, following)]
    needs_grad = any(example.requires_grad for example in (*starts, *ends))
    captured = _captured(*scopes)
    functions = [close(tx, scope, nodes, captured) for scope, nodes in zip(scopes, outputs, strict=True)]
    args = (*functions, [*map(graph.argument, tensors_of(tx, carried))], captured)
    examples = [fresh_example(tx, start, needs_grad and start.is_floating_point()) for start in starts]
    return with_tensors(tx, carried, subgraphs.add_call(tx, higher_order.while_loop, args, examples))


def _scan(polyfill: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    is_refused = any(listing.code.co_filename == scans.__file__ for listing, _ in tx.policy.refused_regions)
    return calls.call(tx, tx.pin(polyfill), [Constant(tx.policy.keeps_regions and not is_refused), *args], kwargs)


for _name, _polyfill in ((ASSOCIATIVE_SCAN, scans.associative_scan), (SCAN, scans.scan), (MAP, scans.map_)):
    handles_named(*_name)(functools.partial(_scan, _polyfill))


@handles_named("torch.utils.checkpoint", "checkpoint")
def _checkpoint(tx: Tracer, function: Value, /, *args: Value, use_reentrant: Value = NONE, **kwargs: Value) -> Value:
    from torch.utils.checkpoint import checkpoint

    graph, names = tx.graph, {*_CHECKPOINT_OPTIONS, *inspect.getfullargspec(inspect.unwrap(checkpoint)).kwonlyargs}
    given = {name: tx.realize(kwargs.pop(name)) for name in [*kwargs] if name in names}
    options = {
        name: value if isinstance(value, Object) else constants.unwrap(tx, value) for name, value in given.items()
    }
    if constants.unwrap(tx, use_reentrant) is not False:
        raise breaks.SUBGRAPH("`checkpoint` is traced only with `use_reentrant=False`")
    if other := next((name for name in options if options[name] not in _CHECKPOINT_OPTIONS.get(name, ())), None):
        raise breaks.SUBGRAPH(f"`checkpoint` is not traced with this `{other}`")
    if not graph.modes.grad:
        return calls.call(tx, function, args, kwargs)
    with graph.subgraph("`checkpoint`") as scope:
        first_serial = tx.created + 1
        result = call_inside(tx, function, args, **kwargs)
        # A tensor that it merely passes on stays that same tensor.
        made = list(dict.fromkeys(tensor for tensor in tensors_of(tx, result) if tensor.serial >= first_serial))
        outputs = [*map(graph.argument, made)]
    if graph.random and not options.get("preserve_rng_state", True):
        raise breaks.SUBGRAPH("`checkpoint` may draw other random numbers when it runs again")
    captured = _captured(scope)
    examples = [graph.example(tensor) for tensor in made]
    args_ = (close(tx, scope, outputs, captured), captured)
    for tensor, successor in zip(made, subgraphs.add_call(tx, higher_order.checkpoint, args_, examples), strict=True):
        graph.replace(tensor, successor)
    return result


def _trace_modifier(tx: Tracer, function: Value, dtypes: list[torch.dtype], device: torch.device) -> tuple[Any, Any]:
    graph = tx.graph
    with graph.subgraph("`flex_attention`") as scope:
        scope.is_elementwise = True
        inputs = [subgraphs.new_input(tx, graph.shapes.empty_strided((), (), dtype, device)) for dtype in dtypes]
        if function is not NONE:
            result = call_inside(tx, function, inputs)
        elif dtypes[0].is_floating_point:
            result = inputs[0]
        else:
            result = operators.compare(tx, "ge", inputs[0], Constant(0))
        if not isinstance(result, TensorValue) or graph.example(result).dim():
            raise breaks.SUBGRAPH("`flex_attention` does not return a tensor of one element")
        output = graph.argument(result)
    return close(tx, scope, [output], _captured(scope)), _captured(scope)


@handles_named("torch.nn.attention.flex_attention", "flex_attention")
def _flex_attention(
    tx: Tracer,
    /,
    query: Value,
    key: Value,
    value: Value,
    score_mod: Value = NONE,
    block_mask: Value = NONE,
    scale: Value = NONE,
    enable_gqa: Value = FALSE,
    return_lse: Value = FALSE,
    kernel_options: Value = NONE,
    *,
    return_aux: Value = NONE,
) -> Value:
    graph = tx.graph
    if return_aux is not NONE or operators.truth(tx, return_lse):
        raise breaks.SUBGRAPH("`flex_attention` comes with a request for more than the output")
    if not all(isinstance(tensor, TensorValue) for tensor in (query, key, value)):
        raise breaks.SUBGRAPH("`flex_attention` comes with unusual tensors")
    q, k, v = (graph.example(tensor) for tensor in tensors_of(tx, tx.new_tuple([query, key, value])))
    is_cast = dict(zip(AUTOCAST_DEVICES, graph.modes.autocast, strict=True)).get(q.device.type, (False,))[0]
    if is_cast and q.dtype == k.dtype == v.dtype:
        args_ = query, key, value, score_mod, block_mask, scale, enable_gqa
        return calls.call(tx, tx.pin(attention.flex_attention_under_autocast), args_)
    mask_mod = NONE if block_mask is NONE else attributes.get_attribute(tx, block_mask, "mask_mod")
    if not _is_plain_attention(tx, q, k, v, block_mask, constants.unwrap(tx, enable_gqa)):
        raise breaks.SUBGRAPH(
            "`flex_attention` comes with another device's autocast, or with tensors that eager may refuse"
        )
    precision, positions = torch.promote_types(q.dtype, torch.float32), [torch.int64] * 4
    score_graph, score_captured = _trace_modifier(tx, score_mod, [precision, *positions], q.device)
    mask_graph, mask_captured = _trace_modifier(tx, mask_mod, positions, q.device)
    factor = 1 / math.sqrt(int(q.shape[-1])) if scale is NONE else constants.unwrap(tx, scale)
    order = (*sorted(range(3), key=q.stride, reverse=True), 3)
    sizes = (*q.shape[:3], v.shape[3])
    output = graph.shapes.run(torch.empty_permuted, (sizes, order), {"dtype": q.dtype, "device": q.device}).value
    log_sums = graph.shapes.run(torch.empty, (q.shape[:3],), {"dtype": precision, "device": q.device}).value
    sources = (q, k, v, *(node.meta["example_value"] for node in score_captured))
    needs_grad = graph.modes.grad and any(getattr(example, "requires_grad", False) for example in sources)
    tensors = [*map(graph.argument, (query, key, value))]
    args = (*tensors, score_graph, mask_graph, factor, score_captured, mask_captured)
    examples = [fresh_example(tx, example, needs_grad) for example in (output, log_sums)]
    return subgraphs.add_call(tx, higher_order.flex_attention, args, examples)[0]


def _is_plain_attention(tx: Tracer, q: Any, k: Any, v: Any, block_mask: Value, enable_gqa: bool) -> bool:
    if any(t.dim() != 4 or t.dtype != q.dtype for t in (q, k, v)) or any(on for on, _ in tx.graph.modes.autocast):
        return False
    if q.device.type == "cpu" and tx.graph.modes.grad and any(t.requires_grad for t in (q, k, v)):
        return False
    if block_mask is not NONE:
        lengths = tx.new_tuple([tx.graph.number(t.shape[2]) for t in (q, k)])
        if not operators.equal(tx, attributes.get_attribute(tx, block_mask, "seq_lengths"), lengths):
            return False
    heads_fit = q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0)
    return bool(heads_fit and k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3])

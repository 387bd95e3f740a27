"""Runs a captured graph on examples, under the recorder."""

from __future__ import annotations

import bisect
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from framejit.aten.record import attention
from framejit.aten.record.eager_gradients import following_eager
from framejit.aten.record.linearity import is_linear
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import NodeContext, TapeValue
from framejit.shapes import call_on_examples
from framejit.shapes.contract import Symbolic
from framejit.support import higher_order
from framejit.support.nested import map_leaves, tensors_in
from framejit.torch_internals import autograd_state, gradients, switches
from framejit.torch_internals.autograd_state import set_grad_enabled
from framejit.torch_internals.transforms import is_wrapper, unwrapped
from framejit.torch_internals.wrappers import plain_parts


@dataclass
class CustomCall:
    """One call of a custom `autograd.Function`."""

    node: fx.Node
    results: Sequence[torch.Tensor]
    versions: list[int]  # of the results, when they were made
    is_linear: bool = True  # in its gradients, as far as its backward has been recorded


class CapturedRunner:
    def __init__(self, recorder: Recorder, regions: Mapping[Any, Callable[..., Any]]) -> None:
        """`regions` has what records each kind of loop and branch."""
        self.recorder = recorder
        self.is_inference_mode = torch.is_inference_mode_enabled()
        self._sequence_numbers: list[int] = []
        self._origins: list[NodeContext] = []
        self.custom_calls: list[CustomCall] = []
        self._replacements: dict[Any, Callable[..., Any]] = {
            getattr: self._getattr,
            gradients.gradients: self._gradients,
            gradients.require_gradient: _require_gradient,
            higher_order.checkpoint: self._checkpoint,
            higher_order.flex_attention: functools.partial(attention.record_flex_attention, recorder),
            **{node: functools.partial(record, recorder) for node, record in regions.items()},
        }
        if self.is_inference_mode:
            self._replacements[set_grad_enabled] = lambda enabled: None

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Puts back the modes that a graph sets, should it stop halfway.

        Inference mode gives way to plain `no_grad`, under which examples count their versions.
        """
        grad_enabled = torch.is_grad_enabled() and not self.is_inference_mode
        with switches.keeping_autocast(), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            yield

    def run(self, module: fx.GraphModule, *inputs: Any) -> tuple[Any, ...]:
        tape = self.recorder.tape
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        outer = tape.origin
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = functools.partial(self.run, found) if isinstance(found, fx.GraphModule) else found
            elif node.op not in ("placeholder", "output"):
                self._enter(self._origin(node, outer))
                values[node] = self._call(node, *_filled((node.args, node.kwargs), values))
                with self.recorder.own_code():
                    tape.numbers.check_assumptions()
        self._enter(outer)
        return tuple(_filled(module.graph.output_node().args[0], values))

    def origin_of(self, autograd_node: Any) -> NodeContext:
        """The context of the captured node that made this autograd node."""
        index = bisect.bisect_right(self._sequence_numbers, autograd_state.sequence_number(autograd_node))
        return self._origins[index - 1]

    def _call(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        if node.op == "call_method":
            function = getattr(torch.Tensor if isinstance(args[0], torch.Tensor) else type(args[0]), function)
        if _makes_unknown(node) and any(isinstance(item, Symbolic) for item in args):
            with self.recorder.own_code():
                return self.recorder.tape.numbers.opaque(function, args, node.meta["example_value"].node.pytype)
        if function in (higher_order.autograd_function, higher_order.transformable_function):
            function = functools.partial(self._custom_function, node)
        return call_on_examples(self._replacements.get(function, function), args, kwargs)

    def _enter(self, origin: NodeContext) -> None:
        self.recorder.tape.origin = origin
        self._sequence_numbers.append(autograd_state.next_sequence_number())
        self._origins.append(origin)

    def _origin(self, node: fx.Node, outer: NodeContext) -> NodeContext:
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        is_marked = bool(node.meta.get("should_fallback")) or name in self.recorder.consumer.fallbacks
        return NodeContext(node.meta.get("location"), outer.should_fallback or is_marked, outer.checkpoint)

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        result = getattr(owner, name, *default)
        if name == "data" and isinstance(owner, torch.Tensor):
            self.recorder.memory.alias(result).is_data = True
        return result

    def _gradients(self, outputs: Any, tangents: Any, inputs: Any, retain_graph: bool, *options: bool) -> Any:
        """The examples keep their saved tensors, so that the graph's own backward can still be recorded."""
        running = gradients.ancestry(outputs, inputs).running
        if not retain_graph:
            self.recorder.spent.update(filter(autograd_state.saves_tensors, running))
        # Under `torch.func`, and for batched gradients, eager takes the paths for subclasses too.
        is_transformed = any(map(is_wrapper, tensors_in((outputs, tangents))))
        with following_eager(self.recorder, () if is_transformed else running):
            return gradients.gradients(outputs, tangents, inputs, True, *options)

    def _custom_function(self, node: fx.Node, forward: Any, backward: Any, *rest: Any) -> Sequence[torch.Tensor]:
        values = self.recorder.tape.values

        def watched(*inputs: Any) -> Any:
            gradients, first_new = self._plain_values(inputs[: len(results)]), len(values)
            given = backward(*inputs)
            call.is_linear &= is_linear(self._plain_values(given), gradients, values[first_new:])
            return given

        function: Any = node.target
        results: Sequence[torch.Tensor] = function(forward, backward and watched, *rest)
        self.custom_calls.append(call := CustomCall(node, results, [*map(autograd_state.version, results)]))
        return results

    def _plain_values(self, tensors: Any) -> list[TapeValue]:
        """The values of the tensors inside a transform's wrappers, or inside subclasses."""
        parts = [part for tensor in tensors_in(tensors) for part in plain_parts(unwrapped(tensor))]
        return [*map(self.recorder.value_of, parts)]

    def _checkpoint(self, body: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Sequence[Any]:
        """Mark the block's values, so that the backward computes them again from its operands."""
        tape, memory = self.recorder.tape, self.recorder.memory
        outer = tape.origin
        aliases = frozenset(memory.alias(part) for tensor in tensors_in(operands) for part in plain_parts(tensor))
        tape.origin = outer._replace(checkpoint=aliases | (outer.checkpoint or frozenset()))
        results = body(*operands)
        for tensor in tensors_in(results):  # or the next block's backward would run this one too
            value = memory.alias(tensor).storage.value.base
            value.origin = value.origin._replace(checkpoint=outer.checkpoint)
        self._enter(outer)
        return results


class _HiddenLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


def _require_gradient(tensor: torch.Tensor, flag: bool, anchor: torch.Tensor) -> Any:
    """The gradient that would go into the leaf's `.grad` is dropped, and so is never computed."""
    if not flag:
        return tensor.detach()
    with torch.enable_grad():
        return autograd_state.bare_apply(_HiddenLeaf)(anchor, [tensor.detach()])


def _makes_unknown(node: fx.Node) -> bool:
    """Whether it is arithmetic on numbers that depend on data, for whose result the tracer had no expression."""
    example = node.meta.get("example_value")
    if not isinstance(example, Symbolic) or example.node.hint is not None:
        return False
    operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
    symbols = example.node.expr.free_symbols
    return all(isinstance(item, Symbolic) and symbols.isdisjoint(item.node.expr.free_symbols) for item in operands)


def _filled(item: Any, values: Mapping[fx.Node, Any]) -> Any:
    """Arguments with values in the place of nodes. Unlike `fx.map_arg`, it gives ordinary lists."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(fill, (leaf.start, leaf.stop, leaf.step)))
        return values[leaf] if isinstance(leaf, fx.Node) else leaf

    return map_leaves(fill, item)

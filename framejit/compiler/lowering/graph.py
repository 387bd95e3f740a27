"""Walks a functional ATen graph: lowers each operator that it can, and leaves the others to ATen."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from framejit.compiler import ops
from framejit.compiler.index import Expr, Index, hint
from framejit.compiler.layout import Layout, dense_strides, is_nested, same_strides
from framejit.compiler.lowering.calls import Calls, Flag, Opaque, fits_buffer, is_sequence
from framejit.compiler.lowering.context import Context, Unsupported, require
from framejit.compiler.lowering.elements import common_dtype
from framejit.compiler.lowering.operand import Operand, Storage
from framejit.compiler.lowering.regions import lower_region
from framejit.compiler.lowering.registry import COMPLEX_LOWERINGS, LOWERINGS, overloads
from framejit.compiler.lowering.results import Results
from framejit.compiler.lowering.views import REPEATING_VIEWS, RESHAPES, SIZE, STRIDE, VIEWS, count_readers
from framejit.compiler.program import Program
from framejit.compiler.target import DeviceTarget
from framejit.operators import traits
from framejit.support.dtypes import COMPLEX, DTYPES, FLOAT8, REALS
from framejit.support.nested import leaves, map_leaves
from framejit.support.regions import Region
from framejit.torch_internals.tensors import has_symbolic_sizes

_CAST = torch.ops.aten._to_copy.default
_WRITE = torch.ops.aten.copy_.default
_TAKE_EMPTY = overloads("cat _embedding_bag_backward")


def lower_graph(graph: fx.Graph, targets: Mapping[str, DeviceTarget], on_fallback: Callable[[str], None]) -> Program:
    """`targets` holds the device types to generate code for."""
    return _GraphLowering(graph, targets, on_fallback, Program()).run()


@functools.cache
def _short_name(operator: Any) -> str:
    """What an operator is called in the names of kernels."""
    name: str = operator.__name__.partition(".")[0]
    return re.sub("native_|_legit_no_training|_with_indices|_forward|unsafe_", "", name).strip("_")


@functools.cache
def _tensor_positions(operator: Any) -> tuple[int, ...]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return tuple(position for position, argument in enumerate(arguments) if str(argument.type) == "Tensor")


def _results_read(node: fx.Node) -> Any:
    """The node's example, without the results that nothing reads. A kernel may not compute those as predicted."""
    example = node.meta.get("val")
    if not isinstance(example, (list, tuple)) or {user.target for user in node.users} != {operator.getitem}:
        return example
    read = {user.args[1] for user in node.users}
    return [item if position in read else None for position, item in enumerate(example)]


def _is_empty(node: fx.Node) -> bool:
    """Only with static sizes, on which shape inference has run eager's own checks."""
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    is_static = all(isinstance(x, torch.Tensor) and x.is_cpu and not has_symbolic_sizes(x) for x in examples)
    return is_static and node.meta["val"].dtype in DTYPES and not node.meta["val"].numel()


def _only_chooses(node: fx.Node) -> bool:
    return all(isinstance(user.target, Region) and node not in user.args[1:] for user in node.users)


class _GraphLowering:
    def __init__(
        self,
        graph: fx.Graph,
        targets: Mapping[str, DeviceTarget],
        on_fallback: Callable[[str], None],
        program: Program,
        outer: Calls | None = None,
    ) -> None:
        self.graph, self.targets, self.on_fallback = graph, targets, on_fallback
        self.context = Context(program)
        self.calls = Calls(self.context, on_fallback, outer)
        self.symbols = self.calls.symbols
        self.results = Results(self.context, self.calls, targets)
        self.readers = count_readers(graph)

    def run(self) -> Program:
        program = self.context.program
        placeholders = [node for node in self.graph.nodes if node.op == "placeholder"]
        inputs = self.calls.inputs([node.meta.get("val") for node in placeholders])
        values = dict(zip(placeholders, inputs, strict=True))
        for node in self.graph.find_nodes(op="call_function", target=_WRITE):
            if isinstance(written := values[node.args[0]], Operand) and written.storage.buffer:
                program.written[written.storage.buffer] = None
        program.outputs = map_leaves(self.results.output, self._walk(values))
        return program

    def _walk(self, values: dict[fx.Node, Any]) -> list[Any]:
        unchecked: list[fx.Node] = []

        def waiting() -> list[Storage]:
            unchecked[:] = [x for x in unchecked if any(user is not node and user not in values for user in x.users)]
            found = (x.storage for x in leaves([values[x] for x in unchecked]) if isinstance(x, Operand))
            return [storage for storage in found if storage.buffer is None]

        self.context.waiting = waiting
        for node in self.graph.nodes:
            if node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._evaluate(node, args, kwargs)
                unchecked.append(node)
        outputs: Any = fx.node.map_arg(self.graph.output_node().args[0], values.__getitem__)
        return list(outputs)

    def _lower_way(self, graph: fx.Graph, program: Program, counter: Index | None, inputs: Sequence[Any]) -> None:
        inner = _GraphLowering(graph, self.targets, self.on_fallback, program, self.calls)
        placeholders = graph.find_nodes(op="placeholder")
        if counter is not None:
            inner.symbols.define(placeholders[0].meta["val"], counter)
        program.written = {x.storage.buffer: None for x in inputs[: len(program.inputs)]}
        following = inner._walk(dict(zip(placeholders, inputs if counter is None else [counter, *inputs], strict=True)))
        for state, value in zip(inputs, following, strict=False):
            if value is not state:
                inner.results.write_back(state, value)

    def _evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem and is_sequence(args[0]):
            return self._settle(node, args[0][args[1]])
        if (target is SIZE or target is STRIDE) and isinstance(args[0], Operand):
            return (args[0].sizes if target is SIZE else args[0].strides)[args[1]]
        if target is _WRITE:
            self.results.write_back(*args[:2])
            return args[0]
        if isinstance(target, Region):
            return lower_region(self.context, self.calls, self.results, node, args, self._lower_way)
        on_sizes = not hasattr(target, "_schema") and all(isinstance(arg, (int, Expr)) for arg in args)
        if on_sizes and (size := self.symbols.as_polynomial(example)) is not None:
            return size
        if on_sizes and _only_chooses(node) and (condition := self.symbols.as_condition(example)) is not None:
            return condition
        try:
            require(not node.meta.get("should_fallback"))
            if target in VIEWS and isinstance(args[0], Operand):
                return self._view(node, args[0])
            return self._settle(node, self._lower(node, args, kwargs))
        except Unsupported:
            return self._call(node, args, kwargs)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if (fill := getattr(target, "only_calls", None)) is not None:  # its first arguments are the result's layout
            blank = self.context.buffer(self.symbols.layout(node.meta["val"]), node.meta["val"].device)
            target, args = fill, (self.context.stored(blank), *args[2:])
        self.context.name = (str(target) if hasattr(target, "_schema") else "call") + node.meta.get("line_label", "")
        example: Any = node.meta.get("val")
        if fits_buffer(example) and not has_symbolic_sizes(example):
            self.context.free_operands_of_formulas([self.symbols.layout(example)])
        return self.calls.call(target, args, kwargs, _results_read(node), node.meta.get("fallible", True))

    def _settle(self, node: fx.Node, value: Any) -> Any:
        """Store a value with several readers. Fusion takes the store out again where it can."""
        readers = self.readers[node]
        if not isinstance(value, Operand) or readers.number <= 1:
            return value
        if value.storage.parts and not readers.all_inline:
            self.context.realize(value.storage)
        return self.context.read_again(value) if readers.all_inline else self.context.reused(value)

    def _view(self, node: fx.Node, x: Operand) -> Any:
        start = (base := node.all_input_nodes[0].meta["val"]).storage_offset()

        def window(example: torch.Tensor) -> Operand:
            sizes, strides, _ = self.symbols.layout(example)
            offset = example.storage_offset() if type(start) is int and not start else example.storage_offset() - start
            return Operand(x.storage, sizes, strides, x.offset + self.symbols.convert(offset))

        view = map_leaves(window, node.meta["val"])
        if node.target in RESHAPES and not (x.dtype in COMPLEX and x.layout == self.symbols.layout(base)):
            if not all(same_strides(y.sizes, y.strides, dense_strides(y.sizes)) for y in (x, view)):
                require(x.dtype in DTYPES)
                # Its base may have been given other strides since the example was made.
                self._enter(node, [x])
                return self._conform(self.context.reshape(x, view.sizes), view.layout)
        elif node.target in REPEATING_VIEWS and hint(view.numel) > hint(x.numel):
            self.context.reused(x)
        return view

    def _enter(self, node: fx.Node, operands: Sequence[Operand], with_results: bool = True) -> None:
        """Point the context at a node, if there is a target that can handle all its tensors."""
        examples = [example for example in leaves(node.meta.get("val")) if example is not None]
        require((examples or operands) and all(map(fits_buffer, examples)))
        device = examples[0].device if examples else operands[0].storage.device
        require(device.type in self.targets)
        dtypes = DTYPES | COMPLEX if device.type == "cpu" else DTYPES
        require(all(example.device == device and example.dtype in dtypes for example in examples))
        if node.target is _CAST and device.type == "cpu" and examples[0].dtype in REALS:
            dtypes |= FLOAT8
        require(all(x.storage.device == device and x.dtype in dtypes for x in operands))
        context = self.context
        context.results = [self.symbols.layout(example) for example in examples] if with_results else []
        context.device, context.target = device, self.targets[device.type]
        context.name, context.operands = _short_name(node.target) + node.meta.get("line_label", ""), operands
        context.is_inlined = self.readers[node].number <= 1 and self.readers[node].all_inline

    def _lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        context, common = self.context, LOWERINGS.get(node.target)
        is_targets_own = any(node.target in target.lowerings for target in self.targets.values())
        require(common or is_targets_own or node.target in COMPLEX_LOWERINGS)
        if not node.meta.get("fallible", True) and _is_empty(node):
            self._enter(node, [])
            return context.pointwise(lambda _: ops.FALSE)
        arguments = leaves((args, kwargs))
        operands = [argument for argument in arguments if isinstance(argument, Operand)]
        require(node.target in _TAKE_EMPTY or all(0 not in x.sizes for x in operands))
        require(not kwargs.get("pin_memory") and not any(isinstance(x, (Opaque, Flag)) for x in arguments))
        self._learn_size(node, operands, args)
        self._enter(node, operands)
        function, layouts = context.target.lowerings.get(node.target, common), context.results
        has_complex_tensor = any(x.dtype in COMPLEX for x in (*operands, *layouts))  # type: ignore[attr-defined]
        if has_complex_tensor or complex in map(type, arguments):
            function = COMPLEX_LOWERINGS.get(node.target) if has_complex_tensor else None
        if function is None or not all(is_nested(layout.sizes, layout.strides) for layout in layouts):
            raise Unsupported
        returned = function(context, *self._with_tensors(node.target, args, bool(operands)), **kwargs)
        if isinstance(returned, Operand):
            return self._conform(returned, layouts[0])
        if not layouts:  # it only checks
            return None
        conformed = map(self._conform, (x for x in returned if x is not None), layouts)
        return [None if example is None else next(conformed) for example in node.meta["val"]]

    def _learn_size(self, node: fx.Node, operands: Sequence[Operand], args: Any) -> None:
        """The layout of a result may have a size that only its lowering can work out."""
        if any(node.target in target.sizes for target in self.targets.values()):
            for size in filter(self.symbols.is_new, node.meta["val"].shape):
                self._enter(node, operands, with_results=False)
                require(node.target in self.context.target.sizes and all(x.dtype in DTYPES for x in operands))
                self.symbols.define(size, self.context.target.sizes[node.target](self.context, *args))

    def _with_tensors(self, operator: Any, args: Sequence[Any], has_tensor: bool) -> Sequence[Any]:
        """A Python number may stand for a tensor. Only pointwise lowerings take one as it is, beside a real tensor."""
        numbers = [at for at in _tensor_positions(operator) if at < len(args) and not isinstance(args[at], Operand)]
        if not numbers or (has_tensor and traits(operator).is_pointwise):
            return args
        return [self._as_tensor(arg) if at in numbers else arg for at, arg in enumerate(args)]

    def _as_tensor(self, number: Any) -> Operand:
        require(number is not None and type(number) is not complex)
        dtype = common_dtype([number])
        layout = Layout((), (), torch.float64 if dtype.is_floating_point else dtype)
        return self.context.pointwise(lambda _: self.context.number(number, layout.dtype), layout)

    def _conform(self, x: Operand, layout: Layout) -> Operand:
        """The same elements with eager's strides, which later views are given in."""
        if x.layout == layout:
            return x
        assert len(x.sizes) == len(layout.sizes), (x.sizes, layout)
        if x.dtype == layout.dtype and same_strides(layout.sizes, x.strides, layout.strides):
            return replace(x, sizes=layout.sizes, strides=layout.strides)
        require(is_nested(layout.sizes, layout.strides))
        return self.context.relaid(x, layout)

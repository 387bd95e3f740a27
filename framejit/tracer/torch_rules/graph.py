"""Builds the FX graph of a segment: its inputs, its symbolic numbers and its subgraphs."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence, Set
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule, Node

from framejit.guards.kinds import Guard, Is, TensorMatches
from framejit.guards.sources import Computed, InstanceDict, Item, Slot, Source
from framejit.shapes import CannotInfer, Inferred, ShapeContext, storage_key
from framejit.support.nodes import add_call
from framejit.support.records import Location
from framejit.torch_internals import autograd_state, dynamo, transforms
from framejit.torch_internals.modules import MEMBER_TABLES
from framejit.torch_internals.tensors import TensorBase
from framejit.torch_internals.wrappers import has_parts
from framejit.tracer import breaks
from framejit.tracer.exits import Exits, Trace
from framejit.tracer.journal import Journal
from framejit.tracer.origins import is_users
from framejit.tracer.policy import History
from framejit.tracer.regions.ledger import RegionLedger, Unfit
from framejit.tracer.torch_rules.graph_modules import CapturedModule, nameable
from framejit.tracer.torch_rules.integers import Integers, are_modest_ints
from framejit.tracer.torch_rules.levels import DerivativeState
from framejit.tracer.torch_rules.modes import Modes
from framejit.variables import Constant, Object, ScalarValue, TensorValue, Value

SIZE_ARITHMETIC = frozenset({operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg})
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_RECIPE_DEPTH = 16  # longer arithmetic on inputs is left to the guards, and enters the graph as one number
_STATIC_PARAMETER_SHAPES = 4  # kernels are faster on known weight shapes, so these get more tries


class GraphScope:
    """The graph being built, or a subgraph of it."""

    private_from: int | None = None  # if it runs later: the first serial of the objects that nothing else can change
    may_change: Container[Any] = ()  # of a region: the older objects that it can put back as they were
    unknowns: Set[Any] = frozenset()  # of a region: the symbols from data that are older
    decide: Callable[..., int | None] | None = None  # of a loop's body: it may choose the way of a branch
    is_elementwise = False  # its tensors stand for one element each, so indexing with them must read no data

    def __init__(self, modes: Modes | None, first_serial: int = 0, purpose: str = "") -> None:
        self.graph = Graph()
        self.first_modes = self.modes = modes  # None until there is an operator
        self.first_serial = first_serial  # objects made before this may not be written to
        self.purpose = purpose
        self.captured: dict[Node, Node] = {}  # a placeholder for each node of the enclosing scope
        self.subgraphs: dict[str, GraphModule] = {}
        self.written: list[torch.Tensor] = []
        self.changed: dict[Any, None] = {}  # those of `may_change` that it has
        self._last_input: Node | None = None

    def placeholder(self, name: str, example: Any) -> Node:
        last = self._last_input
        with self.graph.inserting_before(None) if last is None else self.graph.inserting_after(last):
            node = self._last_input = self.graph.create_node("placeholder", "input", name=_identifier(name))
        node.target = node.name
        node.meta["example_value"] = example
        return node

    def order_captured(self, order: Sequence[Node]) -> None:
        """Take exactly these outer nodes, in this order, after any other inputs."""
        for outer in order:
            node = self.captured.get(outer) or self.placeholder(outer.name, outer.meta["example_value"])
            if self._last_input is not None and self._last_input is not node:
                self._last_input.append(node)
            self._last_input = node

    def finish(self, outputs: Sequence[Any]) -> GraphModule:
        if self.modes is not None and self.first_modes is not None:
            for function, args in self.modes.calls_to_reach(self.first_modes):
                self.graph.call_function(function, args)
        self.graph.output(tuple(outputs))
        return CapturedModule(self.subgraphs, self.graph)


def _identifier(name: str) -> str:
    name = re.sub(r"_modules|_parameters|_buffers|[^A-Za-z0-9]+", "_", name)
    return re.sub(r"_+", "_", name)[-60:].lstrip("_0123456789").rstrip("_") or "value"


def _is_argument(source: Source) -> bool:
    """Whether it is an argument or inside a plain container that is, unlike a weight or a setting."""
    while isinstance(source, Item):
        source = source.base
    return isinstance(source, Slot)


def _is_passed_in(source: Source) -> bool:
    """Whether it is an argument, or inside an object that is, but for a module's parameters and buffers."""
    while isinstance(source, (Item, InstanceDict)) or getattr(source, "function", None) is list.__getitem__:
        if isinstance(source, Item) and source.index in MEMBER_TABLES:
            return False
        source = source.arguments[0] if isinstance(source, Computed) else getattr(source, "base")  # noqa: B009
    return isinstance(source, Slot)


class _Trace(Trace, Protocol):
    """What a graph needs of the tracer that owns it."""

    history: History
    journal: Journal | None
    work: int
    created: int

    def new(self, value: TensorValue) -> TensorValue: ...
    def guard(self, guard: Guard) -> None: ...
    def settle(self, scalar: ScalarValue) -> Any: ...


def _gradient_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


class GraphBuilder:
    def __init__(self, tx: _Trace) -> None:
        self._tx = tx
        self.shapes = ShapeContext()
        self.integers = Integers(self.shapes)
        self.regions = RegionLedger(tx.policy)
        self.derivatives = DerivativeState()
        self.entry_modes = self.modes = Modes.current()
        self.changes_modes = self.has_left_autocast = False
        self.caches_casts = True
        self.has_wrappers = False  # some values are instances of wrapper subclasses
        self.default_device: torch.device | None = None
        self.scope = GraphScope(None)
        self.scopes = [self.scope]
        self.inputs: dict[Node, TensorValue | ScalarValue] = {}
        self.operators: Counter[Location] = Counter()
        self.operator_count = 0
        self.last_operator_step = -1
        self.work_at_last_operator = 0
        self.written_inputs: dict[TensorValue, None] = {}
        self.random = self.needs_transaction = False
        self.exits = Exits(tx)
        self._stack_traces: dict[Location, str] = {}
        self._by_example: dict[int, TensorValue] = {}
        self._inputs_by_storage: dict[Any, TensorValue] = {}

    @property
    def is_interruptible(self) -> bool:
        """Whether a signal may end the graph halfway. Otherwise it waits for the whole segment."""
        return not self.written_inputs and (not self.random or self.exits.runs_python or self.exits.may_not_end)

    def _varies(self, source: Source, part: Any, value: float, patience: int = 1) -> bool:
        policy = self._tx.policy
        if policy.dynamic is False or not policy.symbolic_sizes or self._tx.history.needs_fixed_sizes:
            return False
        return self._tx.history.variety(source, part, value) > patience or bool(policy.dynamic and _is_argument(source))

    # Tensors

    def example(self, tensor: TensorValue) -> torch.Tensor:
        """The tensor without its data. For an input, asking is what guards its metadata."""
        if (journal := self._tx.journal) is not None:
            journal.inferences.examined.append(tensor)
            journal.abandon()
        if tensor.example is None:
            source, real = tensor.source, tensor.real
            assert source is not None
            example = tensor.example = self.shapes.tensor(real, source, *self._symbolic_dims(source, real))
            geometry = example.shape, example.stride()
            sizes, strides = (tuple(n if type(n) is int else None for n in numbers) for numbers in geometry)
            flags = (real.requires_grad, real.is_inference())
            self._tx.guard(TensorMatches(source, tensor.type, real.dtype, real.device, *flags, sizes, strides))
            self._by_example[id(example)] = self._inputs_by_storage[storage_key(example)] = tensor
        return tensor.example

    def _symbolic_dims(self, source: Source, real: torch.Tensor) -> tuple[list[int], list[int]]:
        patience = _STATIC_PARAMETER_SHAPES if isinstance(real, torch.nn.Parameter) else 1
        marked: Collection[int] = dynamo.dynamic_dims(real) if self._tx.policy.symbolic_sizes else ()
        rank = real.dim()
        if self._follows_state(source, real):
            marked = range(rank)
        if self._tx.history.needs_fixed_sizes:
            return [], []
        sizes = [d for d, n in enumerate(real.shape) if self._varies(source, (rank, d), n, patience) or d in marked]
        if real.is_contiguous():
            return sizes, []
        return sizes, [d for d, n in enumerate(real.stride()) if n > 1 and self._varies(source, (rank, d, "stride"), n)]

    def _follows_state(self, source: Source, real: torch.Tensor) -> bool:
        policy, history = self._tx.policy, self._tx.history
        if policy.dynamic is False or not policy.symbolic_sizes or real.dim() < 2 or not _is_passed_in(source):
            return False
        is_new = history.has_tensors and not history.knows(source, (real.dim(), 0))
        if is_new and not _is_argument(source) and not history.carries_state:
            history.carries_state = True
            raise breaks.Retrace
        return history.carries_state

    def note_stored(self, place: Source, replaced: Value | None, tensor: TensorValue) -> None:
        """`cache.keys = cat([cache.keys, new])` shows at the first call already that sizes are going to change."""
        policy, history, node = self._tx.policy, self._tx.history, tensor.node
        if history.carries_state or policy.dynamic is False or not policy.symbolic_sizes or not _is_passed_in(place):
            return
        if node and node.target is torch.cat and getattr(replaced, "node", None) in node.all_input_nodes:
            history.carries_state = True
            raise breaks.Retrace

    def tensor(self, example: torch.Tensor, node: Node | None) -> TensorValue:
        value = self._by_example[id(example)] = self._tx.new(TensorValue(torch.Tensor))
        value.example, value.node = example, node
        return value

    def adopt(self, tensor: TensorValue, example: torch.Tensor) -> TensorValue:
        """An input whose guards are not those of a plain tensor."""
        tensor.example, self._by_example[id(example)] = example, tensor
        return tensor

    def replace(self, tensor: TensorValue, successor: TensorValue) -> TensorValue:
        """Give a tensor another's place in the graph. It keeps its identity and its attributes."""
        tensor.example, tensor.node = successor.example, successor.node
        self._by_example[id(tensor.example)] = tensor
        return tensor

    def forget(self, example: torch.Tensor) -> None:
        """Its tensor is gone, and another is going to have the example."""
        del self._by_example[id(example)]

    def has_weights_from(self, position: int) -> bool:
        """Whether any input from that one on is a parameter."""
        later = itertools.islice(reversed(self.inputs.values()), len(self.inputs) - position)
        return any(issubclass(value.type, torch.nn.Parameter) for value in later)

    def input_holding(self, example: torch.Tensor) -> TensorValue | None:
        return self._inputs_by_storage.get(storage_key(example))

    def input_examples(self) -> list[torch.Tensor]:
        return [tensor.example for tensor in self._inputs_by_storage.values() if tensor.example is not None]

    def known_tensor(self, example: torch.Tensor) -> TensorValue | None:
        known = self._by_example.get(id(example))
        return known if known is not None and known.example is example else None

    def has_views(self, example: torch.Tensor) -> bool:
        others = [value.example for value in self._by_example.values() if value.example is not example]
        return any(other is not None and autograd_state.view_base(other) is example for other in others)

    # Numbers

    def number(self, example: Any, recipe: Any = None, node: Node | None = None) -> Value:
        if not isinstance(example, SYMBOLIC):
            return Constant(example)
        if (known := example.node.constant) is not None:
            return Constant(known)
        value = ScalarValue(_KINDS[type(example)], example.node.hint)
        value.example, value.recipe, value.node = example, recipe, node
        return value

    def number_example(self, value: Value, depth: int = 0) -> Any:
        """A plain number if it is fixed for this graph, else a symbolic one."""
        if isinstance(value, Constant):
            return value.value
        assert isinstance(value, ScalarValue)
        if value.settled:
            return value.hint
        if value.example is None:
            function, operands = value.recipe or (None, ())
            example = None
            if function in SIZE_ARITHMETIC and depth < _RECIPE_DEPTH and are_modest_ints(operands):
                assert function is not None
                example = self.integers.compute(function, *(self.number_example(o, depth + 1) for o in operands))
            if isinstance(example, SYMBOLIC):
                value.example = example
            elif example is not None:
                return example
            elif not self._make_input(value):
                return self._tx.settle(value)
        return value.example

    def _make_input(self, value: ScalarValue) -> bool:
        assert value.source is not None
        if value.type not in (int, float) or not (self._varies(value.source, "value", value.hint) or value.varies):
            return False
        try:
            value.example, value.recipe = self.shapes.number(value.hint, value.source), None
        except CannotInfer:
            return False
        return True

    def add_number(self, function: Callable[..., Any], operands: Sequence[Value], kind: type, fallible: bool) -> Value:
        """Arithmetic on a number that depends on data, which only the graph can do."""
        example = self.shapes.unknown(kind)
        if function not in (abs, min, max, int, round):
            self.integers.note_unbounded(example)
        self.note_effects(Inferred(example, fallible=fallible))
        return self.number(example, node=self.add_node(function, [*map(self.argument, operands)], {}, example))

    def decide_without_data(self, condition: ScalarValue) -> bool:
        try:
            return bool(self.shapes.decide(condition.example))
        except CannotInfer:
            raise breaks.TENSOR_BRANCH() from None

    def expression_source(self, example: Any) -> Source:
        text = self.shapes.spell(example)
        assert text is not None
        return self._computed(text)

    def _computed(self, text: str) -> Source:
        """A source for an expression over the symbols."""
        names = [name for name in dict.fromkeys(re.findall(r"\w+", text)) if name in self.shapes.symbols]
        sources = []
        for name in names:
            key, part, dim = self.shapes.symbols[name]
            assert isinstance(key, Source)
            template = "{}.shape[{}]" if part == "size" else "{}.stride({})"
            read = key if part == "value" else Computed(getattr(torch.Tensor, part), key, dim, template=template)
            sources.append(read)
        if names == [text]:
            return sources[0]
        function = eval(f"lambda {', '.join(names)}: {text}", dict(self.shapes.namespace))
        template = re.sub(r"\w+", lambda word: f"{{{names.index(word[0])}}}" if word[0] in names else word[0], text)
        return Computed(function, *sources, template=f"({template})")

    def shape_guards(self) -> list[Guard]:
        return [Is(self._computed(condition), True) for condition in self.shapes.guards()]

    def gradient_guards(self) -> list[Guard]:
        """A leaf's `grad_dtype` decides in which dtype the gradients of its several uses are added."""
        if not (self.changes_modes or (self.scope.first_modes is not None and self.scope.first_modes.grad)):
            return []
        tensors = [value for value in self.inputs.values() if isinstance(value, TensorValue)]
        return [
            Is(Computed(_gradient_dtype, tensor.source, template="{}.grad_dtype"), _gradient_dtype(tensor.real))
            for tensor in tensors
            if not has_parts(tensor.real) and tensor.real.requires_grad
        ]

    # Nodes

    def argument(self, value: Value) -> Any:
        """A tensor or number as the current scope's nodes take it."""
        if type(value) is TensorValue and value.node and value.node.graph is self.scope.graph and not value.new_data:
            return value.node
        if isinstance(value, TensorValue) and value.new_data is not None:
            raise breaks.Cut(self._tx.step, runs_instruction=False)
        example = self.example(value) if isinstance(value, TensorValue) else self.number_example(value)
        if not isinstance(example, (torch.Tensor, *SYMBOLIC)):
            return example
        assert isinstance(value, (TensorValue, ScalarValue))
        recipe = value.recipe if isinstance(value, ScalarValue) else None
        if recipe is not None and (value.node is None or not self._is_visible(value.node)):
            value.node = self.add_node(recipe[0], [*map(self.argument, recipe[1])], {}, example)
        elif value.node is None:
            value.node = self.scopes[0].placeholder(str(value.source), example)
            self.inputs[value.node] = value
        return self.visible(value.node)

    def _is_visible(self, node: Node) -> bool:
        return any(node.graph is scope.graph for scope in self.scopes)

    def visible(self, node: Node, depth: int | None = None) -> Node:
        """`node`, or the placeholder through which a subgraph gets it."""
        depth = len(self.scopes) - 1 if depth is None else depth
        scope = self.scopes[depth]
        if node.graph is scope.graph:
            return node
        if depth == 0:
            raise breaks.SUBGRAPH("a control-flow operator leaks a tensor that is not among its results")
        outer = self.visible(node, depth - 1)
        if outer not in scope.captured:
            scope.captured[outer] = scope.placeholder(outer.name, outer.meta["example_value"])
        return scope.captured[outer]

    def add_node(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Node:
        if self._tx.journal is not None:
            self._tx.journal.abandon()
        if getattr(target, "__objclass__", None) is TensorBase:
            op, target, name = "call_method", target.__name__, target.__name__
        else:
            op, target, name = "call_function", nameable(target), target.__name__
        node = add_call(self.scope.graph, op, target, tuple(args), kwargs, name.strip("_") if "__" in name else name)
        location = self._location()
        if (trace := self._stack_traces.get(location)) is None:
            place = f'File "{location.filename}", line {location.lineno}, in {location.function}'
            trace = self._stack_traces[location] = f"{place}\n    {location.text}\n"
        node.meta.update(example_value=example, location=location, stack_trace=trace)
        return node

    def add_operator(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], inferred: Inferred) -> Node:
        self.note_effects(inferred, target)
        self._catch_up_with_modes()
        node = self.add_node(target, args, kwargs, inferred.value)
        self.operators[node.meta["location"]] += 1
        self.operator_count += 1
        self.exits.note_operator(node, inferred.heavy, self.operator_count)
        self.last_operator_step, self.work_at_last_operator = self._tx.step, self._tx.work
        return node

    def _location(self) -> Location:
        frames = self._tx.frames
        if not frames:  # the function has returned, and this is a number among its results
            return next(reversed(self._stack_traces))
        for frame in reversed(frames):
            if is_users(frame.listing.code.co_filename):
                return frame.location
        return frames[-1].location

    def note_effects(self, inferred: Inferred, target: Any = None) -> None:
        """A failed graph is run again in CPython, so it must not yet have done what cannot be undone."""
        if inferred.fallible and self.scope.private_from is not None and self._is_in_try():
            raise breaks.SUBGRAPH(f"{self.scope.purpose} has a backward that handles an operator's error")
        writes_input = bool(inferred.written) and any(map(self.input_holding, inferred.written))
        self.exits.admit(inferred.collective or target, inferred, writes_input, has_written=bool(self.written_inputs))
        if inferred.fallible and self.written_inputs:
            if not self._tx.policy.transactional:
                raise breaks.Cut(self._tx.step, runs_instruction=False)
            self.needs_transaction = True
        self.random |= inferred.random
        self.scope.written += inferred.written
        for example in inferred.written:
            if "dual" in self.derivatives.levels.kinds and storage_key(example) in self.derivatives.tangents:
                raise breaks.DERIVATIVE("it writes to a tangent that it was given, which eager may or may not copy")
            if (written := self._inputs_by_storage.get(storage_key(example))) is not None:
                self.written_inputs[written] = None

    def _is_in_try(self) -> bool:
        nested = [frame for frame in self._tx.frames[self._tx.resumable_depth :] if is_users(frame.location.filename)]
        return any(frame.listing.instructions[frame.offset].handler for frame in nested)

    def _catch_up_with_modes(self) -> None:
        scope = self.scope
        if scope.modes is self.modes and self.caches_casts and not self.has_left_autocast:
            return
        if scope.modes is None:
            scope.first_modes = self.modes
        elif scope.modes.inference != self.modes.inference:
            raise breaks.Cut(self._tx.step, runs_instruction=False)
        else:
            calls = scope.modes.calls_to_reach(self.modes)
            if (self.has_left_autocast or not self.caches_casts) and any(is_on for is_on, _ in scope.modes.autocast):
                calls.append((torch.clear_autocast_cache, ()))
            for function, args in calls:
                scope.graph.call_function(function, args)
                self.changes_modes = True
        scope.modes, self.has_left_autocast = self.modes, False

    # Subgraphs

    @contextlib.contextmanager
    def subgraph(self, purpose: str) -> Iterator[GraphScope]:
        if self.derivatives.levels.kinds:
            raise breaks.DERIVATIVE(f"it calls {purpose}")
        with self.again(GraphScope(self.modes, self._tx.created + 1, purpose)):
            yield self.scope
            if self.derivatives.levels.kinds:
                raise breaks.SUBGRAPH(f"{purpose} leaves a dual level open")

    @contextlib.contextmanager
    def again(self, scope: GraphScope) -> Iterator[None]:
        """Add more to a subgraph that is not yet finished."""
        self.scopes.append(scope)
        self.scope = scope
        try:
            yield
        finally:
            self.scopes.pop()
            self.scope = self.scopes[-1]

    def attach(self, subgraph: GraphModule) -> Node:
        name = f"subgraph_{len(self.scope.subgraphs)}"
        self.scope.subgraphs[name] = subgraph
        return self.scope.graph.create_node("get_attr", name)

    def check_write(self, target: Object) -> None:
        """A subgraph may run any number of times, so it can have no effect on Python objects outside it."""
        if any(target.real is counters for counters in transforms.LEVEL_COUNTERS):
            return  # leaving the level puts them back
        if target in self.scope.may_change:
            self.scope.changed[target] = None
        elif (getattr(target, "owner", None) or target).serial < self.scope.first_serial:
            change = f"changes an object of type `{target.type.__name__}`"
            raise Unfit(f"it {change}") if self.scope.may_change else breaks.SUBGRAPH(f"{self.scope.purpose} {change}")

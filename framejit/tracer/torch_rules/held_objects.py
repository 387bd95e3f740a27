"""Operators that take a random generator, quantised modules' packed weights, or a sparse matrix."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from framejit.guards.kinds import Is
from framejit.guards.sources import Computed
from framejit.support import held_objects
from framejit.support.held_objects import HeldCall, Hole
from framejit.support.nested import tensors_in
from framejit.support.strides import has_no_gaps
from framejit.torch_internals.functions import sparse_mm
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import iteration, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import tensors
from framejit.tracer.torch_rules.operators import call_operator, infer
from framejit.variables import FALSE, Constant, ListValue, Object, ScalarValue, TensorValue, TupleValue, Value

HELD_TYPES = (torch.Generator, torch.ScriptObject, torch.Tensor, torch.nn.Parameter)

_FILLS = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_", "geometric_", "log_normal_", "cauchy_")
# The ranks that the dense operand may have.
_PRODUCTS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((sparse_mm, torch.spmm, torch.mm, torch.Tensor.mm), (2,)),
    **dict.fromkeys((torch.mv, torch.Tensor.mv), (1,)),
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), (1, 2)),
}
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)
_ABOUT_MATRIX = ("shape", "dtype", "device", "layout", "ndim", "is_sparse", "is_cuda", "requires_grad", "size", "dim")


def is_held(value: Value) -> bool:
    return type(value) is Object and value.source is not None and value.type in HELD_TYPES


def call(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value], held: list[Object]) -> Value | None:
    if tx.graph.derivatives.levels.kinds or any(is_on for is_on, _ in tx.graph.modes.autocast) or "out" in kwargs:
        return None
    if held == [kwargs.get("generator")]:
        return _draw(tx, real, args, kwargs, held[0])
    if all(value.type is torch.ScriptObject for value in held):
        return _call_packed(tx, real, args, kwargs)
    return _use_sparse(tx, real, args) if held == [*args[:1]] and not kwargs else None


def _handle(tx: Tracer, value: Object) -> Value:
    return tx.query(held_objects.hold, value, template="{}")


def _add(tx: Tracer, op: Any, real: Any, arguments: Any, results: list[list[Any]], kinds: list[Any]) -> list[Value]:
    """`results` has the sizes and strides of each result, and `kinds` a tensor of its rank, dtype and device."""
    given: dict[Hole, list[Value]] = {Hole.OBJECT: [], Hole.TENSOR: [], Hole.NUMBER: []}

    def recorded(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        value = tx.realize(value)
        if isinstance(value, (TupleValue, ListValue)):
            return [*map(recorded, storage.items(tx, value))]
        if isinstance(value, TensorValue):
            hole, value = Hole.TENSOR, call_operator(tx, torch.Tensor.detach, [value], {})
        elif isinstance(value, Object) and is_held(value):
            hole, value = Hole.OBJECT, _handle(tx, value)
        elif isinstance(value, ScalarValue) and value.type is int:
            hole = Hole.NUMBER
        else:
            return constants.unwrap(tx, value)
        given[hole].append(value)
        return hole

    args, kwargs = [*map(recorded, arguments[0])], {name: recorded(arg) for name, arg in arguments[1].items()}
    if tx.graph.default_device is not None:
        raise breaks.TORCH_STATE("a default device")
    described = tuple((kind.dim(), kind.dtype, kind.device) for kind in kinds)
    key = held_objects.register(constants.name_of(real), HeldCall(real, args, kwargs, described))
    lists = (*given.values(), [number for result in results for number in result])
    return iteration.unpack(tx, call_operator(tx, op, [Constant(key), *map(tx.new_list, lists)], {}))


def _contiguous(tx: Tracer, sizes: list[Value]) -> list[Value]:
    strides: list[Value] = [Constant(1)] if sizes else []
    for size in sizes[:0:-1]:
        strides.insert(0, operators.binary(tx, "mul", strides[0], size))
    return [*sizes, *strides]


def _layout(tx: Tracer, tensor: Value) -> list[Value]:
    parts = (call_operator(tx, getattr(torch.Tensor, name), [tensor], {}) for name in ("size", "stride"))
    return [number for part in parts for number in iteration.unpack(tx, part)]


def _draw(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value], generator: Object) -> Value | None:
    """A generator of the user's is not rewound if the graph fails, so the draw has to happen once."""
    name, options = getattr(real, "__name__", ""), {key: arg for key, arg in kwargs.items() if key != "generator"}
    if operators.truth(tx, tx.query(operator.is_, generator, tx.pin(torch.default_generator))):  # type: ignore[arg-type]
        return call_operator(tx, real, args, options)
    example = infer(tx, real, args, options).value
    if not isinstance(example, torch.Tensor) or (example.requires_grad and name not in _FILLS):
        return None
    tx.graph.exits.python_operators.add(held_objects.DRAW)
    order = sorted(range(example.dim()), key=example.stride, reverse=True)
    if name in _FILLS and has_no_gaps(example.shape, example.stride(), order):
        arguments = [Hole.RESULT, *args[1:]], kwargs
        [drawn] = _add(tx, held_objects.DRAW, real, arguments, [_layout(tx, args[0])], [example])
        return call_operator(tx, torch.Tensor.copy_, [args[0], drawn], {})
    if name.endswith("_") or name.startswith("rrelu") or not example.is_contiguous():
        return None
    sizes = [_size_among(tx, size, [*args, *kwargs.values()]) for size in example.shape]
    return _add(tx, held_objects.DRAW, real, (args, kwargs), [_contiguous(tx, sizes)], [example])[0]


class _NewGenerator(functools.partial[torch.Generator]):
    """The guards make the generator, anew on each call. No two of these are the same source."""


@handles(torch.Generator)
def _new_generator(tx: Tracer, /, device: Value = Constant("cpu")) -> Value | None:  # noqa: B008
    if len(tx.graph.scopes) > 1 or tx.graph.default_device is not None:
        return None
    tx.journal = None
    make = _NewGenerator(torch.Generator, constants.unwrap(tx, device))
    return constants.attempt(tx, tx.query, make, template="torch.Generator()")  # type: ignore[no-any-return]


@handles(torch.Generator.manual_seed)
def _seed(tx: Tracer, generator: Value, seed: Value, /) -> Value | None:
    """The guards also seed it, as long as nothing has used it."""
    source = generator.source
    if not (isinstance(source, Computed) and type(source.function) is _NewGenerator and isinstance(generator, Object)):
        return None
    if seed.type is not int or len(tx.graph.scopes) > 1 or tx.already_read(Computed(held_objects.hold, source)):
        return None
    number = seed.hint if isinstance(seed, ScalarValue) and seed.source else constants.unwrap(tx, seed)
    seeded = Computed(functools.partial(torch.Generator.manual_seed), source, seed.source or number, template="{0}")
    return tx.read(seeded, constants.attempt(tx, generator.real.manual_seed, number))


def _size_among(tx: Tracer, size: Any, args: list[Value]) -> Value:
    """The graph has to be told a symbolic size, which an argument gives."""
    for leaf in () if type(size) is int else constants.leaves_of(tx, tx.new_list(args)):
        is_tensor = isinstance(leaf, TensorValue)
        for number in iteration.unpack(tx, tensors.shape_of(tx, leaf)) if is_tensor else [leaf]:  # type: ignore[arg-type]
            if (
                isinstance(number, ScalarValue)
                and number.type is int
                and str(tx.graph.number_example(number)) == str(size)
            ):
                return number
    return Constant(constants.unwrap(tx, tx.graph.number(size)))


def _call_packed(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """Only the operator can tell what packed weights give, so it is tried on zeros."""
    name = str(real).removeprefix("quantized.")
    is_linear = name.startswith("linear") and "dynamic" in name and isinstance(args[0], TensorValue)
    if not (is_linear or real in (torch.quantized_lstm, torch.quantized_gru) or "cell_dynamic" in name):
        return None

    def sample(tx: Tracer, value: Value) -> Any:
        if isinstance(value, Object) and is_held(value):
            tx.guard(Is(value.source, value.real))  # type: ignore[arg-type]
            return value.real
        if not isinstance(value, TensorValue) or (tx.graph.example(value).requires_grad and tx.graph.modes.grad):
            raise breaks.OPAQUE_OBJECT("this call of a quantised operator")
        example, sizes = tx.graph.example(value), iteration.unpack(tx, tensors.shape_of(tx, value))
        fixed = [1 if is_linear and size is not sizes[-1] else constants.unwrap(tx, size) for size in sizes]
        tx.require_steady((tx.graph.operator_count, value.serial), fixed, f"a size that `{name}` takes")
        return torch.zeros(fixed, dtype=example.dtype, device=example.device)

    samples = constants.copy(tx, tx.new_tuple([tx.new_list(list(args)), tx.new_dict(dict(kwargs))]), sample)
    try:
        result = real(*samples[0], **samples[1])
    except RuntimeError as refusal:
        raise breaks.TENSOR_OPERATOR(f"`{name}` ({str(refusal)[:100]})") from None
    outputs = tensors_in(result)
    if any(output.requires_grad for output in outputs):  # through a bias among the packed weights
        return None
    layouts: list[list[Value]] = [[*map(Constant, (*output.shape, *output.stride()))] for output in outputs]
    if is_linear:
        rows = iteration.unpack(tx, tensors.shape_of(tx, args[0]))[:-1]  # type: ignore[arg-type]
        layouts = [_contiguous(tx, [*rows, Constant(result.shape[-1])])]
    values = _add(tx, held_objects.CALL, real, (args, kwargs), layouts, outputs)
    return values[0] if isinstance(result, torch.Tensor) else tx.new_tuple(values)


def _ask(matrix: torch.Tensor, name: str, *args: int) -> Any:
    found = getattr(matrix, name)
    return found(*args) if callable(found) else found


def _is_constant_matrix(matrix: torch.Tensor) -> bool:
    return matrix.layout in _SPARSE_LAYOUTS and matrix.sparse_dim() == matrix.dim() == 2 and not matrix.requires_grad


def _use_sparse(tx: Tracer, real: Any, args: Sequence[Value]) -> Value | None:
    matrix, *rest = args
    assert isinstance(matrix, Object)
    name = getattr(real.__self__ if real.__name__ == "__get__" else real, "__name__", "")
    if not issubclass(matrix.type, torch.Tensor) or not (name in _ABOUT_MATRIX or real in _PRODUCTS):
        return None
    if not operators.truth(tx, tx.query(_is_constant_matrix, matrix)):
        return None

    def ask(question: str, *numbers: int) -> Value:
        asked = map(Constant, (question, *numbers))
        return constants.attempt(tx, tx.query, _ask, matrix, *asked, template=f"{{0}}.{question}")  # type: ignore[no-any-return]

    if name in _ABOUT_MATRIX:
        return ask(name, *(constants.unwrap(tx, arg) for arg in rest))
    if real not in _PRODUCTS or len(rest) != 1 or not isinstance(dense := rest[0], TensorValue):
        return None
    example = tx.graph.example(dense)
    kind = (constants.unwrap(tx, ask(name)) for name in ("dtype", "device"))
    if example.dim() not in _PRODUCTS[real] or example.is_complex() or (example.dtype, example.device) != (*kind,):
        return None
    if not operators.equal(tx, ask("size", 1), iteration.unpack(tx, tensors.shape_of(tx, dense))[0]):
        return None
    if tx.graph.written_inputs:  # which may be its values
        raise breaks.Cut(tx.step, runs_instruction=False)
    return call_operator(tx, held_objects.SPARSE_PRODUCT, [_handle(tx, matrix), dense, ask("size", 0), FALSE], {})

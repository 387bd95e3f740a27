"""What each decoded instruction does. The meaning of an operation lives in its protocol."""

from __future__ import annotations

import builtins
import itertools
import types
from collections.abc import Callable
from typing import Any

from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import name_in_errors
from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import mappings, sets, storage, text
from framejit.tracer.decoder import Instruction
from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.interpreter import FrameExit, opcode
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import assignment, attributes, calls, exceptions, iteration, operators
from framejit.tracer.regions import counted, steering
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import tensors
from framejit.tracer.variable_opcodes import namespace_of, release
from framejit.variables import ABSENT, NONE, NULL, Constant, DictValue, Object, TupleValue, Value

_BINARY_NAMES = {
    "SUBTRACT": "sub",
    "MULTIPLY": "mul",
    "MATRIX_MULTIPLY": "matmul",
    "TRUE_DIVIDE": "truediv",
    "FLOOR_DIVIDE": "floordiv",
    "REMAINDER": "mod",
    "POWER": "pow",
}
_UNARY_NAMES = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
_SEQUENCE_FLAG, _MAPPING_FLAG = 1 << 5, 1 << 6


# The stack


@opcode("NOP")
def _nothing(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    pass


@opcode("POP_TOP")
def _pop_top(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    release(tx, frame.stack.pop())


@opcode("PUSH_NULL")
def _push_null(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return NULL


@opcode("COPY")
def _copy(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return frame.stack[-int(instruction.arg)]


@opcode("SWAP")
def _swap(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    stack = frame.stack
    stack[-1], stack[-instruction.arg] = stack[-instruction.arg], stack[-1]


@opcode("LOAD_CONST")
def _load_const(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    real = instruction.arg
    value = tx.code_constants.get(id(real))
    if value is None:
        is_helper = type(real) is types.FunctionType
        value = tx.code_constants[id(real)] = tx.pin(real) if is_helper else constants.wrap(tx, real)
    return value


# Attributes, items and operators


@opcode("LOAD_ATTR", pops=1)
def _load_attr(tx: Tracer, frame: Frame, instruction: Instruction, owner: Value) -> Value:
    return attributes.get_attribute(tx, owner, instruction.arg)


@opcode("LOAD_SUPER_ATTR", pops=3)
def _load_super_attr(tx: Tracer, frame: Frame, instruction: Instruction, function: Value, *args: Value) -> Value:
    explicit, name = instruction.arg
    return attributes.get_attribute(tx, calls.call(tx, function, args if explicit else ()), name)


@opcode("STORE_ATTR", pops=2)
def _store_attr(tx: Tracer, frame: Frame, instruction: Instruction, value: Value, owner: Value) -> None:
    assignment.set_attribute(tx, owner, instruction.arg, value)


@opcode("DELETE_ATTR", pops=1)
def _delete_attr(tx: Tracer, frame: Frame, instruction: Instruction, owner: Value) -> None:
    assignment.set_attribute(tx, owner, instruction.arg, ABSENT)


@opcode("BINARY_SUBSCR", pops=2)
def _get_item(tx: Tracer, frame: Frame, instruction: Instruction, container: Value, key: Value) -> Value:
    return operators.get_item(tx, container, key)


@opcode("STORE_SUBSCR", pops=3)
def _set_item(tx: Tracer, frame: Frame, instruction: Instruction, value: Value, container: Value, key: Value) -> None:
    operators.set_item(tx, container, key, value)


@opcode("DELETE_SUBSCR", pops=2)
def _delete_item(tx: Tracer, frame: Frame, instruction: Instruction, container: Value, key: Value) -> None:
    operators.delete_item(tx, container, key)


@opcode("BINARY_SLICE", pops=3)
def _get_slice(tx: Tracer, frame: Frame, instruction: Instruction, container: Value, *bounds: Value) -> Value:
    return operators.get_item(tx, container, storage.new_slice(tx, *bounds))


@opcode("STORE_SLICE", pops=4)
def _set_slice(tx: Tracer, frame: Frame, instruction: Instruction, value: Value, target: Value, *bounds: Value) -> None:
    operators.set_item(tx, target, storage.new_slice(tx, *bounds), value)


@opcode("BINARY_OP", pops=2)
def _binary(tx: Tracer, frame: Frame, instruction: Instruction, left: Value, right: Value) -> Value:
    name = instruction.arg.removeprefix("INPLACE_")
    return operators.binary(tx, _BINARY_NAMES.get(name, name.lower()), left, right, in_place=name != instruction.arg)


@opcode(*_UNARY_NAMES, pops=1)
def _unary(tx: Tracer, frame: Frame, instruction: Instruction, operand: Value) -> Value:
    return operators.unary(tx, _UNARY_NAMES[instruction.op], operand)


@opcode("UNARY_NOT", "TO_BOOL", pops=1)
def _truth(tx: Tracer, frame: Frame, instruction: Instruction, operand: Value) -> Value:
    return operators.to_bool(tx, operand, negated=instruction.op == "UNARY_NOT")


@opcode("COMPARE_OP", pops=2)
def _compare(tx: Tracer, frame: Frame, instruction: Instruction, left: Value, right: Value) -> Value:
    return operators.compare(tx, instruction.arg.lower(), left, right)


@opcode("IS_OP", pops=2)
def _is(tx: Tracer, frame: Frame, instruction: Instruction, left: Value, right: Value) -> Value:
    return constants.boolean(operators.identical(tx, left, right) != bool(instruction.arg))


@opcode("CONTAINS_OP", pops=2)
def _contains(tx: Tracer, frame: Frame, instruction: Instruction, item: Value, container: Value) -> Value:
    return constants.boolean(operators.contains(tx, container, item) != bool(instruction.arg))


# Building and unpacking


_BUILDERS: dict[str, Callable[[Tracer, list[Value]], Value]] = {
    "BUILD_TUPLE": Tracer.new_tuple,
    "BUILD_LIST": Tracer.new_list,
    "BUILD_SET": lambda tx, items: sets.from_items(tx, set, items),
    "BUILD_SLICE": lambda tx, bounds: storage.new_slice(tx, *bounds),
}


@opcode(*_BUILDERS)
def _build(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return _BUILDERS[instruction.op](tx, frame.pop(instruction.arg))


@opcode("BUILD_MAP")
def _build_map(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    flat = frame.pop(2 * instruction.arg)
    return tx.new_dict({storage.to_key(tx, key): value for key, value in zip(flat[::2], flat[1::2], strict=True)})


@opcode("BUILD_CONST_KEY_MAP", pops=1)
def _build_const_key_map(tx: Tracer, frame: Frame, instruction: Instruction, keys: Value) -> Value:
    return tx.new_dict(dict(zip(constants.unwrap(tx, keys), frame.pop(instruction.arg), strict=True)))


@opcode("BUILD_STRING")
def _build_string(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return text.join(tx, "", [*map(tx.realize, frame.pop(instruction.arg))])


@opcode("FORMAT_VALUE")
def _format_value(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    conversion, has_spec = instruction.arg
    spec = tx.realize(frame.stack.pop()) if has_spec else Constant("")
    value = tx.realize(frame.stack.pop())
    return text.format_value(tx, calls.call(tx, tx.pin(conversion), [value]) if conversion else value, spec)


@opcode("CONVERT_VALUE", pops=1)
def _convert_value(tx: Tracer, frame: Frame, instruction: Instruction, value: Value) -> Value:
    return calls.call(tx, tx.pin(instruction.arg), [value])


@opcode("LIST_TO_TUPLE", pops=1)
def _list_to_tuple(tx: Tracer, frame: Frame, instruction: Instruction, items: Value) -> Value:
    return tx.new_tuple(iteration.unpack(tx, items))


_GROW = {"LIST_APPEND": list.append, "LIST_EXTEND": list.extend, "SET_ADD": set.add, "SET_UPDATE": set.update}


@opcode(*_GROW, pops=1)
def _grow(tx: Tracer, frame: Frame, instruction: Instruction, value: Value) -> None:
    if instruction.op == "LIST_EXTEND" and not iteration.is_iterable(tx, value):
        raise constants.raised(tx, TypeError, f"Value after * must be an iterable, not {name_in_errors(value.type)}")
    calls.call(tx, Constant(_GROW[instruction.op]), [frame.stack[-instruction.arg], value])


@opcode("MAP_ADD", pops=2)
def _map_add(tx: Tracer, frame: Frame, instruction: Instruction, key: Value, value: Value) -> None:
    operators.set_item(tx, tx.realize(frame.stack[-instruction.arg]), key, value)


@opcode("DICT_UPDATE", pops=1)
def _dict_update(tx: Tracer, frame: Frame, instruction: Instruction, update: Value) -> None:
    if attributes.find_attribute(tx, update, "keys") is ABSENT:
        raise constants.raised(tx, TypeError, f"'{name_in_errors(update.type)}' object is not a mapping")
    calls.call(tx, Constant(dict.update), [frame.stack[-instruction.arg], update])


@opcode("DICT_MERGE", pops=1)
def _dict_merge(tx: Tracer, frame: Frame, instruction: Instruction, update: Value) -> None:
    target = tx.realize(frame.stack[-instruction.arg])
    assert isinstance(target, DictValue)
    is_mapping = isinstance(update, DictValue) or attributes.find_attribute(tx, update, "keys") is not ABSENT
    for key, value in mappings.pairs(tx, update) if is_mapping else ():
        is_mapping &= storage.get_entry(tx, target, key) is ABSENT
        storage.set_entry(tx, target, key, value)
    if not is_mapping:
        raise breaks.BYTECODE("a call whose `**` arguments clash or are no mapping")


def _unpack_error(tx: Tracer, items: Value, before: int, after: int | None) -> Raised:
    """Let CPython word the error, by unpacking a stand-in."""
    targets = ["_"] * before + ([] if after is None else ["*_"] + ["_"] * after)
    statement = compile(f"[{', '.join(targets)}] = items", "<unpack>", "exec")
    constants.fail_as(tx, lambda items: exec(statement, {"items": items}), items)


@opcode("UNPACK_SEQUENCE", "UNPACK_EX", pops=1)
def _unpack(tx: Tracer, frame: Frame, instruction: Instruction, iterable: Value) -> None:
    starred = instruction.op == "UNPACK_EX"
    before, after = (instruction.arg & 0xFF, instruction.arg >> 8) if starred else (instruction.arg, None)
    if not iteration.is_iterable(tx, iterable):
        raise _unpack_error(tx, iterable, before, after)
    sized = iterable.type in (list, tuple, dict)
    if starred or sized:
        items = iteration.unpack(tx, iterable)
    else:
        items = [item for _, item in zip(range(before + 1), iteration.iterate(tx, iterable), strict=False)]
    if len(items) < before + (after or 0) or (not starred and len(items) > before):
        blanks = tx.new_list([NONE] * len(items)) if sized else Constant(range(len(items)))
        raise _unpack_error(tx, blanks, before, after)
    if after is not None:
        items[before : len(items) - after] = [tx.new_list(items[before : len(items) - after])]
    frame.stack += reversed(items)


# Control flow


@opcode("JUMP")
def _jump(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    steering.jump(tx, frame, instruction.target)


def _only_complains(frame: Frame) -> bool:
    """Whether not jumping leads straight to a failed `assert`, or to a library's `raise` about its arguments."""
    is_library = origin_of(frame.listing.code.co_filename) is not CodeOwner.USER
    for instruction in itertools.islice(frame.listing.instructions, frame.next_offset, None):
        if instruction.op == "RAISE_VARARGS" or instruction.arg is AssertionError:
            return is_library or instruction.arg is AssertionError
        if instruction.target >= 0 or instruction.op in ("RETURN_VALUE", "YIELD_VALUE", "POP_TOP", "STORE_FAST"):
            break
    return False


@opcode("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", pops=1)
def _jump_if(tx: Tracer, frame: Frame, instruction: Instruction, condition: Value) -> None:
    jumps_if = instruction.op.endswith("TRUE")
    is_check = not isinstance(condition, Constant) and _only_complains(frame)
    ways = (instruction.target, frame.next_offset) if jumps_if else (frame.next_offset, instruction.target)
    if (is_check and tensors.require(tx, condition, jumps_if)) or (
        not steering.branch(tx, frame, condition, *ways) and operators.truth(tx, condition) == jumps_if
    ):
        steering.jump(tx, frame, instruction.target)


@opcode("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE", pops=1)
def _jump_if_none(tx: Tracer, frame: Frame, instruction: Instruction, value: Value) -> None:
    if (value.type is types.NoneType) == (instruction.op == "POP_JUMP_IF_NONE"):
        interpreter.jump(tx, frame, instruction.target)


@opcode("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP", pops=1)
def _jump_or_pop(tx: Tracer, frame: Frame, instruction: Instruction, condition: Value) -> Value | None:
    if operators.truth(tx, condition) != ("TRUE" in instruction.op):
        return None
    interpreter.jump(tx, frame, instruction.target)
    return condition


@opcode("GET_ITER", "GET_YIELD_FROM_ITER", pops=1)
def _get_iter(tx: Tracer, frame: Frame, instruction: Instruction, iterable: Value) -> Value:
    return counted.for_loop_over(tx, iterable) or iteration.get_iterator(tx, iterable)


@opcode("FOR_ITER")
def _for_iter(tx: Tracer, frame: Frame, instruction: Instruction) -> Value | None:
    if isinstance(iterator := tx.realize(frame.stack[-1]), counted.Counted):
        return steering.next_item(tx, frame, iterator)
    item = iteration.advance(tx, iterator)
    if item is None:
        frame.stack.pop()
        frame.next_offset = instruction.target
        interpreter.end_loop(tx, frame)
    return item


@opcode("RETURN_VALUE", "YIELD_VALUE")
def _leave(tx: Tracer, frame: Frame, instruction: Instruction) -> FrameExit:
    value = frame.stack.pop()
    return FrameExit(tx.realize(value) if tx.nesting else value)


@opcode("RETURN_GENERATOR")
def _start_generator(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    assert isinstance(frame.generator, GeneratorValue)
    return NONE  # the generator already exists: this is its first `send`


@opcode("SEND", pops=2)
def _send(tx: Tracer, frame: Frame, instruction: Instruction, receiver: Value, sent: Value) -> Value:
    yielded, value = iteration.delegate(tx, receiver, sent)
    if yielded:
        frame.stack.append(receiver)
    else:
        frame.next_offset = instruction.target
    return value


# Exceptions


@opcode("RAISE_VARARGS")
def _raise(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    operands = [*map(tx.realize, frame.pop(instruction.arg))]
    if operands:
        exceptions.throw(tx, exceptions.instantiate(tx, operands[0]), *operands[1:])
    if interpreter.handled(tx) is NONE:
        raise constants.raised(tx, RuntimeError, "No active exception to reraise")
    _reraise(tx, frame, instruction, interpreter.handled(tx))


@opcode("RERAISE", pops=1)
def _reraise(tx: Tracer, frame: Frame, instruction: Instruction, exception: Value) -> None:
    assert isinstance(exception, Object)
    exceptions.require_traced(tx, exception)
    raise Raised(exception)


@opcode("PUSH_EXC_INFO", pops=1)
def _push_exc_info(tx: Tracer, frame: Frame, instruction: Instruction, exception: Value) -> Value:
    frame.stack.append(exceptions.swap_handled(tx, exception))
    return exception


@opcode("POP_EXCEPT")
def _pop_except(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    exceptions.swap_handled(tx, frame.stack.pop())


@opcode("CHECK_EXC_MATCH", pops=1)
def _check_exc_match(tx: Tracer, frame: Frame, instruction: Instruction, pattern: Value) -> Value:
    return constants.boolean(exceptions.matches(tx, tx.realize(frame.stack[-1]), pattern))


# Functions and classes


@opcode("CALL", "CALL_KW")
def _call(tx: Tracer, frame: Frame, instruction: Instruction) -> Value | Frame:
    assert instruction.operands is not None
    slots = frame.pop(instruction.operands)
    names = constants.unwrap(tx, slots.pop()) if instruction.op == "CALL_KW" else instruction.arg
    function, *args = (value for value in slots if value is not NULL)  # the last arguments have the names
    split = len(args) - len(names)
    return calls.begin_call(tx, function, args[:split], dict(zip(names, args[split:], strict=True)))


@opcode("CALL_FUNCTION_EX")
def _call_with_stars(tx: Tracer, frame: Frame, instruction: Instruction) -> Value | Frame:
    assert instruction.operands is not None
    function, args, *rest = (tx.realize(value) for value in frame.pop(instruction.operands) if value is not NULL)
    kwargs: dict[Any, Value] = dict(mappings.pairs(tx, rest[0])) if rest else {}
    if not iteration.is_iterable(tx, args) or any(type(name) is not str for name in kwargs):
        raise breaks.OPAQUE_OBJECT("these `*` or `**` arguments")
    return calls.begin_call(tx, function, iteration.unpack(tx, args), kwargs)


@opcode("MAKE_FUNCTION", pops=1)
def _make_function(tx: Tracer, frame: Frame, instruction: Instruction, code: Constant) -> Value:
    function = tx.new_object(
        types.FunctionType, __code__=code, __defaults__=NONE, __kwdefaults__=NONE, __closure__=NONE
    )
    function.fields.update(__name__=Constant(code.value.co_name), __qualname__=Constant(code.value.co_qualname))
    function.fields["__globals__"] = namespace_of(tx, frame, "__globals__")
    function.fields["__builtins__"] = namespace_of(tx, frame, "__builtins__")
    function.fields["__module__"] = attributes.module_name(tx, frame)
    blank = types.FunctionType(code.value, {}, closure=tuple(types.CellType() for _ in code.value.co_freevars))
    function.fields["__doc__"] = constants.wrap(tx, blank.__doc__)
    function.fields["__type_params__"] = tx.new_tuple([])
    if hasattr(blank, "__annotate__"):
        function.fields["__annotate__"] = NONE
    else:
        function.fields["__annotations__"] = tx.new_dict({})
    for name, value in zip(instruction.arg, frame.pop(len(instruction.arg)), strict=True):
        _set_function_field(tx, function, name, value)
    return function


@opcode("SET_FUNCTION_ATTRIBUTE", pops=2)
def _set_function_attribute(
    tx: Tracer, frame: Frame, instruction: Instruction, value: Value, function: Object
) -> Value:
    if function.source is not None:
        raise breaks.Cut(tx.step, runs_instruction=True)
    _set_function_field(tx, function, instruction.arg[0], value)
    return function


def _set_function_field(tx: Tracer, function: Object, name: str, value: Value) -> None:
    value = tx.realize(value)
    if name == "__annotations__" and isinstance(value, TupleValue):
        flat = storage.items(tx, value)
        value = tx.new_dict({storage.to_key(tx, key): item for key, item in zip(flat[::2], flat[1::2], strict=True)})
    function.fields[name] = value
    if name != "__closure__":
        function.written_fields[name] = vars(types.FunctionType)[name]


@opcode("LOAD_BUILD_CLASS")
def _load_build_class(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return Constant(builtins.__build_class__)


# The match statement


@opcode("GET_LEN")
def _get_len(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return operators.length(tx, tx.realize(frame.stack[-1]))


@opcode("MATCH_SEQUENCE", "MATCH_MAPPING")
def _match_kind(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    flag = _SEQUENCE_FLAG if instruction.op == "MATCH_SEQUENCE" else _MAPPING_FLAG
    return constants.boolean(tx.realize(frame.stack[-1]).type.__flags__ & flag)


@opcode("MATCH_KEYS")
def _match_keys(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return calls.call_polyfill(tx, polyfills.match_keys, *frame.stack[-2:])


@opcode("MATCH_CLASS", pops=3)
def _match_class(tx: Tracer, frame: Frame, instruction: Instruction, *operands: Value) -> Value:
    return calls.call_polyfill(tx, polyfills.match_class, *operands, Constant(instruction.arg))

"""Each feature of the language traces as one graph, with CPython's result."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import logging
import math
import operator
import os
import re
import sys
import types
import typing

import pytest
import torch
from torch.utils import _pytree as pytree

import framejit
from tests.helpers.differential import Differential, scenario, traces_whole

T = typing.TypeVar("T")
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 3


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


class Slotted:
    __slots__ = ("first", "second")


class Doubling:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner=None):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Base:
    gain = Doubling()

    def __init__(self, gain):
        self.gain = gain

    def __getattr__(self, name):
        if name.startswith("any_"):
            return len(name)
        raise AttributeError(name)

    def apply(self, x):
        return x * self.gain

    def __radd__(self, other):
        return other + self.gain

    def __contains__(self, item):
        return item == self.gain


class Derived(Base):
    def apply(self, x):
        return super().apply(x) + 1

    @classmethod
    def make(cls):
        return cls(3)


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield len(log)
    except KeyError:
        log.append("caught")
    finally:
        log.append("out")


def closures(x):
    total = 0

    def add(amount=1, *, times=2):
        nonlocal total
        total += amount * times
        return total

    return x + add() + add(3, times=1), total, add.__defaults__, add.__kwdefaults__, add.__code__.co_argcount


def generators(x):
    def inner():
        try:
            sent = yield x + 1
            yield sent * 2
        except KeyError as error:
            yield error.args
        return "end"

    def outer():
        yield (yield from inner())

    stream = outer()
    return next(stream), stream.send(x), stream.throw(KeyError(4)), next(stream), next(stream, "empty")


def comprehensions(x):
    rows = [[x * i + j for j in range(i)] for i in range(3)]
    return rows, {k: len(v) for k, v in zip("abc", rows, strict=True)}, {i % 2 for i in range(5)}


def exceptions(x):
    log = []
    try:
        try:
            {}["absent"]
        except KeyError as error:
            log.append(sys.exception() is error)
            raise ValueError("outer") from error
        finally:
            log.append("finally")
    except (TypeError, ValueError) as error:
        log += [str(error), repr(error.__cause__), error.__suppress_context__]
    for bad in (lambda: 1 // 0, lambda: [][2], lambda: Slotted() + 1, lambda: len(3), lambda: closures()):
        try:
            bad()
        except Exception as error:
            log.append(repr(error))
    return x + 1, log, sys.exception()


def with_blocks(x):
    log = []
    with noting(log) as depth, contextlib.suppress(IndexError), contextlib.nullcontext(x) as same:
        x = same + depth
        [].pop()
    with noting(log):
        raise KeyError
    return x, log


def matching(x):
    results = []
    for subject in (Point(1, 2), [1, 2, 3], {"k": x, "z": 0}, "text", 7, Settings(3.0), None):
        match subject:
            case Point(1, y):
                results.append(y)
            case [first, *rest]:
                results.append((first, rest))
            case {"k": value, **others}:
                results.append((value + 1, others))
            case str(text) | int(text):
                results.append(text)
            case Settings(scale=scale) if scale > 2:
                results.append(scale)
            case _:
                results.append("other")
    return results


def text(x):
    name = "naïve {quote}'\n"
    return (
        x + 1,
        f"{name!r:>24}|{x.shape}|{x.dtype}|{3.14159:.2f}|{Colour.RED}|{Settings()}",
        "-".join(map(str, x.shape)),
    )


def star_arguments(x):
    def collect(a, /, b=2, *rest, c, **named):
        return a, b, rest, c, named

    first, *middle, last = range(5)
    return collect(*[x + 1, *middle], **{"c": first}, a=last)


def local_classes(x):
    class Counter(Base):
        count = 0

        def __init__(self):
            super().__init__(2)
            Counter.count += 1

        @property
        def label(self):
            return type(self).__name__

        def __iter__(self):
            yield from (self.count, self.label)

    first, second = Counter(), Counter()
    return first.apply(x), list(second), isinstance(first, Base), isinstance(first, collections.abc.Iterable)


def local_library_classes(x):
    class Shape(abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def area(self): ...

    @dataclasses.dataclass(order=True)
    class Square(Shape):
        side: int = 2

        def area(self):
            return self.side**2

    class Mode(enum.Enum):
        ON = 1
        OFF = enum.auto()

    pair = collections.namedtuple("Pair", "left right", defaults=[5])(Square(3).area())
    facts = Square() < Square(3), repr(Square()), Mode(2).name, [mode.value for mode in Mode], Shape.__abstractmethods__
    return x * pair.left + pair.right, facts, eval("x + 1")


def object_model(x):
    made, slotted = Derived.make(), Slotted()
    slotted.first = x
    return made.apply(x), made, made.any_name, 1 + made, 6 in made, hasattr(slotted, "second"), slotted.first + 1


def records(x):
    settings = dataclasses.replace(Settings(), scale=4.0)
    settings.tags.append(Colour(2).name)
    point = Point(x * settings.scale, Level.HIGH + 1)._replace(y=Colour["RED"].value)
    names = [field.name for field in dataclasses.fields(settings)]
    return settings, point, point._asdict(), names, {Key("a"): 1}[Key("a")], {Colour.RED: 5}[Colour.RED], x * Level.HIGH


def containers(x):
    queue = collections.deque([1, 2, 3], maxlen=3)
    queue.append(x + 1)
    queue.rotate(1)
    ordered = collections.OrderedDict(a=1, b=2, c=3)
    ordered.move_to_end("a")
    ordered.move_to_end("c", last=False)
    grouped = collections.defaultdict(list)
    for word in ("ant", "bee", "ape"):
        grouped[word[0]].append(word)
    tally = collections.Counter("abca")
    return (
        queue,
        ordered,
        grouped,
        tally.most_common(1),
        {1, 2, 3} - {2} | {9},
        ordered.keys() & {"a"},
        grouped | {1: 2},
    )


def functional_tools(x):
    scaled = functools.partial(torch.add, alpha=2)
    total = functools.reduce(scaled, itertools.chain([x], itertools.repeat(x, 2)))
    groups = [(key, list(group)) for key, group in itertools.groupby([1, 3, 2, 5], key=lambda n: n % 2)]
    ranked = sorted([Point(2, 1), Point(1, 2)], key=operator.attrgetter("y"), reverse=True)
    return total, groups, ranked, math.prod(x.shape) + math.sqrt(2), list(itertools.product("ab", repeat=2))


def pytrees(x):
    leaves, spec = pytree.tree_flatten({"a": [x, (x + 1, None)], "b": Point(x, 2)})
    return pytree.tree_unflatten(leaves[::-1], spec), pytree.tree_map_only(torch.Tensor, torch.neg, [x, {"k": x}])


def reflection(x):
    @functools.wraps(closures)
    def wrapper(value: typing.Optional[torch.Tensor], *rest: list[int] | None):  # noqa: UP045
        return value

    signature = inspect.signature(Derived(1).apply)
    return x + 1, list(signature.parameters), wrapper.__name__, os.environ.get("FRAMEJIT_STRICT")


def copies(x):
    original = Settings(tags=[types.SimpleNamespace(size=1)])
    twin = copy.deepcopy(original)
    twin.tags[0].size = 2
    return x + 1, original, twin, copy.copy(original)


def cycles(x):
    node = {"value": x + 1}
    node["self"] = [node, (node,)]
    return node


@pytest.mark.parametrize(
    "function",
    [
        *(closures, generators, comprehensions, exceptions, with_blocks, matching, text, star_arguments),
        local_library_classes,
        *(local_classes, object_model, records, containers, functional_tools, pytrees, reflection, copies, cycles),
    ],
)
def test_feature_traces_whole(function):
    traces_whole(function, torch.arange(3.0))


def test_changes_to_outside_objects_are_replayed():
    def update(x, items, table, members, queue, holder, slotted):
        items[1:] = [x + 1]
        table["new"] = table.pop("a")
        table["a"] = items
        members ^= {1, 5}
        queue.appendleft(len(items))
        holder.gain = x * 2
        slotted.second = items
        return slotted.second

    containers = [1, 2, 3], {"a": 1, "b": 2}, {1, 2}, collections.deque([1, 2], maxlen=2)
    run = Differential(lambda *args: (update(*args, Slotted()), args), fullgraph=True)
    run.check(torch.ones(2), *containers, Base(1), new_graphs=1)


def test_a_returned_closure_shares_its_cell_with_its_sibling():
    def make(x):
        total = x + 1

        def add(amount):
            nonlocal total
            total = total + amount

        return add, lambda: total

    run = Differential(make, fullgraph=True)
    add, read = run.check(torch.zeros(2), new_graphs=1)
    add(5)
    assert read().tolist() == [6, 6]


def test_a_bound_method_of_a_pattern():
    match = re.compile("a+").match
    traces_whole(lambda x: x * match("aab").end(), torch.ones(2))


@pytest.mark.parametrize(
    ("function", "args"),
    [("{}{}".format, (1,)), ([1].index, (1, "a")), ([1].index, (Differential,)), (torch.Size, (["a"],))],
)
def test_errors_of_builtins_are_worded_as_cpythons(function, args):
    def call(x, *args):
        try:
            return function(*args)
        except Exception as error:
            return x + 1, repr(error)

    framejit.reset()
    traces_whole(call, torch.ones(2), *args)


@scenario
def test_state_that_the_trace_itself_changes_is_not_asked_of_the_real_object(wrap):
    def function(x):
        logger.disabled = False
        logger.warning("shown")
        logging.getLogger("framejit.tests").debug("not shown")
        token = variable.set(x)
        variable.set(x)
        variable.reset(token)
        return x * variable.get()

    logger, text, variable = logging.Logger("own"), io.StringIO(), contextvars.ContextVar("variable", default=3)
    logger.addHandler(logging.StreamHandler(text))
    logger.disabled = True
    return wrap(function)(torch.ones(2)), text.getvalue()


@scenario
def test_a_class_may_get_other_bases(wrap):
    class Base:
        factor = 1

    class Middle(Base):
        factor = 2

    class Leaf(Base):
        def scale(self, x):
            return x * super().factor, isinstance(self, Middle)

    scale = wrap(Leaf().scale)
    before = scale(torch.ones(2))
    Leaf.__bases__ = (Middle,)
    return before, scale(torch.ones(2))


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (collections.deque, lambda items: items.__setitem__(2, 7)),
        (collections.deque, lambda items: items.reverse()),
        (collections.deque, lambda items: items.rotate(3)),
        (set, lambda items: (items.discard(2), items.add(5))),
    ],
)
def test_a_loop_sees_changes_to_its_container(kind, change, is_outside):
    def walk(x, items):
        items = items if is_outside else kind(items)
        try:
            for item in items:
                x = x * 10 + item
                change(items)
        except RuntimeError:
            return -x
        return x

    fast, x = framejit.jit(walk, backend="eager"), torch.ones(1)
    assert torch.equal(fast(x, kind(range(3))), walk(x, kind(range(3))))
    assert framejit.stats(fast).graphs > 0

"""Objects of the standard library that traced code makes: one graph, and CPython's results and errors."""

import abc
import array
import collections
import contextlib
import copy
import dataclasses
import datetime
import enum
import fractions
import functools
import heapq
import io
import logging
import math
import pickle
import random
import struct
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import framejit
from tests.helpers.differential import Differential, assert_same, traces_whole

X = torch.arange(4.0)
LOG = logging.Logger("quiet", logging.ERROR)
DAY = datetime.date(2020, 2, 28)
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


class Node:
    def __init__(self, value=1):
        self.value = value

    def __call__(self, x):
        return x * self.value

    def __len__(self):
        return 2

    def __rsub__(self, other):
        return other - self.value


class Count(int):
    half = property(lambda self: self // 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    part: object


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error), str(error)


def buffers():
    text, data = io.StringIO(), bytearray(b"ab")
    print("a", 1, [2], file=text, sep="-")
    data += b"cd"
    data[0] = 65
    with io.BytesIO(data) as stream:
        lines = stream.read(1), list(stream)
    numbers = array.array("i", [1, 2])
    numbers.append(3)
    closed = error_of(stream.read)
    return text.getvalue(), bytes(data), data == b"Abcd", [*data], lines, numbers.tolist(), closed


def locks():
    lock, reentrant = threading.Lock(), threading.RLock()
    with lock, reentrant, reentrant:
        held = lock.locked()
    return held, lock.locked(), error_of(lock.release), error_of(reentrant.release)


def seeded_generator():
    generator = random.Random(7)
    generator.shuffle(order := list(range(9)))
    return order, generator.gauss(0, 1), generator.choice("abc"), struct.Struct("<h").pack(generator.randrange(99))


def dates():
    later = datetime.date(2020, 2, 28) + datetime.timedelta(days=2)
    return later.month, str(later), later > DAY, (later - DAY).days, DAY.year, error_of(datetime.date, 2020, 13, 1)


def proxies():
    node, items = Node(3), collections.deque([1, 2])
    proxy, queue = weakref.proxy(node), weakref.proxy(items)
    proxy.value += 1
    queue[0] = 7
    facts = proxy is weakref.proxy(node), isinstance(proxy, Node), proxy == node, error_of(weakref.ref, 1)
    return proxy(2), len(proxy), 9 - proxy, [*queue], 2 in queue, node.value, facts


def weak_references():
    parent = Node([Node(5)])
    parent.value[0].parent = reference = weakref.ref(parent)
    child = weakref.ref(parent.value[0])
    return child().value, child().parent() is parent, parent.__weakref__ is reference, {child: 1}[child]


def single_dispatch():
    @functools.singledispatch
    def name(value):
        return "other"

    name.register(int, lambda value: "int")
    return name(True), name("")


def cache():
    calls = []

    @functools.lru_cache(2)
    def twice(n, scale=2):
        calls.append(n)
        return n * scale

    results = [twice(n) for n in (1, 2, 1, 3, 2, 1.0, 1)], twice(1, scale=3)
    return type(twice), results, calls, tuple(twice.cache_info()), twice.cache_clear(), tuple(twice.cache_info())


def heaps():
    heapq.heapify(heap := [5, 1, 4, 1, 3, 9, 2])
    heapq.heappush(heap, 0)
    taken = heapq.heappop(heap), heapq.heapreplace(heap, 6), heapq.heappushpop(heap, 7), error_of(heapq.heappop, [])
    failed = error_of(heapq.heappush, heap, "a")
    return heap, taken, failed, collections.Counter("abbccc").most_common(2)


def keys_that_hold_new_objects():
    first, second = Node(), Node()
    table = {Key(first): 1, Pair(first, second): 2, Key(int): 3}
    return table[Key(first)], Key(second) in table, table[Pair(first, second)], hash(Key(first)) == hash(Key(first))


def texts():
    items, table = [1], {}
    items.append((items, table))
    table["items"] = table.values()
    return repr(items), repr({3, 1, 2}), repr(frozenset()), repr(table.keys()), "-".join(collections.deque("ab"))


def views():
    left, right = {1: [], 2: 3, 4: 5}.items(), {1: [], 2: 3, 6: 7}.items()
    return left ^ right, left & [(2, 3)], {2: 3}.items() | [1], left.isdisjoint(right), [*({9: 0, 1: 0}.keys() - [5])]


def failed_updates():
    def items():
        yield 1
        raise KeyError

    sets = {name: {1, 2} for name in ("update", "difference_update", "intersection_update")}
    return [error_of(getattr(each, name), items()) for name, each in sets.items()], sets


def comparison_keys():
    return sorted("bAc", key=functools.cmp_to_key(lambda a, b: ord(b) - ord(a)))


def assigned_dict():
    node = Node()
    earlier, node.__dict__ = vars(node), (table := {"value": 4})
    node.other = 5
    return node, table, earlier


def failed_class():
    class Failing:
        def __set_name__(self, owner, name):
            raise KeyError(name)

    try:
        type("Owner", (), {"part": Failing()})
    except Exception as error:
        return repr(error), repr(error.__cause__), getattr(error, "__notes__", 0), error_of(delattr, Failing, "part")


def refusals():
    class Unhashable(abc.ABC):
        __hash__ = None

        @abc.abstractmethod
        def part(self): ...

    class Whole(Unhashable):
        part = None

    changes = [(setattr, range(2), "start", 1), (setattr, refusals, "__name__", 1), (delattr, refusals, "__globals__")]
    unfit = error_of(hash, collections.deque()), error_of(torch.float32), error_of(dict.fromkeys, [collections.deque()])
    return unfit, error_of(Unhashable), error_of(dict.fromkeys, [Whole()]), [error_of(*change) for change in changes]


def introspection():
    first = staticmethod(introspection)
    return dir(), first.__name__, dir(abc), repr(types.MappingProxyType({1: 2})), repr(Pair(1, 2)._asdict)


def messages_that_are_never_shown():
    node = Node()
    old, new = "%s, %r", "{!r}"
    message = f"{node} at {id(node)!r}" + old % (node, [node]) + new.format(lambda: 0).replace("a", "b")
    LOG.debug(", ".join([message, str(node)]))

    @dataclasses.dataclass
    class Options:
        marker: object = node

    return isinstance(message, str), Options().marker is node, repr(list[int]), repr(staticmethod(1))


def named_exceptions():
    errors = AttributeError("a", name="b", obj=2), ModuleNotFoundError("c", name="d"), ImportError(1, 2), NameError()
    return [(str(error), error.name) for error in errors], errors[0].obj, errors[1].path, errors


def subclass_hooks():
    class Base(abc.ABC):  # noqa: B024
        pass

    class Sized(Base):
        @classmethod
        def __subclasshook__(cls, other):
            return hasattr(other, "__len__") or NotImplemented

    return isinstance([], Sized), issubclass(list, Base), issubclass(int, Base), issubclass(Sized, Base)


def objects_that_pose_as_others():
    class Posing:
        def __getattribute__(self, name):
            return {"__class__": Node, "__bases__": (Node,)}[name]

    checks = isinstance(Posing(), Node), issubclass(Posing(), Node), issubclass(Node, Posing()), isinstance(1, Posing())
    return checks, error_of(isinstance, 1, 1), error_of(issubclass, 1, int), error_of(issubclass, int, 1)


def templates():
    template = "{0.__class__.__name__}({0.value[0].value:>{1}}, {node.value[1]!r})"
    node = Node([Node(), "a"])
    return template.format(node, 3, node=node), error_of("{.other}".format, node), repr(abc), repr(list[int] | None)


def numbers_that_are_objects():
    class Half:
        def __float__(self):
            return 0.5

        def __eq__(self, other):
            return other == 2

    rounded = math.ceil(Half()), math.floor(Half()), error_of(math.trunc, Half()), error_of(round, Half())
    return rounded, Half() in range(3), copy.copy(Count(3)), error_of(setattr, Count(), "half", 1), f"{DAY}{len}"


def redirected_output():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print("a", math.sqrt(fractions.Fraction(1, 4)))
    return text.getvalue()


def pickles():
    shared = [1.5, "a", None]
    value = {"a": shared, "b": (shared, {1, 2}), "c": Node(Pair(Colour.RED, range(3))), "d": collections.deque([len])}
    shared.append(value)
    return [pickle.loads(pickle.dumps(value, protocol)) for protocol in (0, 2, 5)], copy.copy(KeyError(1)).args


def filters():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "quiet")
        warnings.simplefilter("error", FutureWarning)
        for message in ("quiet please", "loud", "loud"):
            warnings.warn(message, stacklevel=1)
        raised = error_of(warnings.warn, "soon", FutureWarning)
    return [(str(each.message), each.category, each.lineno) for each in caught], raised


@pytest.mark.parametrize(
    "function",
    [
        *(buffers, locks, seeded_generator, dates, proxies, weak_references, single_dispatch, cache, heaps, texts),
        *(keys_that_hold_new_objects, views, failed_updates, comparison_keys, assigned_dict, failed_class, pickles),
        *(filters, refusals, introspection, messages_that_are_never_shown, named_exceptions, subclass_hooks),
        *(redirected_output, objects_that_pose_as_others, templates, numbers_that_are_objects),
    ],
)
def test_traces_whole(function):
    traces_whole(lambda x: (x + 1, function()), X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(b"a"),
        io.StringIO,
        threading.Lock,
        lambda: random.Random(1),
        lambda: functools.cache(abs),
        lambda: functools.cmp_to_key(max)(1),
        lambda: pickle.dumps([[1]]),
    ],
)
def test_an_object_that_lives_on_is_a_real_one_of_each_call(make):
    jitted = framejit.jit(lambda x: (x + 1, make()), backend="eager")
    first, second = jitted(X)[1], jitted(X)[1]
    assert type(first) is type(make()) and first is not second
    assert framejit.report(jitted).breaks[0].kind == "escaping-value"


def test_what_the_trace_cannot_foresee_is_left_to_cpython():
    def contended(x):
        lock = threading.Lock()
        return x + 1, lock.acquire(), lock.acquire(timeout=0)

    unseeded = framejit.jit(lambda x: (x + 1, random.Random().random()), backend="eager")
    assert unseeded(X)[1] != unseeded(X)[1]
    Differential(contended).check(X)


def test_an_outside_date_may_change():
    run = Differential(lambda x, day: (x * (day.month > 0), day < DAY, hash(day) == hash(DAY)), fullgraph=True)
    run.check(X, datetime.date(2001, 1, 1), new_graphs=1)
    run.check(X, datetime.date(2031, 5, 1), new_graphs=None)


@pytest.mark.parametrize("make", [lambda: bytearray(1), lambda: np.zeros(1)])
def test_a_write_in_a_branch_on_data(make):
    def step(x):
        flags = make()
        if x.sum() > 0:
            flags[0] = 1
            x = x * 2
        return x + 1, flags[0]

    run = Differential(step, backend="native")
    run.check(X)
    run.check(-X)


def test_a_proxy_that_lives_on_or_outlives_its_object():
    def link(x):
        node = Node(x + 1)
        node.itself = weakref.proxy(node)
        return node

    def orphan(x):
        holder = [Node()]
        proxy = weakref.proxy(holder[0])
        holder.clear()
        return x + 1, error_of(getattr, proxy, "value")

    node = framejit.jit(link, backend="eager", fullgraph=True)(X)
    assert node.itself.value is node.value and type(node.itself) is weakref.CallableProxyType
    Differential(orphan).check(X)


def test_a_weak_dict_from_outside_shows_a_change():
    def forget(x, table):
        del table[Node]
        return x + 1, table.get(Node), Node in table

    assert framejit.jit(forget, backend="eager")(X, weakref.WeakKeyDictionary({Node: 1}))[1:] == (None, False)


def test_operators_run_under_the_filters_of_their_block():
    def spread(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = x[:1].std()
        return y + 1, len(caught)

    before, jitted = list(warnings.filters), framejit.jit(spread, backend="eager", fullgraph=True)
    for _ in range(2):
        assert_same(jitted(X), spread(X))
    assert warnings.filters == before


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_the_text_of_a_list_that_cpython_is_showing():
    class Shower:
        __repr__ = framejit.jit(lambda self: repr(items), backend="eager")

    items = [Shower()]
    assert repr(items) == "[[...]]"


def test_writing_many_outside_strings_is_not_taken_for_change():
    def joined(x, words):
        text = io.StringIO()
        print(*words, file=text)
        return x + 1, text.getvalue()

    run = Differential(joined)
    run.check(X, list("abcdefgh"))
    assert run.break_kinds == []


@pytest.mark.parametrize("use", [lambda text: text, len, str.upper, lambda text: text == "a", lambda text: {text: 1}])
def test_an_address_that_is_looked_at_is_the_real_one(use):
    def show(x):
        node = Node()
        return x + 1, node, use(f"<{node}>")

    _, node, shown = framejit.jit(show, backend="eager")(X)
    assert shown == use(f"<{node}>")


def test_a_class_made_while_tracing_is_no_subclass_of_a_real_one():
    class Base:
        pass

    def derive(x):
        return x + len(type("Derived", (Base,), {}).__mro__)

    framejit.jit(derive, backend="eager", fullgraph=True)(X)
    assert Base.__subclasses__() == []


def test_a_changing_number_in_a_range():
    run = Differential(lambda x, n: x + 1 if n in range(20, 0, -3) else x - 1, fullgraph=True)
    for n, new_graphs in ((20, 1), (2, 0), (11, 0), (12, 1), (3, 0)):
        run.check(X, n, new_graphs=new_graphs)
    for n in (0, -1, 23, True, 5.0):
        run.check(X, n)

"""Python effects come in eager's order, and leave objects as eager does."""

import collections
import functools
import random
import sys
import sysconfig
import types
import weakref

import numpy as np
import pytest
import torch

import framejit
from framejit.frames import detours
from tests.helpers.differential import Differential, scenario


def library(source):
    """A module that looks like an installed package's."""
    module = types.ModuleType("library")
    exec(compile(source, sysconfig.get_path("purelib") + "/library.py", "exec"), vars(module))
    return module


def counting_backend(runs):
    return lambda graph, inputs: lambda *inputs: (runs.append(graph), graph(*inputs))[1]


@pytest.mark.parametrize("decorator", ["cache", "lru_cache(4)", "lru_cache(typed=True)"])
@pytest.mark.parametrize("arguments", ["", "1", "1.5, k=2"])
def test_a_librarys_cache_misses_after_earlier_writes(decorator, arguments):
    source = f"import functools\nconfig = [1]\n@functools.{decorator}\ndef cached(*a, **k): return config[0]\n"
    module, runs = library(source + f"def scale(): return cached({arguments})"), []

    def apply(x, setting):
        module.config[0] = setting
        return x.sin() * module.scale()

    jitted, x = framejit.jit(apply, backend=counting_backend(runs), fullgraph=True), torch.ones(2)
    assert torch.equal(jitted(x, 5), x.sin() * 5)
    runs.clear()
    assert torch.equal(jitted(x, 6), x.sin() * 5) and len(runs) == 1
    module.cached.cache_clear()
    assert torch.equal(jitted(x, 7), x.sin() * 7)


def test_a_first_import_sees_earlier_writes(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("import sys\nscale = sys.modules['early_module'].scale\n")
    early, runs = types.ModuleType("early_module"), []
    early.scale = 1
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "early_module", early)

    def apply(x):
        early.scale, x = 5, x + 1
        import late_module

        return x * late_module.scale

    jitted = framejit.jit(apply, backend=counting_backend(runs), fullgraph=True)
    try:
        assert jitted(torch.ones(1)).item() == 10
        runs.clear()
        assert jitted(torch.ones(1)).item() == 10 and len(runs) == 1
    finally:
        sys.modules.pop("late_module", None)


SET_STATEMENTS = (
    *(
        "a = set(ids)",
        "b = set(dict.fromkeys(ids[:{n}]))",
        "a = {{34, 145, 195, 16, 65}}",
        "b = {{i * {n} for i in ids}}",
    ),
    *("a.add(ids[{n}] + 1)", "a.discard(ids[{n}])", "b.update(ids[{n}:])", "a |= b", "a -= b", "b ^= a", "a &= b"),
    *("a = a | b", "b = a - b", "a = b & a", "b = a ^ b", "a = b.copy()", "b = set(frozenset(a))", "a and a.pop()"),
    *("a = set(outer) | a", "b = outer - b", "outer.add({n} * 40)", "outer.update(a)", "a.clear()", "outer.discard(8)"),
    *("orders.append((list(a), list(b)))", "orders.append(list(a))", "framejit.graph_break()", "f = frozenset(a) | f"),
)


@pytest.mark.parametrize("seed", range(25))
def test_a_set_has_cpythons_order(seed):
    draw = random.Random(seed)
    body = "".join(f"    {draw.choice(SET_STATEMENTS).format(n=draw.randrange(9))}\n" for _ in range(12))
    names = {"framejit": framejit}
    start = "def main(x, ids, outer):\n    a, b, f, orders, x = set(ids), set(), frozenset(ids), [], x + 1\n"
    exec(f"{start}{body}    return orders, a, b, f, outer", names)
    ids, seen = tuple(draw.sample(range(200), 10)), []
    for main in (names["main"], framejit.jit(names["main"], backend="eager")):
        seen.append([list(part) for part in main(torch.ones(1), ids, {0, 8, 64, 16})])
    assert seen[1] == seen[0], body


@scenario
def test_a_former_member_is_not_compared_again(wrap):
    class Key:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            compared.append(1)
            return self is other

    def make(x):
        keys = {Key(), Key()}
        keys.clear()
        return x + 1, keys

    compared = []
    return wrap(make)(torch.ones(1)), compared


def test_adding_to_an_outside_set_needs_no_compile_for_each_size():
    seen = set()
    jitted = framejit.jit(lambda x: (seen.add("jitted"), x + 1), backend="eager", fullgraph=True)
    for number in range(30):
        seen.add(number)
        jitted(torch.ones(1))
    assert len(seen) == 31 and framejit.stats(jitted).graphs == 1


@pytest.mark.parametrize("size", range(1, 8))
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_loop_that_swaps_the_keys_of_its_dict(size, kind):
    def rename(x, table):
        x += 1
        for key in table:
            table[key + 10] = table.pop(key)

    Differential(rename).check(torch.ones(1), kind.fromkeys(range(size)))


@pytest.mark.parametrize("make", [list, collections.deque, functools.partial(collections.deque, maxlen=4)])
@pytest.mark.parametrize("seed", range(8))
def test_calls_on_an_outside_sequence(make, seed):
    draw = random.Random(seed)
    statements = ["q.append(7)", "seen.append(q.pop())", "seen.append(len(q))", "q.reverse()", "q[0] = 5", "del q[-1]"]
    statements += ["seen.append(q.pop(0))" if make is list else "seen.append(q.popleft())"] * 3
    statements += ["q.append(8)", "seen.append(q[-1])", "q.clear(); q.append(1)", "seen.append(bool(q))"]
    names = {}
    exec("def main(q, seen, x):\n    x += 1\n" + "".join(f"    {draw.choice(statements)}\n" for _ in range(5)), names)
    run = Differential(names["main"])
    for length in (4, 1, 2, 0):
        run.check(make(range(length)), [], torch.ones(1))


@scenario
def test_the_dict_of_a_class_is_a_live_view(wrap):
    class Settings:
        scale = 1

    def scale(x, outside):
        names = vars(Settings)
        before = names["scale"]
        Settings.scale = before + 2
        return x * names["scale"] * outside["scale"] * vars(Settings)["scale"]

    jitted = wrap(scale)
    return [jitted(torch.ones(1), proxy) for proxy in (vars(Settings), types.MappingProxyType({"scale": 1}))]


@scenario
@pytest.mark.filterwarnings("ignore")
def test_a_list_of_numpy_bytes_is_a_mask(wrap):
    labels = list(np.array([1, 0, 2], dtype=np.uint8))

    return wrap(lambda x: x[labels] * 2)(torch.tensor([10.0, 20.0, 30.0]))


@scenario
def test_code_after_a_drop_sees_that_the_object_has_gone(wrap):
    class Handle:
        def __del__(self):
            closed.append(1)

    class Plain:
        pass

    closed, box = [], types.SimpleNamespace(handle=Handle(), handles=[Handle()], plain=Plain())
    reference = weakref.ref(box.plain)

    def close(x):
        box.handle = None
        counts = [len(closed)]
        box.handles.clear()
        counts.append(len(closed))
        del box.plain
        return x + 1, counts, reference() is None

    return wrap(close)(torch.ones(1))


@scenario
def test_so_does_code_after_the_drop_of_its_holder(wrap):
    state = {"job": types.SimpleNamespace(parts={"data": torch.ones(1)}), "mask": torch.ones(1)}
    cache = weakref.WeakValueDictionary(data=state["job"].parts["data"], mask=state["mask"])

    def finish(x):
        state["job"] = None
        x = x * len(cache)
        state.pop("mask")
        return x + len(cache)

    return wrap(finish)(torch.ones(1))


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_a_function_without_graphs_is_left_to_cpython_until_it_finds_one():
    def sometimes(x, flags):
        is_traced = torch.compiler.is_compiling()
        return (x + 1 if next(flags) else x), is_traced

    jitted, x = framejit.jit(sometimes, backend="eager"), torch.ones(1)
    traced = [jitted(x, iter([False]))[1] for _ in range(detours.PATIENCE + 10)]
    assert traced == [True] * detours.PATIENCE + [False] * 10
    traced = [jitted(x, iter([True]))[1] for _ in range(detours.LOOK_AGAIN_EVERY)]
    assert all(traced[-10:]) and framejit.stats(jitted).graphs == 1


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_a_function_without_graphs_seldom_checks_its_guards():
    jitted, dense = framejit.jit(lambda x: x * 2, backend="eager"), torch.eye(2)
    for _ in range(detours.PATIENCE + 4 * detours.CHECK_EVERY):
        jitted(dense.to_sparse())
    assert framejit.stats(jitted).cache_hits < detours.PATIENCE + 5
    assert all(torch.equal(jitted(dense), dense * 2) for _ in range(detours.CHECK_EVERY))
    assert framejit.stats(jitted).graphs == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_from_an_imported_package_import_a_new_submodule(tmp_path, monkeypatch, fullgraph):
    package = tmp_path / f"package_{fullgraph}"
    package.mkdir()
    (package / "__init__.py").write_text("def scale(x):\n    from . import part\n    return x * part.FACTOR\n")
    (package / "part.py").write_text("FACTOR = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    fast = framejit.jit(__import__(package.name).scale, fullgraph=fullgraph)
    assert [fast(torch.ones(1)).item() for _ in range(2)] == [3, 3]
    assert framejit.stats(fast).graphs

import gc
import itertools
import random
import threading
import types
import weakref
from collections import OrderedDict

import pytest
import torch

from framejit.guards import kinds
from framejit.guards.program import GuardProgram, SegmentCache, memory_overlaps
from framejit.guards.sources import MISSING, ClassAttribute, Computed, InstanceDict, Item, Member, Pinned, Slot
from framejit.torch_internals.tensor_layout import is_plain_tensor

X, Y = Slot(0, "x"), Slot(1, "y")


class Thing:
    rate = 2


def matches(source, tensor, sizes=None, strides=None):
    facts = (tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference())
    return kinds.TensorMatches(source, type(tensor), *facts, sizes or tuple(tensor.shape), strides or tensor.stride())


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3, 5)


@pytest.mark.parametrize(
    ("guard", "good", "bad", "explanation"),
    [
        (kinds.TypeIs(X, int), 1, True, "type(x) changed from int to bool"),
        (kinds.Is(X, None), None, 0, "x changed from None to 0"),
        (kinds.Is(X, MISSING), MISSING, 0, "x changed from missing to 0"),
        (kinds.IsPresent(X), 0, MISSING, "x is missing"),
        (kinds.Equals(X, 1), 1, 1.0, "x changed from 1 to 1.0"),
        (kinds.Equals(X, 0.0), float("0"), -0.0, "x changed from 0.0 to -0.0"),
        (kinds.Equals(X, float("nan")), float("nan"), 1.0, "x changed from nan to 1.0"),
        (kinds.Equals(X, 0j), complex(0, 0), complex(0, -0.0), "x changed from 0j to -0j"),
        (
            kinds.Equals(X, (1, (Thing, 2))),
            (1, (Thing, 2)),
            (1, (int, 2)),
            "x changed from (1, (Thing, 2)) to (1, (int, 2))",
        ),
        (kinds.Equals(X, range(0)), range(0), range(1, 1), "x changed from range(0, 0) to range(1, 1)"),
        (
            kinds.Equals(X, slice(1)),
            slice(1),
            slice(True),
            "x changed from slice(None, 1, None) to slice(None, True, None)",
        ),
        (
            kinds.Equals(X, frozenset([1])),
            frozenset([1]),
            frozenset([True]),
            "x changed from frozenset(1) to frozenset(True)",
        ),
        (kinds.LengthIs(X, 0), [], [1], "len(x) changed from 0 to 1"),
        (kinds.LengthIs(X, 1), {1}, 5, "x changed to 5"),
        (kinds.KeysAre(X, (1, 2)), {1: 0, 2: 0}, {2: 0, 1: 0}, "the keys of x changed from (1, 2) to (2, 1)"),
        (kinds.Equals(Item(X, -1), 3), [1, 3], [], "x[-1] changed from 3 to missing"),
        (kinds.Equals(Item(X, Thing), 3), {Thing: 3}, {}, "x[Thing] changed from 3 to missing"),
        (kinds.IsPresent(Item(X, "a")), {"a": 1}, 7, "x['a'] can no longer be read"),
        (kinds.Equals(ClassAttribute(X, "rate"), 2), Thing, int, "x.rate changed from 2 to missing"),
        (
            kinds.Is(Item(InstanceDict(X), "a"), MISSING),
            Thing(),
            types.SimpleNamespace(a=1),
            "x.a changed from missing to 1",
        ),
        (
            kinds.Equals(Member(X, types.CellType.cell_contents), 1),
            types.CellType(1),
            types.CellType(),
            "x.cell_contents changed from 1 to missing",
        ),
        (
            kinds.Is(Computed(int.__gt__, X, 3, template="{} > {}"), True),
            4,
            2,
            "x > 3 changed from True to False (x is 2)",
        ),
    ],
)
def test_guard_passes_fails_and_explains(guard, good, bad, explanation):
    program = GuardProgram([guard], [X])
    assert program(good)[0] is good
    assert program(bad) is None
    assert program.explain(bad) == explanation
    assert len(program.describe()) == 1


@pytest.mark.parametrize(
    ("other", "explanation"),
    [
        (lambda: torch.ones(3, 9), "x.shape[1] changed from 5 to 9"),
        (lambda: torch.ones(5, 3).T, "x.stride(0) changed from 5 to 1"),
        (lambda: torch.ones(3), "x.ndim changed from 2 to 1"),
        (lambda: torch.ones(3, 5).double(), "x.dtype changed from torch.float32 to torch.float64"),
        (lambda: torch.ones(3, 5, device="meta"), "x.device changed from device(type='cpu') to device(type='meta')"),
        (lambda: torch.ones(3, 5, requires_grad=True) * 2, "x.requires_grad changed from False to True"),
        (inference_tensor, "x.is_inference() changed from False to True"),
        (lambda: torch.nn.Parameter(torch.ones(3, 5), False), "type(x) changed from Tensor to Parameter"),
        (lambda: torch.ones(3, 5).to_sparse(), "x is no longer a plain strided tensor"),
        (lambda: torch.ones(3, 5)._neg_view(), "x is no longer a plain strided tensor"),
        (lambda: None, "type(x) changed from Tensor to NoneType"),
    ],
)
def test_tensor_guard(other, explanation):
    program = GuardProgram([matches(X, torch.ones(3, 5))], [])
    assert program(torch.zeros(4, 5)[1:]) == ()
    assert program(other()) is None
    assert program.explain(other()) == explanation


def test_symbolic_sizes_and_many_dimensions():
    program = GuardProgram([matches(X, torch.ones(1), (None, 2, 2, 2, 2, 2, 3), (None, 48, 24, 12, 6, 3, 1))], [])
    assert program(torch.ones(9, 2, 2, 2, 2, 2, 3)) == ()
    assert program(torch.ones(9, 2, 2, 2, 2, 2, 3).mT) is None


def test_wrapped_tensors_are_not_plain():
    program, seen = GuardProgram([matches(X, torch.ones(3))], []), []
    torch.vmap(lambda row: seen.append((is_plain_tensor(row), program(row))) or row)(torch.ones(2, 3))
    assert seen == [(False, None)]


def test_ordered_dict_is_checked_in_its_own_order():
    table = OrderedDict(a=1, b=2)
    program = GuardProgram([kinds.KeysAre(X, ("a", "b"))], [])
    assert program(table) == ()
    table.move_to_end("a")
    assert program(table) is None


def test_attribute_is_read_afresh_after_specialised_stores():
    thing, program = Thing(), GuardProgram([], [Item(InstanceDict(X), "count")])
    for count in range(200):
        thing.count = count
        assert program(thing) == (count,)


def test_identity_and_overlap():
    base = torch.zeros(10)
    apart = GuardProgram([kinds.Unaliased((X,), (X, Y)), kinds.MemoryOverlapIs((X,), (Y,), False)], [])
    assert apart(base[:5], base[5:]) == apart(base[:0], base) == ()
    assert apart(base[:6], base[5:]) is None
    assert apart.explain(base[:6], base[5:]) == "it is no longer true that no other tensor shares memory with x"
    assert "same object" in apart.explain(base, base)
    assert not memory_overlaps([base[:2]], [base[2:], base[3:]])
    assert memory_overlaps([base[9:]], [base, base[1:2]])
    assert GuardProgram([kinds.SameObject(X, Y, False)], []).explain(base, base) == "x is now the same object as y"


def test_any_repeat_of_a_written_object_is_found():
    items = [Item(X, number) for number in range(200)]
    program = GuardProgram([kinds.Unaliased(tuple(items[:40]), tuple(items[40:]))], [])
    things = [Thing() for _ in items]
    for first, second in itertools.combinations(range(0, 200, 7), 2):
        assert (program([*things[:second], things[first], *things[second + 1 :]]) is None) == (first < 40)


def test_a_long_program_outlives_the_objects_that_it_prefetches():
    guards = [matches(Item(X, number), torch.ones(2)) for number in range(400)]
    guards += [kinds.Equals(Computed(tuple, range(size)), tuple(range(size))) for size in (0, 9)]
    cache = SegmentCache(lambda _: "missed")
    cache.add(GuardProgram(guards, []), lambda: "hit")
    for _ in range(70):
        assert cache([torch.ones(2) for _ in range(400)]) == "hit"
    assert cache([*torch.ones(399, 2), torch.ones(3)]) == "missed"


def test_sources_are_read_once_and_only_when_reached():
    calls = []
    sources = [Computed(calls.append, Slot(0, "x")) for _ in range(2)]
    program = GuardProgram([kinds.TypeIs(X, int), kinds.Is(sources[0], None)], sources)
    assert (program("no"), program(1), calls) == (None, (None, None), [1])


def test_errors_fail_the_guard_but_interrupts_pass_through():
    def check(error):
        raise error

    program = GuardProgram([kinds.Is(Computed(check, X), True)], [])
    assert program(ValueError()) is None
    with pytest.raises(KeyboardInterrupt):
        program(KeyboardInterrupt())


@pytest.mark.parametrize(
    "guard_on",
    [
        lambda thing: kinds.Is(X, thing),
        lambda thing: kinds.IsPresent(Pinned(thing, "thing")),
        lambda thing: kinds.KeysAre(Y, (thing,)),
        lambda thing: kinds.IsPresent(Item(Y, thing)),
    ],
)
def test_objects_are_held_weakly(guard_on):
    thing = Thing()
    program, reference = GuardProgram([guard_on(thing)], []), weakref.ref(thing)
    assert program(thing, {thing: 1}) == ()
    del thing
    assert reference() is None
    assert program.is_dead
    reborn = Thing()
    assert program(reborn, {reborn: 1}) is None
    assert program.explain(reborn, {reborn: 1})


def test_parts_of_modules_go_by_the_users_names():
    weight = Item(Item(InstanceDict(Item(Item(InstanceDict(X), "_modules"), "0")), "_parameters"), "weight")
    assert GuardProgram([kinds.IsPresent(weight)], []).describe() == [f"{weight} exists"] == ["x[0].weight exists"]


def test_long_chains_need_no_recursion():
    value, source, twin = 1, X, X
    for _ in range(5000):
        value, source, twin = [value], Item(source, 0), Item(twin, 0)
    program = GuardProgram([kinds.Equals(source, 1)], [twin])
    assert program(value) == (1,)
    assert len(program.describe()[0]) < 200


def test_cache_prefers_old_entries_and_counts_hits():
    thing = Thing()
    cache = SegmentCache(lambda *slots: ("miss", *slots))
    cache.add(GuardProgram([kinds.Is(X, thing)], []), lambda: "this")
    cache.add(GuardProgram([kinds.TypeIs(X, Thing)], [Y]), lambda y: ("any", y))
    assert [cache(thing, 1), cache(Thing(), 2), cache(0, 3), cache.hits] == ["this", ("any", 2), ("miss", 0, 3), 2]
    assert (cache.find(Thing(), 4)[1], cache.find(0, 0)) == ((4,), None)
    del thing
    cache.prune()
    assert len(cache.entries) == 1
    cache.clear()
    assert cache.entries == []


def test_cache_may_be_cleared_by_another_thread_during_a_search():
    def clear_elsewhere(_):
        thread = threading.Thread(target=cache.clear)
        thread.start()
        thread.join()

    cache = SegmentCache(lambda x: "miss")
    cache.add(GuardProgram([kinds.Is(Computed(clear_elsewhere, X), True)], []), lambda: "never")
    cache.add(GuardProgram([], []), lambda: "hit")
    assert [cache(0), cache(0)] == ["hit", "miss"]


def test_cycles_through_a_cache_are_collected():
    namespace = {}
    cache = namespace["cache"] = SegmentCache(print)
    cache.add(GuardProgram([], [Pinned(namespace, "globals")]), cache)
    reference = weakref.ref(cache)
    del cache, namespace
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("seed", range(20))
def test_a_search_that_skips_versions_finds_the_oldest_that_passes(seed):
    def tensor_guard(source):
        sizes = (choices.choice([2, 3, None]),)
        return kinds.TensorMatches(source, torch.Tensor, torch.float32, torch.device("cpu"), False, False, sizes, (1,))

    choices, things = random.Random(seed), [Thing(), Thing()]
    constants = ["a", "b", 1, 1.0, True, -1, -2, 0.0, -0.0, (1, "a"), None]
    makers = [
        lambda source: kinds.Equals(source, choices.choice(constants)),
        lambda source: kinds.Is(source, choices.choice([*things, None])),
        lambda source: kinds.TypeIs(source, choices.choice([str, int, Thing])),
        lambda source: kinds.LengthIs(source, choices.randrange(3)),
        lambda source: kinds.IsPresent(Item(source, 1)),
        tensor_guard,
    ]
    cache, programs = SegmentCache(lambda *slots: None), []
    for number in range(60):
        guards = [choices.choice(makers)(source) for source in choices.choice([(X, Y), (X, Y, X), (Y, X)])]
        programs.append(GuardProgram(guards, [Y, X]))
        cache.add(programs[-1], lambda *outputs, number=number: (number, *map(id, outputs)))
    for step in ("all", "one has died", "pruned"):
        values = [*constants, *things, torch.ones(2), torch.ones(3), torch.ones(4), [], [0, 1]]
        for x, y in itertools.product(values, repeat=2):
            passing = ((number, id(y), id(x)) for number, program in enumerate(programs) if program(x, y))
            assert cache(x, y) == next(passing, None)
        del values, x, y, passing
        things.pop() if step == "all" else cache.prune()
    assert cache.hits > 0


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_sizes_and_strides_are_read_as_the_methods_read_them(dim):
    program = GuardProgram([], [Computed(torch.Tensor.size, X, dim), Computed(torch.Tensor.stride, X, dim)])
    for tensor in (torch.ones(3, 5).T, torch.ones(2, 7, dtype=torch.cfloat).conj(), torch.ones([2] * 7)):
        assert program(tensor) == (tensor.size(dim), tensor.stride(dim))
    assert program(torch.ones(())) is None and program("text") is None

"""Each polyfill, as the tracer runs it, against the original: results, errors and how much input is consumed."""

import bisect
import collections
import functools
import itertools
import math
import operator
import struct

import pytest

from tests.helpers.differential import Differential

CALLS = """
all(items); any(v > 2 for v in items); sum(items, 0.5); sum(v / 10 for v in items); sum(items, ''); min(items)
max(items, key=lambda v: -v); max([], default=7); min(iter([])); sorted(items, key=lambda v: v % 2, reverse=True)
math.prod(items, start=2); functools.reduce(operator.sub, items); functools.reduce(max, iter([]))
operator.countOf(items, 1); operator.indexOf(items, 4); operator.indexOf(items, 9); operator.itemgetter(0, 1)('ab')
operator.methodcaller('split', 'b')('abc'); list(enumerate(items, 2)); list(zip(items, 'ab'))
list(zip(items, 'ab', strict=True)); list(zip('a', items, strict=True)); list(map(pow, items, [2, 3]))
list(filter(None, items)); list(reversed(list(items))); reversed(items); list(itertools.chain('a', items))
list(itertools.chain.from_iterable(map(range, items))); list(itertools.islice(items, 1, 4, 2))
list(itertools.islice(items, 3, 1)); itertools.islice(items, -1); list(itertools.islice(itertools.cycle(items), 9))
list(itertools.accumulate(items, initial=5)); list(itertools.compress(items, [1, 0, 1]))
list(itertools.takewhile(bool, items)); list(itertools.dropwhile(bool, items)); list(itertools.pairwise(items))
list(itertools.filterfalse(None, items)); list(itertools.starmap(divmod, zip(items, itertools.count(1))))
list(itertools.zip_longest('ab', items, fillvalue=8)); list(itertools.product(items, 'ab'))
list(itertools.permutations(items, 2)); list(itertools.combinations(items, 3)); itertools.combinations(items, -1)
list(itertools.combinations_with_replacement(items, 2)); [list(t) for t in itertools.tee(items)]
[(k, list(g)) for k, g in itertools.groupby(items, bool)]; [k for k, _ in itertools.groupby(items)]
list(items).index(1, 2); list(items).index(9); tuple(items).count(1); list(items).remove(9); list(items) < [3, 2]
tuple(items) == (3, 1); dict.fromkeys(items) == {3: None}; repr({v: [(v,)] for v in items})
dict.fromkeys(items).keys() >= {1}; collections.OrderedDict(enumerate(items)) | {9: 9}; collections.Counter(items)
collections.deque(items, 3).copy(); collections.defaultdict(int, a=1).copy()['b']; list(iter(lambda: next(items), 0))
bisect.bisect(sorted(items), 2); struct.unpack('f', struct.pack('f', next(items) / 10))
"""


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
@pytest.mark.parametrize("call", [call.strip() for line in CALLS.split("\n") for call in line.split(";") if call])
def test_polyfill_matches_the_original(call):
    source = f"""
def run(values):
    items = iter(values)
    try:
        result = {call}
    except Exception as error:
        result = type(error), error.args
    return result, list(items)
"""
    namespace = {
        module.__name__: module for module in (bisect, collections, functools, itertools, math, operator, struct)
    }
    exec(source, namespace)
    run = Differential(namespace["run"], fullgraph=True)
    run.check([3, 1, 1, 0, 4], new_graphs=0)
    assert run.stats.compile_seconds > 0

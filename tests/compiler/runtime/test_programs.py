"""Schedules made by hand, to test the runtime apart from the compiler."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from framejit.compiler import index, ir, ops
from framejit.compiler.cpu import kernels, library
from framejit.compiler.runtime import _launcher, program
from framejit.compiler.schedule import Binding, Buffer, Call, Kind, Launch, Pointer, Schedule, View
from framejit.torch_internals import bindings, native
from tests.helpers.hand_kernels import CPU, load, threads

aten = torch.ops.aten
SIZE, FACTOR = index.symbol("n", 0, 8), ops.ScalarArgument("factor")
SOURCE, RESULT = (ir.Argument(position, torch.float32) for position in range(2))


def vector(kind, size=SIZE, stride=1, arena_offset=0):
    return Buffer(kind.name, kind, torch.float32, CPU, (size,), (stride,), arena_offset)


def scale(source, result, *, limit=None):
    """`result = source * factor`; with a limit, it fails unless every element is below that."""
    i = index.var("i", SIZE)
    element = ops.load(SOURCE, i)
    store = ir.Store(RESULT, i, ops.apply("mul", element, ops.cast(ops.scalar(FACTOR), torch.float32)))
    checks = () if limit is None else (ops.apply("lt", element, limit),)
    kernel = ir.Kernel((SOURCE, RESULT), (SIZE,), (FACTOR,), (i,), (), (store,), checks, name="scale")
    return Launch(kernel, CPU, (Pointer(source, 0), Pointer(result, 0)), (SIZE,), (FACTOR,))


def compiled(x, steps, outputs, **details):
    return load(Schedule([x, FACTOR], [Binding(SIZE, x, "size", 0)], steps, outputs, **details))


def cubed():
    """`x * factor**3`, through two temporaries."""
    x, out = vector(Kind.INPUT), vector(Kind.OWNED)
    first, second = vector(Kind.ARENA), vector(Kind.ARENA, arena_offset=(SIZE + 15) // 16 * 64)
    steps = [scale(x, first), scale(first, second), scale(second, out)]
    return compiled(x, steps, [out.whole], arena_bytes=(SIZE + 15) // 16 * 128)


@pytest.mark.parametrize("direct", [True, False])
def test_outputs_are_ordinary_tensors(direct, monkeypatch):
    assert program._direct_allocator(torch.float32) >= 0
    if not direct:
        monkeypatch.setattr(program, "_direct_allocator", lambda dtype: -1)
    run = cubed()
    assert type(run) is _launcher.Program
    for size in (0, 5, 100_000):
        x = torch.randn(size + 1)[1:]
        (out,) = run(x, 2.0)
        assert type(out) is torch.Tensor and torch.equal(out, x * 8)
        assert out.resize_(size + 9).shape == (size + 9,) and not out.is_inference()
    with torch.inference_mode():
        assert run(x, 2.0)[0].is_inference()


def test_bad_inputs_are_errors():
    run = cubed()
    with pytest.raises(TypeError, match="2 inputs"):
        run(torch.ones(3))
    for tensor in (torch.ones(3, device="meta"), torch.ones(3).to_sparse(), None):
        with pytest.raises(RuntimeError, match="ordinary tensor"):
            run(tensor, 1.0)
    with pytest.raises(MemoryError):
        run(torch.ones(1).expand(1 << 55), 1.0)


def test_outputs_can_be_views_numbers_and_constants():
    x, out = vector(Kind.INPUT), vector(Kind.OWNED)
    tail = View(out, (SIZE - 1,), (1,), 1)
    run = compiled(x, [scale(x, out)], [tail, tail, SIZE, SIZE // 2 + 1, FACTOR, "'); text", None])
    first, second, *rest = run(torch.arange(5.0), 0.5)
    assert first is second and first.tolist() == [0.5, 1, 1.5, 2]
    assert rest == [5, 3, 0.5, "'); text", None]


def test_a_call_binds_sizes_and_its_result_gets_the_predicted_strides():
    x, found, out = vector(Kind.INPUT, 6), vector(Kind.RESULT), vector(Kind.OWNED)
    call = Call(lambda t: t[t > 0].repeat_interleave(2)[::2], (x.whole,), {}, found, (Binding(SIZE, found, "size", 0),))
    run = load(Schedule([x, FACTOR], [], [call, scale(found, out)], [out.whole], releases={1: [found]}))
    assert run(torch.tensor([1.0, -1, 2, 0, 3, -1]), 2.0)[0].tolist() == [2, 4, 6]
    assert run(torch.zeros(6), 2.0)[0].tolist() == []


@pytest.mark.parametrize("function", [torch.Tensor.double, torch.diff])
def test_a_result_unlike_its_prediction_is_never_read(function):
    x, found, out = vector(Kind.INPUT), vector(Kind.RESULT), vector(Kind.OWNED)
    run = compiled(x, [Call(function, (x.whole,), {}, found), scale(found, out)], [out.whole])
    with pytest.raises(RuntimeError, match=r"not torch\.float32 \[4\]"):
        run(torch.ones(4), 1.0)


def test_calls_of_aten_run_no_python():
    x = vector(Kind.INPUT)
    values, order, head = vector(Kind.RESULT, SIZE - 1), vector(Kind.RESULT, SIZE - 1), vector(Kind.RESULT, 2)
    order.dtype, number = torch.int64, ops.ScalarArgument("number")
    steps = [
        Call(aten.sort.stable, (View(x, (SIZE - 1,), (1,), 1),), {"stable": True, "descending": True}, [values, order]),
        Call(aten.index.Tensor, (values.whole, [View(order, (2,), (1,))]), {}, head),  # it has no binding of its own
        Call(aten._local_scalar_dense.default, (View(head, (), ()),), {}, number),
    ]
    run, data, events = compiled(x, steps, [head.whole, number]), torch.tensor([0.0, 9, 1, 3, 2])[1:], []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        found = run(data, 1.0)
    finally:
        sys.setprofile(None)
    assert (found[0].tolist(), found[1]) == ([2, 1], 2) and "call" not in events


def test_a_binding_is_used_only_if_it_reaches_the_same_overload():
    x = torch.ones(2)
    assert bindings.fastest(aten.median.dim, (x, 0), {}).find() is torch.median
    assert bindings.fastest(aten.add.Scalar, (x, 1), {}).name is aten.add.Scalar  # `torch.add` calls `add.Tensor`


@pytest.mark.parametrize("direct", [True, False])
def test_calls_see_neither_autograd_nor_autocast(direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(native, "key_guard_addresses", lambda: [0, 0])
    x, product = vector(Kind.INPUT), Buffer("product", Kind.RESULT, torch.float32, CPU, (1, 1), (1, 1))
    call = Call(aten.mm.default, (View(x, (1, SIZE), (SIZE, 1)), View(x, (SIZE, 1), (1, 1))), {}, product)
    with torch.autocast("cpu"):
        (out,) = compiled(x, [call], [product.whole])(torch.ones(3, requires_grad=True), 1.0)
        assert torch.is_autocast_enabled("cpu")
    assert (out.item(), out.dtype, out.requires_grad) == (3, torch.float32, False)


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("failing", ["kernel", "call"])
def test_a_failure_undoes_earlier_writes_and_stops_later_ones(size, failing):
    x, saved, spare = vector(Kind.INPUT), vector(Kind.OWNED), vector(Kind.OWNED)
    write = scale(x, x)
    write.undo = scale(saved, x)
    fail = scale(x, spare, limit=0) if failing == "kernel" else Call(aten.view.default, (x.whole, [3]), {}, None)
    run = compiled(x, [scale(x, saved), write, fail, scale(x, x)], [], written=[x])
    data = torch.ones(size)
    with threads(3), pytest.raises(RuntimeError):
        run(data, 2.0)
    assert data.unique().tolist() == [4]  # the undo kernel's result: saved * factor


def test_writing_to_a_lazy_clone_leaves_its_source_alone():
    x, source = vector(Kind.INPUT), torch.ones(3)
    clone = torch._lazy_clone(source)
    compiled(x, [scale(x, x)], [], written=[x])(clone, 2.0)
    assert (source.tolist(), clone.tolist()) == ([1, 1, 1], [2, 2, 2])


def test_threads_get_their_own_results():
    run, x = cubed(), torch.randn(60_000)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda factor: torch.equal(run(x, factor)[0], x * factor * factor * factor), range(24)))


def test_code_and_arena_are_freed_with_the_graph(monkeypatch):
    monkeypatch.setattr(library, "_loaded", weakref.WeakValueDictionary())
    run = cubed()
    run(torch.ones(1000), 1.0)
    assert len(library._loaded) == 1 and _launcher.idle_bytes() >= 8000
    del run
    gc.collect()
    assert (len(library._loaded), _launcher.idle_bytes()) == (0, 0)


def test_calls_leak_no_references():
    run, x, factor = cubed(), torch.ones(3), float("1.5")
    before = sys.getrefcount(x), sys.getrefcount(factor)
    output = weakref.ref(run(x, factor)[0])
    assert output() is None and (sys.getrefcount(x), sys.getrefcount(factor)) == before


def test_a_warm_start_generates_nothing(monkeypatch):
    monkeypatch.setattr(library, "_loaded", weakref.WeakValueDictionary())
    cubed()
    monkeypatch.setattr(library, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(kernels, "write_kernel", lambda kernel, k: pytest.fail("generated again"))
    assert cubed()(torch.ones(2), 2.0)[0].tolist() == [8, 8]


def test_the_profiler_shows_kernels_by_name():
    run, x = cubed(), torch.ones(50_000)
    with torch.profiler.profile() as profile:
        (out,) = run(x, 2.0)
    assert [event.name for event in profile.events()].count("scale") == 3
    assert torch.equal(out, x * 8)


_FORK_AND_THREAD_LIMIT = """
import os, runpy, torch
cubed = runpy.run_path({path!r})["cubed"]
torch.set_num_threads(4)
run = cubed()
assert run(torch.ones(99_999), 2.0)[0].sum() == 8 * 99_999
if os.fork() == 0:
    os.environ["FRAMEJIT_CPU_ISA"] = "baseline"  # so that the child compiles
    os._exit(int(cubed()(torch.ones(30_000), 3.0)[0][-1]))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 27
"""


def test_fewer_threads_than_asked_for_and_then_a_fork():
    script = _FORK_AND_THREAD_LIMIT.format(path=__file__)
    environment = {**os.environ, "OMP_THREAD_LIMIT": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)

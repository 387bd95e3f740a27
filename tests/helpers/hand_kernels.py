"""Builds kernels of the loop IR by hand, over real tensors, and runs them through the runtime."""

import contextlib

import torch

from framejit.compiler import index, ir, ops
from framejit.compiler.cpu.loader import compile_schedule
from framejit.compiler.schedule import Buffer, Kind, Launch, Pointer, Schedule
from framejit.support.records import GraphRecord, Location, Record

CPU = torch.device("cpu")


def load(schedule):
    return compile_schedule(schedule, GraphRecord(Record("test"), Location("test.py", 1, "test")), {}).link()


def buffer_like(tensor, kind=Kind.INPUT):
    return Buffer("buffer", kind, tensor.dtype, CPU, tuple(tensor.shape), tensor.stride())


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Memory:
    """A kernel's view of one tensor: `x[i, j]` loads, and `x.store((i, j), value)` makes a store."""

    def __init__(self, position, tensor, number):
        self.argument = ir.Argument(position, tensor.dtype)
        self.strides = [number(stride) for stride in tensor.stride()]

    def address(self, at):
        return index.dot(at if isinstance(at, tuple) else (at,), self.strides)

    def __getitem__(self, at):
        return ops.load(self.argument, self.address(at))

    def masked(self, at, mask):
        return ops.load(self.argument, self.address(at), mask)

    def store(self, at, value, mode=ir.Mode.SET):
        return ir.Store(self.argument, self.address(at), value, mode)


def build(body, tensors, parallel, reduced=(), symbolic=False):
    """`body(*memories, *variables)` returns stores and checks. Gives the kernel and the values of its sizes."""
    symbols = {}

    def number(value):
        if not symbolic or value == 1:
            return value
        return symbols.setdefault(value, index.symbol(f"s{len(symbols)}", 0, 10))

    variables = [index.var(f"i{position}", number(size)) for position, size in enumerate((*parallel, *reduced))]
    memories = [Memory(position, tensor, number) for position, tensor in enumerate(tensors)]
    effects = body(*memories, *variables)
    kernel = ir.Kernel(
        tuple(memory.argument for memory in memories),
        tuple(symbols.values()),
        (),
        tuple(variables[: len(parallel)]),
        tuple(variables[len(parallel) :]),
        tuple(effect for effect in effects if isinstance(effect, ir.Store)),
        tuple(effect for effect in effects if isinstance(effect, ops.Scalar)),
        name=body.__name__,
    )
    return kernel, list(symbols)


def launch_of(kernel, buffers):
    return Launch(kernel, CPU, tuple(Pointer(buffer, 0) for buffer in buffers), kernel.sizes, ())


def prepare(body, tensors, parallel, reduced=(), symbolic=False):
    kernel, sizes = build(body, tensors, parallel, reduced, symbolic)
    buffers = [buffer_like(tensor) for tensor in tensors]
    program = load(Schedule([*buffers, *kernel.sizes], [], [launch_of(kernel, buffers)], [], written=buffers))
    return lambda: program(*tensors, *sizes)


def run(body, tensors, parallel, reduced=(), symbolic=False):
    prepare(body, tensors, parallel, reduced, symbolic)()

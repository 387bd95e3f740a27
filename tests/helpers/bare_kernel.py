"""Runs one hand-written kernel on one thread, without the runtime."""

import ctypes
import struct

import torch

from framejit.compiler.cpu import engine, library
from framejit.compiler.cpu.function import ENTRY


def _slot(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else argument


def load_kernel(function):
    """A callable that takes the kernel's arguments (tensors, ints and floats) and returns its error code."""
    batch, key = library.Batch(function.target), function.module()
    batch.draft(key, ENTRY, function)
    code = batch.load()[key]

    def run(*arguments):
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
        slots = (ctypes.c_int64 * len(arguments))(*map(_slot, arguments))
        positions = (ctypes.c_int32 * len(arguments))(*range(len(arguments)))
        worker = (ctypes.c_int64 * 11)(-1, 1)
        worker[9:] = ctypes.addressof(slots), ctypes.addressof(positions)
        entry(worker)
        private, shared = (torch.empty(size, dtype=torch.uint8) for size in worker[7:9])
        worker[:4] = 0, 1, private.data_ptr(), shared.data_ptr()
        if worker[6]:
            entry(worker)
        return worker[5]

    return run


def compile_assembly(source, machine):
    """The module's instructions as text, for any machine in `INSTRUCTION_SETS`, not only the host."""
    with engine._parse(source, machine) as module:
        return str(engine._target_machine(machine).emit_assembly(module))

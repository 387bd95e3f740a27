"""Compiles LLVM modules to object code, and loads object code into the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from framejit.compiler.cpu._emitter import emit_all
from framejit.compiler.cpu.target import Machine
from framejit.support import weak
from framejit.torch_internals.native import lapack_routines

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

_LIBRARIES_PER_LINKER = 64
_library_numbers = itertools.count()

# A child forked while another thread is inside LLVM would inherit its lock, held for ever.
_llvm_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release)


@functools.cache
def _target_machine(machine: Machine, thread: int = 0) -> Any:
    """Threads that emit code at the same time need one each."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    # Level 2 takes a sixth longer, and its code is no faster.
    return target.create_target_machine(machine.cpu, machine.features, opt=1, reloc="pic", codemodel="small")


def _parse(source: str, machine: Machine) -> Any:
    # A context of its own, or the module's constants would stay in LLVM's global one.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(_target_machine(machine).target_data)
    module.verify()
    return module


def compile_object(source: str, machine: Machine) -> bytes:
    with _parse(source, machine) as module:
        return bytes(_target_machine(machine).emit_object(module))


def compile_objects(sources: Sequence[str], machine: Machine, threads: int) -> list[bytes]:
    library = llvm.ffi.lib
    with _llvm_lock, contextlib.ExitStack() as parsed:
        items = _addresses([parsed.enter_context(_parse(source, machine)) for source in sources])
        machines = _addresses([_target_machine(machine, thread) for thread in range(min(threads, len(sources)))])
        emit_all(_address(library._lib.LLVMPY_TargetMachineEmitToMemory), machines, items)
        # Where that has failed, llvmlite's own call says why.
        return [_taken(at) if at else compile_object(text, machine) for at, text in zip(items, sources, strict=True)]


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _addresses(references: Sequence[Any]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(references))(*map(_address, references))


def _taken(address: int) -> bytes:
    library, buffer = llvm.ffi.lib, ctypes.cast(address, llvm.ffi.LLVMMemoryBufferRef)
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some kilobytes for every library that it has ever linked, so each serves only so many."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _unload(library: Any, linker: Any) -> None:
    """Taking the linker keeps it alive until its library is gone."""
    library.close()


class LoadedCode:
    """A function in executable memory, which is given back when this object dies."""

    def __init__(self, key: str, name: str, object_code: bytes, routines: Mapping[str, LoadedCode]) -> None:
        parts = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(name)
        for routine_name, routine in routines.items():
            parts.import_symbol(routine_name, routine.address)
        for routine_name, address in lapack_routines().items():
            if routine_name.encode() in object_code:
                parts.import_symbol(routine_name, address)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        library = parts.link(linker, f"library{number}")
        weak.Finalize(self, _unload, library, linker).atexit = False
        self.key = key
        self._routines = routines
        self.address: int = library[name]

"""Compiles LLVM modules to object code, and loads object code into the process."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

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
def _target_machine(machine: Machine) -> Any:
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

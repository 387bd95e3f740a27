"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm

from framejit.support import cache, system
from framejit.torch_internals.switches import flushes_subnormals


class Machine(NamedTuple):
    """What LLVM needs to know to choose instructions."""

    triple: str
    cpu: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def masks_are_vectors(self) -> bool:
        """Whether it has AVX's masked loads, and not AVX-512's."""
        return self.has("avx") and not self.has("avx512f")


class InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int
    needs: tuple[str, ...]
    machine: Machine  # the plainest processor that has it


_X86 = "x86_64-unknown-linux-gnu"
_V3 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Code uses no other feature of the host, so that it runs on every processor that has the same of these.
_EXTENSIONS = ("avxvnni", "avx512vnni", "avx512bf16", "avx512fp16", "amx-bf16", "amx-fp16", "amx-int8")

# Best first. The last needs nothing, so every host has one.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(64, 32, _V4, Machine(_X86, "x86-64-v4")),
    "avx2": InstructionSet(32, 16, _V3, Machine(_X86, "x86-64-v3", "+avx,+avx2")),
    "neon": InstructionSet(16, 32, ("aarch64",), Machine("aarch64-unknown-linux-gnu", "generic", "+neon")),
    "baseline": InstructionSet(16, 16, (), Machine(_X86, "x86-64-v2")),
}


@dataclass(frozen=True)
class Target:
    """Everything about the processor that shapes generated code. Its repr is part of the cache key."""

    isa: str
    vector_bytes: int
    registers: int
    l2_bytes: int
    machine: Machine
    flushes_subnormals: bool = False  # if so, tiny constants are rounded to zero while the code is written
    tuned_for: str = "generic"  # the processor whose timings LLVM goes by

    def lanes(self, element_bytes: int = 4) -> int:
        return self.vector_bytes // element_bytes

    def has_masked_loads(self, element_bytes: int) -> bool:
        return self.isa == "avx512" or (self.isa == "avx2" and element_bytes >= 4)


def current_target() -> Target:
    """The host, or the instruction set that `FRAMEJIT_CPU_ISA` names.

    One that the host lacks still shapes the code, and LLVM maps its vectors onto the host's: slow, but it runs.
    """
    return _target(os.environ.get("FRAMEJIT_CPU_ISA", "").strip().lower(), flushes_subnormals())


@functools.cache
def _target(forced: str, flushes: bool) -> Target:
    if forced and forced not in INSTRUCTION_SETS:
        raise ValueError(f"FRAMEJIT_CPU_ISA is {forced!r}; it may be {', '.join(INSTRUCTION_SETS)}")
    host, features = _host()
    available = [name for name, candidate in INSTRUCTION_SETS.items() if features.issuperset(candidate.needs)]
    isa = forced or available[0]
    runs = isa if isa in available else available[0]
    machine = host
    if host.triple.startswith("x86_64") and available != ["baseline"]:
        plainest = INSTRUCTION_SETS[runs]
        extensions = [name for name in _EXTENSIONS if name in features and runs == available[0]]
        machine = Machine(host.triple, plainest.machine.cpu, ",".join(f"+{n}" for n in (*plainest.needs, *extensions)))
    chosen, (tuned_for, l2_bytes) = INSTRUCTION_SETS[isa], _tuning(machine, host)
    return Target(isa, chosen.vector_bytes, chosen.registers, l2_bytes, machine, flushes, tuned_for)


def describe(target: Target) -> str:
    """Its instruction set, in words."""
    return "+".join([target.isa, *filter(target.machine.has, _EXTENSIONS)])


def _tuning(machine: Machine, host: Machine) -> tuple[str, int]:
    """The processor that first filled this cache, and its L2 size. Its code is right for all that have `machine`."""
    if (entry := cache.get("tuning", repr(machine))) is None:
        entry = f"{host.cpu} {system.l2_cache_bytes() or 1 << 20}".encode()
        cache.put("tuning", repr(machine), entry)
    cpu, l2_bytes = entry.decode().split()
    return cpu, int(l2_bytes)


def follow_cache() -> None:
    """From now on, tune for the processor that newly loaded entries were made on."""
    _target.cache_clear()


def _host() -> tuple[Machine, set[str]]:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them
        features = llvm.FeatureMap()
    present = {name for name, enabled in features.items() if enabled}
    if triple.startswith(("aarch64", "arm64")):
        present.add("aarch64")
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten()), present

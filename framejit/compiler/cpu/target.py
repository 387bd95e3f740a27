"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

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

# Best first. The last needs nothing, so every host has one.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(64, 32, ("avx512f", "avx512bw", "avx512dq", "avx512vl"), Machine(_X86, "x86-64-v4")),
    "avx2": InstructionSet(32, 16, ("avx2", "fma", "f16c"), Machine(_X86, "x86-64-v3", "+avx,+avx2")),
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
    machine, features = _host()
    available = [name for name, candidate in INSTRUCTION_SETS.items() if features.issuperset(candidate.needs)]
    isa = forced or available[0]
    chosen = INSTRUCTION_SETS[isa]
    if isa in available[1:] and machine.triple.startswith("x86_64"):
        machine = chosen.machine._replace(triple=machine.triple)
    return Target(isa, chosen.vector_bytes, chosen.registers, _cache_sizes().get(2, 1 << 20), machine, flushes)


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


def _cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, where the system tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if (folder / "type").read_text().strip() != "Instruction":
                sizes[int((folder / "level").read_text())] = int((folder / "size").read_text().rstrip("K\n")) << 10
    return sizes

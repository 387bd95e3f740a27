"""Finds machine code: in memory, else in the disk cache, else by generating it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from framejit.compiler.cpu.engine import LLVM_VERSION, LoadedCode, compile_objects
from framejit.compiler.cpu.function import ENTRY, KernelFunction, Routine
from framejit.compiler.cpu.target import Target
from framejit.support import cache, interrupts, system, weak

_MOST_THREADS = 8
_DRAFTS_PER_THREAD = 12  # signals and forks wait for that many

# Code lives as long as some compiled graph uses it.
_loaded: weakref.WeakValueDictionary[tuple[Target, str], LoadedCode] = weak.table(weakref.WeakValueDictionary())


@dataclass(eq=False)
class Draft:
    """Stands for machine code until its batch is compiled."""

    key: str
    symbol: str
    source: str
    routines: Mapping[str, Draft | LoadedCode]
    address: int = 0


class Batch:
    """The code that one program needs. What is new in it is compiled at the end, by several threads."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._code: dict[str, Draft | LoadedCode] = {}  # each routine comes before its callers

    def kernel(self, key: str, write: Callable[[KernelFunction], None]) -> Draft | LoadedCode:
        """The key holds all that `write` depends on, besides the target."""
        return self._add(key, Routine(ENTRY, (), write))

    def draft(self, key: str, symbol: str, function: KernelFunction) -> Draft:
        routines = {name: self._add(name, routine) for name, routine in function.routines().items()}
        draft = self._code[key] = Draft(key, symbol, function.module(), routines)
        return draft

    def _add(self, key: str, routine: Routine) -> Draft | LoadedCode:
        if (code := self._code.get(key) or _find(key, routine.name, self._target)) is not None:
            return self._code.setdefault(key, code)
        function = KernelFunction(self._target, routine.name, routine.parameters)
        routine.write(function)
        return self.draft(key, routine.name, function)

    def load(self) -> Mapping[str, LoadedCode]:
        """All of its code, by key."""
        loaded = {key: code for key, code in self._code.items() if isinstance(code, LoadedCode)}
        drafts = [code for code in self._code.values() if isinstance(code, Draft)]
        objects = dict(self._compiled(drafts))
        for draft in drafts:
            entry = "\n".join(draft.routines).encode() + b"\0" + objects[draft]
            cache.put("cpu", _disk_key(draft.key, self._target), entry)
            code = LoadedCode(draft.key, draft.symbol, objects[draft], {name: loaded[name] for name in draft.routines})
            loaded[draft.key] = _loaded.setdefault((self._target, draft.key), code)
        return loaded

    def _compiled(self, drafts: Sequence[Draft]) -> Iterator[tuple[Draft, bytes]]:
        """The longest come first, so that the threads finish together."""
        threads = 1 if system.is_giving_way() else min(torch.get_num_threads(), system.usable_cores(), _MOST_THREADS)
        ordered, count = sorted(drafts, key=lambda draft: -len(draft.source)), 1 + (threads - 1) * _DRAFTS_PER_THREAD
        for start in range(0, len(ordered), count):
            interrupts.safe_point()
            some = ordered[start : start + count]
            yield from zip(some, compile_objects([x.source for x in some], self._target.machine, threads), strict=True)


def find_kernel(key: str, target: Target) -> LoadedCode | None:
    return _find(key, ENTRY, target)


def _find(key: str, symbol: str, target: Target) -> LoadedCode | None:
    """An entry on disk names the routines that it calls, and is of no use if one of them has been evicted."""
    if (code := _loaded.get((target, key))) is not None:
        return code
    if (entry := cache.get("cpu", _disk_key(key, target))) is None:
        return None
    names, _, object_code = entry.partition(b"\0")
    routines = {}
    for name in names.decode().splitlines():
        if (routine := _find(name, name, target)) is None:
            return None
        routines[name] = routine
    return _loaded.setdefault((target, key), LoadedCode(key, symbol, object_code, routines))


def _disk_key(key: str, target: Target) -> str:
    return f"LLVM {LLVM_VERSION}\n{target}\n{key}"

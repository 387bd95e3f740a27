"""Keeps decoded bytecode in the disk cache, from which it loads in a third of the time that decoding takes."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from types import CodeType
from typing import Any

from bytecode.instr import FreeVar

from framejit.support import cache


class StoredListing:
    """The cache entry of one code object: a row of plain data for each instruction, with its argument first."""

    def __init__(self, code: CodeType, helpers: Sequence[object]) -> None:
        """An entry names a constant of the code, or one of the decoder's `helpers`, by its place."""
        self._objects = (*code.co_consts, *helpers)
        self._places = {id(item): place for place, item in enumerate(self._objects)}
        # An argument that is a name or a count may happen to be one of the constants, so their values matter.
        constants = [(self._places[id(item)], item if type(item) in (int, str) else None) for item in code.co_consts]
        names = code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
        tables = code.co_code, code.co_exceptiontable, code.co_linetable, code.co_firstlineno
        self._key = marshal.dumps((constants, names, tables), 2)  # later formats depend on reference counts

    def read(self) -> list[tuple[Any, ...]] | None:
        if (entry := cache.get("listing", self._key)) is None:
            return None
        return [(self._decode(argument), *rest) for argument, rest in marshal.loads(entry)]

    def write(self, rows: Sequence[tuple[Any, ...]]) -> None:
        cache.put("listing", self._key, marshal.dumps([(self._encode(row[0]), row[1:]) for row in rows]))

    def _encode(self, argument: Any) -> Any:
        if id(argument) in self._places:
            return [self._places[id(argument)]]
        if isinstance(argument, tuple):
            return tuple(map(self._encode, argument))
        return {"free": argument.name} if isinstance(argument, FreeVar) else argument

    def _decode(self, stored: Any) -> Any:
        kind = type(stored)
        if kind is list:
            return self._objects[stored[0]]
        if kind is tuple:
            return tuple(map(self._decode, stored))
        return FreeVar(stored["free"]) if kind is dict else stored

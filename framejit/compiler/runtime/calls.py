"""Turns a step that runs in Python into a small function, which builds its arguments and checks its results."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from framejit.compiler import index as indexing
from framejit.compiler.index import Expr, Index, Size
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.runtime.blueprint import Snippet
from framejit.compiler.runtime.program import Named, ProgramWriter
from framejit.compiler.schedule import Buffer, Call, View


class _Source:
    """The text of one function. Constants reach it by closure, so nothing of the user's becomes code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.results: dict[Named, str] = {}
        self._arguments: dict[Named, str] = {}
        self._constants: list[object] = []
        self._views: dict[int, str] = {}

    def constant(self, value: object) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def name(self, named: Named) -> str:
        return self.results.get(named) or self._arguments.setdefault(named, f"a{len(self._arguments)}")

    def define(self, named: Named, expression: str) -> str:
        name = self.results.setdefault(named, f"r{len(self.results)}")
        self.lines.append(f"{name} = {expression}")
        return name

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return self.constant(index)
        symbols = sorted((atom for atom in index.atoms if isinstance(atom, Size)), key=lambda size: size.name)
        return str(indexing.substitute(index, {size: indexing.symbol(self.name(size), None, 1) for size in symbols}))

    def indices(self, indices: tuple[Index, ...]) -> str:
        static = all(isinstance(index, int) for index in indices)
        return self.constant(indices) if static else _tuple(map(self.index, indices))

    def view(self, view: View) -> str:
        base = self.name(view.buffer)
        if view == view.buffer.whole:
            return base
        if id(view) not in self._views:
            name = self._views[id(view)] = f"v{len(self._views)}"
            layout = f"{self.indices(view.sizes)}, {self.indices(view.strides)}, {self.index(view.offset)}"
            self.lines.append(f"{name} = view({base}, {layout})")
        return self._views[id(view)]

    def value(self, value: Any) -> str:
        if isinstance(value, View):
            return self.view(value)
        if isinstance(value, ScalarArgument):
            return self.name(value)
        if isinstance(value, Expr):
            return self.index(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        return _tuple(map(self.value, value)) if isinstance(value, tuple) else self.constant(value)

    def unpack(self, pattern: Any, expression: str) -> None:
        if isinstance(pattern, (Buffer, Size, ScalarArgument)):
            self.define(pattern, expression)
        elif pattern is not None:
            for position, item in enumerate(pattern):
                self.unpack(item, f"{expression}[{position}]")

    def write(self, writer: ProgramWriter) -> None:
        lines = [
            f"def make({', '.join(f'c{position}' for position in range(len(self._constants)))}):",
            f"  def step({', '.join(self._arguments.values())}):",
            *(f"    {line}" for line in self.lines),
            f"    return {_tuple(self.results.values())}",
            "  return step",
        ]
        writer.call(Snippet("\n".join(lines), tuple(self._constants)), list(self._arguments), list(self.results))


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def write_call(writer: ProgramWriter, call: Call, addressed: Container[Buffer]) -> None:
    """`addressed` holds the buffers whose strides something relies on."""
    source = _Source()
    arguments = [source.value(argument) for argument in call.args]
    if call.kwargs:
        pairs = (f"{source.constant(key)}: {source.value(value)}" for key, value in call.kwargs.items())
        arguments.append(f"**{{{', '.join(pairs)}}}")
    source.lines.append(f"result = {source.constant(call.function)}({', '.join(arguments)})")
    source.unpack(call.result, "result")
    for symbol, buffer, part, dim in call.bindings:
        source.define(symbol, f"{source.name(buffer)}.{part}({dim})")
    for buffer in [named for named in source.results if isinstance(named, Buffer)]:
        name = source.name(buffer)
        source.lines.append(f"check({name}, {source.constant(buffer.dtype)}, {source.indices(buffer.sizes)})")
        if buffer in addressed:
            source.define(buffer, f"laid_out({name}, {source.indices(buffer.strides)})")
    source.write(writer)


def write_outputs(writer: ProgramWriter, outputs: Sequence[Any]) -> list[Named]:
    """Build those outputs that no register holds, and give a name for every output."""
    source, names = _Source(), list[Named]()
    for position, output in enumerate(outputs):
        if isinstance(output, View) and output == output.buffer.whole:
            names.append(output.buffer)
        elif isinstance(output, (Size, ScalarArgument)):
            names.append(output)
        else:
            names.append(ScalarArgument(f"output {position}"))
            source.define(names[-1], source.value(output))
    if source.results:
        source.write(writer)
    return names

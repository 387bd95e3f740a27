"""Reports as one self-contained HTML page, without scripts. `tag` escapes every string that is not `Markup`."""

from __future__ import annotations

import html
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from framejit.diagnostics import phrases
from framejit.diagnostics.findings import CountedBreak, Findings, Graph

_CONTEXT_LINES = 2

_STYLE = """
:root { color-scheme: light dark; --faint: #8882; --dim: #777f88; --good: #1a9c4b; --bad: #d9730d; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin: 2rem 0 0; font-size: 1.6rem; overflow-wrap: anywhere; } h2 { margin: 1.8rem 0 .5rem; font-size: 1.15rem; }
pre, code, .source { font: 13px/1.5 ui-monospace, monospace; }
pre { background: var(--faint); padding: .6rem .8rem; margin: .4rem 0; overflow: auto; max-height: 32rem; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; margin: .5rem 0; }
dt, .dim { color: var(--dim); } dd { margin: 0; overflow-wrap: anywhere; }
.cause { border-left: 3px solid var(--bad); padding-left: .9rem; margin: 1rem 0; overflow-wrap: anywhere; }
details { margin: .35rem 0; } details details { margin-left: 1.2rem; }
summary { cursor: pointer; overflow-wrap: anywhere; }
.source { overflow-x: auto; border: 1px solid var(--faint); margin: .4rem 0; }
table { border-collapse: collapse; width: 100%; } td { padding: 0 .6rem; white-space: pre; }
td:nth-child(1) { text-align: right; color: var(--dim); width: 1%; } td:nth-child(2) { width: 1%; }
.times td:nth-child(-n+2) { text-align: right; color: inherit; } th { padding: 0 .6rem; text-align: left; }
.compiled { background: #1a9c4b1c; } .compiled td:nth-child(2) { color: var(--good); }
.eager { background: #d9730d28; } .eager td:nth-child(2) { color: var(--bad); font-weight: bold; }
"""


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *children: str, style: str = "", is_open: bool = False) -> Markup:
    inside = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    attributes = f' class="{style}"' * bool(style) + " open" * is_open
    return Markup(f"<{name}{attributes}>{inside}</{name}>")


def page(reports: Sequence[Findings]) -> str:
    body = [part for report in reports for part in _report(report)] or [tag("p", "No jitted callable was called.")]
    return _document(phrases.some([report.name for report in reports]), body)


def tables(title: str, summary: str, by_heading: Mapping[str, Sequence[Sequence[str]]]) -> str:
    """A page of tables, in each of which the first row names the columns."""
    body = [tag("h1", title), tag("p", summary)]
    for heading, (names, *rows) in by_heading.items():
        cells = [tag("tr", *(tag("td", text) for text in row)) for row in rows]
        table = tag("table", tag("tr", *(tag("th", name) for name in names)), *cells)
        body += [tag("h2", heading), tag("div", table, style="source times")]
    return _document(title, body)


def _document(title: str, body: Sequence[Markup]) -> str:
    meta = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    head = tag("head", meta, tag("title", f"framejit: {title}"), tag("style", Markup(_STYLE)))
    return f'<!doctype html>\n<html lang="en">{head}{tag("body", *body)}</html>\n'


def _report(report: Findings) -> Iterator[Markup]:
    yield tag("h1", report.name)
    yield tag("div", phrases.headline(report), style="dim")
    yield _facts(phrases.summary(report))
    yield from _section("Graph breaks", map(_cause, report.breaks))
    yield from _section("Recompiles", (tag("div", text) for text in phrases.recompiles(report)))
    yield from _section("Internal errors", (tag("pre", text) for text in report.internal_errors))
    yield from _section("Source", _sources(report))
    yield from _section("Graphs", (_graph(number, graph) for number, graph in enumerate(report.graphs, 1)))


def _section(heading: str, parts: Iterable[Markup]) -> list[Markup]:
    listed = list(parts)
    return [tag("h2", heading), *listed] if listed else []


def _facts(facts: dict[str, str]) -> Markup:
    return tag("dl", *(cell for caption, text in facts.items() for cell in (tag("dt", caption), tag("dd", text))))


def _folded(heading: str, *parts: str, is_open: bool = False) -> Markup:
    return tag("details", tag("summary", heading), *parts, is_open=is_open)


def _cause(cause: CountedBreak) -> Markup:
    facts = {"why": cause.reason, "fix": cause.fix}
    if callers := phrases.callers(cause):
        facts["from"] = " ← ".join(map(phrases.place, callers))
    heading = tag("b", cause.kind + f" ×{cause.count}" * (cause.count > 1))
    source = tag("pre", cause.source) if cause.source else ""
    return tag("div", heading, f" at {phrases.place(cause)}", source, _facts(facts), style="cause")


def _sources(report: Findings) -> Iterator[Markup]:
    """Each file's compiled lines and breaks, with the lines around them. Files with breaks come first."""
    breaks: defaultdict[str, dict[int, str]] = defaultdict(dict)
    operators: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for cause in report.breaks:
        breaks[cause.filename][cause.lineno] = cause.kind
    for graph in report.graphs:
        for location, count in graph.operators.items():
            operators[location.filename][location.lineno] += count
    for position, filename in enumerate(dict.fromkeys([*breaks, *operators])):
        if lines := linecache.getlines(filename):
            rows = tag("div", tag("table", *_rows(lines, breaks[filename], operators[filename])), style="source")
            yield _folded(phrases.short_path(filename), rows, is_open=position == 0 or bool(breaks[filename]))


def _rows(lines: list[str], breaks: dict[int, str], operators: Counter[int]) -> Iterator[Markup]:
    around = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    shown = sorted({number + step for number in (*breaks, *operators) for step in around} & {*range(1, len(lines) + 1)})
    for previous, number in zip([None, *shown], shown, strict=False):
        if previous not in (None, number - 1):
            yield tag("tr", tag("td", "⋮"), tag("td"), tag("td"))
        note = breaks.get(number) or (phrases.counted(operators[number], "op") if number in operators else "")
        style = "eager" if number in breaks else "compiled" if note else ""
        yield tag("tr", tag("td", str(number)), tag("td", note), tag("td", lines[number - 1].rstrip()), style=style)


def _graph(number: int, graph: Graph) -> Markup:
    operators = phrases.counted(sum(graph.operators.values()), "operator")
    size = f"{operators}, {phrases.counted(len(graph.kernels), 'kernel')}"
    return _folded(
        f"Graph {number}, from {phrases.place(graph.location)}: {size}",
        tag("pre", graph.code),
        *(_folded(f"Kernel {kernel.name}", tag("pre", kernel.source)) for kernel in graph.kernels),
        _folded(phrases.counted(len(graph.guards), "guard"), tag("pre", "\n".join(graph.guards))),
        is_open=number == 1,
    )

"""A report as text for a terminal. It is built from styled pieces, so no user text is ever read as markup."""

from __future__ import annotations

from rich.text import Text

from framejit.diagnostics import phrases
from framejit.diagnostics.findings import CountedBreak, Findings

_MOST_CALLERS = 3
_MOST_RECOMPILES = 8


def render(report: Findings) -> Text:
    facts = phrases.summary(report)
    width = max(map(len, facts))
    sections = [
        [Text.assemble((report.name, "bold"), f": {phrases.headline(report)}")],
        *map(_cause, report.breaks),
        _listed("loops that are not rolled", phrases.unrolled(report)),
        _listed("recompiled", phrases.recompiles(report)),
        _listed("internal errors, after which CPython took over", report.internal_errors),
        [Text.assemble((caption.ljust(width + 2), "dim"), text) for caption, text in facts.items()],
    ]
    return Text("\n\n").join(Text("\n").join(lines) for lines in sections if lines)


def _cause(cause: CountedBreak) -> list[Text]:
    heading = Text.assemble((phrases.place(cause), "bold"), ": ", (f"graph break [{cause.kind}]", "yellow"))
    lines = [heading.append(f" ×{cause.count}" * (cause.count > 1))]
    lines += [Text(f"    {cause.source}", "cyan")] if cause.source else []
    callers = phrases.callers(cause)
    shown = callers if len(callers) <= _MOST_CALLERS else [*callers[: _MOST_CALLERS - 1], callers[-1]]
    lines += [Text(f"  from {phrases.place(caller)}", "dim") for caller in shown]
    if hidden := len(callers) - len(shown):
        lines.insert(-1, Text(f"  from {phrases.counted(hidden, 'more call')}", "dim"))
    return [*lines, Text.assemble(("  why: ", "dim"), cause.reason), Text.assemble(("  fix: ", "green"), cause.fix)]


def _listed(heading: str, items: list[str]) -> list[Text]:
    lines = [Text(f"  {item}") for item in items[:_MOST_RECOMPILES]]
    lines += [Text(f"  and {len(items) - len(lines)} more")] if len(items) > len(lines) else []
    return [Text(f"{heading}:", "bold"), *lines] if items else []

"""Words a graph break for the user: at their own line, and by the name of what that line calls."""

from __future__ import annotations

import re
from collections.abc import Sequence

from framejit.polyfills.registry import POLYFILLS
from framejit.support.records import Break, Location
from framejit.tracer.breaks import IN_LIBRARY, GraphBreak
from framejit.tracer.constants import name_of
from framejit.tracer.origins import is_ours, is_users

_PRIVATE = re.compile(r"(^|\.)(<|_(?!_\w+__$))")
_IMPLIED = re.compile(r"\.(__init__|__new__|__call__|__enter__|__exit__|__getattr__|forward)$")


def describe(graph_break: GraphBreak, stack: Sequence[Location]) -> Break:
    """The user can change nothing inside torch or the standard library, so a break there is one of the whole call."""
    visible = [place for place in stack if is_users(place.filename)]
    start = max((depth + 1 for depth, place in enumerate(stack) if is_users(place.filename)), default=0)
    callee = next((place for place in stack[start:] if _public_name(place)), None)
    kind, reason, fix = graph_break.kind, graph_break.reason, graph_break.kind.fix
    if callee is not None and kind.in_library and not graph_break.subject.startswith("import "):
        aside = re.search(r" \(.*\)$|$", graph_break.subject)
        reason, fix = kind.in_library.format(_public_name(callee), aside and aside[0]), IN_LIBRARY
    where = visible[-1] if visible else callee if callee and not is_ours(callee.filename) else stack[-1]
    return Break(kind.name, reason, fix, *where, stack=tuple(visible))


def _public_name(place: Location) -> str | None:
    """A polyfill goes by the name of the function that it stands for."""
    if not is_ours(place.filename):
        return None if _PRIVATE.search(place.function) else _IMPLIED.sub("", place.function)
    codes = ((original, polyfill.__code__) for original, polyfill in POLYFILLS.values())
    originals = (f for f, code in codes if (code.co_filename, code.co_qualname) == (place.filename, place.function))
    return next(map(name_of, originals), None)

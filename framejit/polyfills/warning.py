"""`warnings.warn` under filters that traced code has just set, as inside `catch_warnings`."""

from __future__ import annotations

import warnings
from typing import Any

from framejit.polyfills.registry import give_up

_warnings: Any = warnings


def current_filters() -> Any:
    return _warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or bool(pattern == text if type(pattern) is str else pattern.match(text))


def warn(message: Any, category: Any, filename: str, line: int, module: str) -> None:
    """A change of the filters forgets what has been shown, so there is no registry to ask."""
    text, warning = (str(message), message) if isinstance(message, Warning) else (message, category(message))
    for action, pattern, kind, place, at in current_filters():
        if _matches(pattern, text) and issubclass(category, kind) and _matches(place, module) and at in (0, line):
            if action == "error":
                raise warning
            if action == "always":
                return _warnings._showwarnmsg(warnings.WarningMessage(warning, category, filename, line))  # type: ignore[no-any-return]
            if action == "ignore":
                return None
            break
    give_up("a warning that is shown only once, under filters that have just changed")

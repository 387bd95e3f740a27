"""A report: the findings about one callable, as text, JSON or a page."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from rich.text import Text

from framejit.diagnostics.findings import Findings
from framejit.diagnostics.page import page
from framejit.diagnostics.terminal import render
from framejit.support.records import KernelRecord, Location


class Report(Findings):
    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as JSON, which is also written to `path` if there is one."""
        return write(json.dumps(self.to_dict(), indent=2), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page with annotated source, graphs and kernels; also written to `path` if there is one."""
        return write(page([self]), path)

    def to_dict(self) -> dict[str, Any]:
        derived = {name: _plain(getattr(self, name)) for name in ("compiled_share", "eager_lines", "fallbacks")}
        return dict(_plain(self)) | derived

    def __rich__(self) -> Text:
        return render(self)

    def __repr__(self) -> str:
        return render(self).plain


def write(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, Location | KernelRecord):
        return _plain(value._asdict())
    if dataclasses.is_dataclass(value):
        return {name: _plain(field) for name, field in vars(value).items()}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value

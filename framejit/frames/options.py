"""What the user asked of one jitted callable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from framejit.support.backend_contract import Backend, CompileFn

OnMiss = Literal["compile", "background", "eager", "raise"]
MOST_VERSIONS = 1000  # that can be asked for


@dataclass(frozen=True)
class Request:
    backend: str | CompileFn | Backend = "native"
    fullgraph: bool = False
    dynamic: bool | None = None
    verify: bool = False
    on_miss: OnMiss = "compile"
    max_versions: int | None = None

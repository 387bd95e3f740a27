"""What the user asked of one jitted callable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from framejit.support.backend_contract import Backend

OnMiss = Literal["compile", "background", "eager", "raise"]


@dataclass(frozen=True)
class Options:
    backend: Backend
    fullgraph: bool = False
    dynamic: bool | None = None
    on_miss: OnMiss = "compile"
    max_versions: int | None = None

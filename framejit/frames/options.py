"""What the user asked of one jitted callable."""

from __future__ import annotations

from dataclasses import dataclass

from framejit.support.backend_contract import Backend


@dataclass(frozen=True)
class Options:
    backend: Backend
    fullgraph: bool = False
    dynamic: bool | None = None

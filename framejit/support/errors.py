"""The exceptions and warnings that framejit shows to users."""

from __future__ import annotations

from framejit.support.records import Break


class FramejitError(Exception):
    """Base class of every error that framejit itself raises."""


class GraphBreakError(FramejitError):
    """A callable jitted with `fullgraph=True` cannot be traced as a whole."""

    def __init__(self, graph_break: Break) -> None:
        super().__init__(graph_break)
        self.graph_break = graph_break


class NotCompiledError(FramejitError):
    """Under `on_miss="raise"`, a call found no compiled version."""

    def __init__(self, name: str, location: object, reason: str) -> None:
        super().__init__(name, location, reason)
        self.location, self.reason = location, reason

    def __str__(self) -> str:
        return f"{self.args[0]} has no compiled version for this call, at {self.location}: {self.reason}"


class InternalError(FramejitError):
    """A bug in framejit or in a backend. Raised only under `FRAMEJIT_STRICT=1`."""


class VerificationError(FramejitError):
    """Under `verify=True`, a compiled graph disagreed with eager."""


class FramejitWarning(UserWarning):
    """Code runs correctly, but not compiled."""

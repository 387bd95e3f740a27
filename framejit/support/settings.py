"""Settings that come from the environment. Each is read when it is needed, never kept."""

from __future__ import annotations

import os
from pathlib import Path

LOG_TOPICS = ("breaks", "recompiles", "graphs", "kernels")


def _flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    """Whether jitted callables run as plain Python."""
    return _flag("FRAMEJIT_DISABLE")


def is_strict() -> bool:
    """Whether a bug of ours raises instead of warning."""
    return _flag("FRAMEJIT_STRICT")


def repro_folder() -> Path | None:
    """Where to write a script for each graph that a backend gets wrong or cannot compile."""
    folder = os.environ.get("FRAMEJIT_REPRO_DIR")
    return Path(folder).expanduser() if folder else None


def log_topics() -> frozenset[str]:
    topics = frozenset(filter(None, map(str.strip, os.environ.get("FRAMEJIT_LOG", "").split(","))))
    if unknown := sorted(topics.difference(LOG_TOPICS)):
        raise ValueError(f"FRAMEJIT_LOG names {', '.join(unknown)}; the topics are {', '.join(LOG_TOPICS)}")
    return topics

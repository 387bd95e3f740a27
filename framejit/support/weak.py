"""Weak tables and finalizers whose callbacks cannot swallow the exception of a signal handler.

A signal that arrives during a garbage collection is handled in the first Python code to run, often such a callback.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from framejit.support._signals import finalizer

__all__ = ["finalizer"]

Table = TypeVar("Table", weakref.WeakValueDictionary[Any, Any], weakref.WeakKeyDictionary[Any, Any])


def table(empty: Table) -> Table:
    vars(empty)["_remove"] = finalizer(vars(empty)["_remove"])
    return empty


class Finalize(weakref.finalize):  # type: ignore[type-arg]
    __call__ = finalizer(weakref.finalize.__call__)

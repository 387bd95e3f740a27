"""Turns a schedule into a callable."""

from framejit.compiler.runtime.loader import load

__all__ = ["load"]

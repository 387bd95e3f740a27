"""Memoised shape inference and symbolic sizes: what a torch call would give, without running it on real data."""

from framejit.shapes.calls import call_on_examples
from framejit.shapes.context import ShapeContext
from framejit.shapes.contract import SMALL_INT, CannotInfer, Inferred, NeedsData, SymbolSource
from framejit.shapes.examples import Example, storage_key, usual_elements

__all__ = [
    "SMALL_INT",
    "CannotInfer",
    "Example",
    "Inferred",
    "NeedsData",
    "ShapeContext",
    "SymbolSource",
    "call_on_examples",
    "storage_key",
    "usual_elements",
]

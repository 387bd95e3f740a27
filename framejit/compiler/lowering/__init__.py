"""From ATen operators to loops. Importing the package fills the table of lowerings."""

from framejit.compiler.lowering import (
    complex_numbers,
    creation,
    indexing,
    movement,
    normalization,
    pointwise,
    pooling,
    reductions,
    resampling,
    sampling,
    special,
)

__all__ = [
    "complex_numbers",
    "creation",
    "indexing",
    "movement",
    "normalization",
    "pointwise",
    "pooling",
    "reductions",
    "resampling",
    "sampling",
    "special",
]

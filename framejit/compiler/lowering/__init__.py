"""From ATen operators to loops. Importing the package fills the table of lowerings."""

from framejit.compiler.lowering import (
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

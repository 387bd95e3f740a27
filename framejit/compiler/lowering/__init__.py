"""From ATen operators to loops. Importing the package fills the table of lowerings."""

# ruff: noqa: F401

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

"""Operators written as simpler ones, for a consumer that generates code for those.

The recorder casts each result to the dtype and strides that eager gives it. A decomposition returns NotImplemented to
leave a call as it is. The common ones are written here, because torch's own import sympy when they run.
"""

from framejit.aten.record.decompositions import activations, layers, losses, norms, statistics, updates
from framejit.aten.record.decompositions.table import record_decomposed

__all__ = ["activations", "layers", "losses", "norms", "record_decomposed", "statistics", "updates"]

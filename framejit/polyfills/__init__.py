"""Plain Python stand-ins for functions written in C. The tracer inlines them in place of the originals."""

from framejit.polyfills import builtin_functions, containers, iterators, pickling, small_objects
from framejit.polyfills.registry import POLYFILLS, polyfill_for

__all__ = ["POLYFILLS", "builtin_functions", "containers", "iterators", "pickling", "polyfill_for", "small_objects"]

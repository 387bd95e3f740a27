"""The registry of backends, and the bundled ones. Importing this package imports no compiler."""

from framejit.backends.bundled import native
from framejit.backends.registry import list_backends, register_backend, resolve_backend
from framejit.support.backend_contract import Backend

__all__ = ["Backend", "list_backends", "native", "register_backend", "resolve_backend"]

"""Backends for tests. They need the `gpu` extra, but no GPU."""

from framejit.testing.backend import triton_interpreter

__all__ = ["triton_interpreter"]

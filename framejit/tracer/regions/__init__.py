"""Keeps Python's loops, and its branches on data, inside the graph. docs/control-flow.md describes how."""

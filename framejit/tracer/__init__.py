"""The symbolic interpreter: it runs bytecode on trackers, and gives a graph, guards and side effects."""

"""The frame hook, the loop that runs segments, and the bytecode with which CPython takes over."""

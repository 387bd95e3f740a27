"""CPython's object protocols, each written once and dispatched on a value's Python type."""

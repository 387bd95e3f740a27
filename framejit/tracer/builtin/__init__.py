"""Handlers for what CPython and the standard library implement in C."""

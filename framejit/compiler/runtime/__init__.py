"""Turns a schedule into a callable: `loader` writes a blueprint, which links to a program for the launcher in C."""

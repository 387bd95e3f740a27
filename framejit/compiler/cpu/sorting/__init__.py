"""Sorting, and the largest few of a row."""

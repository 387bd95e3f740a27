"""Factors and solves small matrices, a vector of them at a time."""

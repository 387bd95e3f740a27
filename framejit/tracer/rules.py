"""Importing this module fills the tables of opcodes and handlers."""

from framejit.tracer import opcodes
from framejit.tracer.builtin import context_variables, evaluation, functions, mappings, objects, sequences, sets, text
from framejit.tracer.protocols import classes, descriptors
from framejit.tracer.torch_rules import control_flow, custom_functions, modules, settings, tensors

__all__ = [
    "classes",
    "context_variables",
    "control_flow",
    "custom_functions",
    "descriptors",
    "evaluation",
    "functions",
    "mappings",
    "modules",
    "objects",
    "opcodes",
    "sequences",
    "sets",
    "settings",
    "tensors",
    "text",
]

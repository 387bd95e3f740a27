"""Importing this module fills the tables of opcodes and handlers."""

# ruff: noqa: F401

from framejit.tracer import opcodes
from framejit.tracer.builtin import (
    context_variables,
    evaluation,
    functions,
    mappings,
    objects,
    references,
    sequences,
    sets,
    text,
    warning,
)
from framejit.tracer.handlers import TORCH_RULES
from framejit.tracer.protocols import classes, descriptors, hashing
from framejit.tracer.torch_rules import (
    constructors,
    control_flow,
    custom_functions,
    distributed,
    einsum,
    jagged,
    linearize,
    modules,
    operators,
    overrides,
    pytrees,
    recurrent,
    settings,
    tensors,
    transforms,
    wrappers,
)

TORCH_RULES.call_operator, TORCH_RULES.is_operator = operators.call_operator, operators.is_operator
TORCH_RULES.get_item, TORCH_RULES.call_for_constant = operators.get_item, operators.call_for_constant
TORCH_RULES.get_attribute, TORCH_RULES.set_attribute = tensors.get_attribute, tensors.set_attribute
TORCH_RULES.ask, TORCH_RULES.intercept = settings.ask, overrides.intercept
TORCH_RULES.own_attribute = wrappers.own_attribute
TORCH_RULES.finders = (operators.rule_for_object, distributed.rule_for)

"""What is known of an operator without running it. `table.py` has one record for each; the rest reads them."""

from framejit.operators.facts import Cost, Facts
from framejit.operators.queries import (
    argument,
    call_meets,
    facts_named,
    facts_of_node,
    has_size_from_data,
    is_capturable,
    is_fallible,
    is_random,
    is_sized_by_data,
    traits,
    written_arguments,
)

__all__ = [
    "Cost",
    "Facts",
    "argument",
    "call_meets",
    "facts_named",
    "facts_of_node",
    "has_size_from_data",
    "is_capturable",
    "is_fallible",
    "is_random",
    "is_sized_by_data",
    "traits",
    "written_arguments",
]

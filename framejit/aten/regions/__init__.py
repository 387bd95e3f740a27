"""Records loops and branches, and their backward, as regions of the functional graph."""

import functools
from collections.abc import Callable
from typing import Any

from framejit.aten.regions.branches import record_branch
from framejit.aten.regions.loops import record_loop, record_while_loop
from framejit.aten.regions.recurrent import record_recurrent
from framejit.shapes.recurrent import GATES
from framejit.support import higher_order

RECORDERS: dict[Any, Callable[..., Any]] = {
    higher_order.branch: record_branch,
    higher_order.cond: record_branch,
    higher_order.loop: record_loop,
    higher_order.while_loop: record_while_loop,
    **{function: functools.partial(record_recurrent, function) for function in GATES},
}

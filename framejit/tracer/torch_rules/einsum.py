"""The order in which `torch.einsum` contracts three or more tensors. Where opt_einsum is installed, that chooses it."""

from __future__ import annotations

import functools
import itertools
import json
import sys

from framejit.guards.sources import Computed
from framejit.tracer import constants, scalars
from framejit.tracer.handlers import handles_named
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import iteration
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.tensors import shape_of
from framejit.variables import ScalarValue, TensorValue, Value


@functools.lru_cache(1024)
def _order(equation: str, strategy: str, ranks: tuple[int, ...], *sizes: int) -> str:
    """As text, so that one guard checks it."""
    remaining = iter(sizes)
    shapes = [tuple(itertools.islice(remaining, rank)) for rank in ranks]
    return json.dumps(sys.modules["opt_einsum"].contract_path(equation, *shapes, shapes=True, optimize=strategy)[0])


@handles_named("opt_einsum.contract", "contract_path")
def _contract_path(tx: Tracer, equation: Value, /, *operands: Value, optimize: Value) -> Value | None:
    """torch reads only the first of the two results."""
    tensors = [operand for operand in operands if isinstance(operand, TensorValue)]
    if is_users(tx.frame.location.filename) or len(tensors) < len(operands):
        return None
    shapes = [iteration.unpack(tx, shape_of(tx, tensor)) for tensor in tensors]
    sizes = [size for shape in shapes for size in shape]
    if any(isinstance(size, ScalarValue) and size.depends_on_data for size in sizes):
        return None
    fixed = (constants.unwrap(tx, equation), constants.unwrap(tx, optimize), tuple(map(len, shapes)))
    order = constants.attempt(tx, _order, *fixed, *map(scalars.hint_of, sizes))
    if any(isinstance(size, ScalarValue) for size in sizes):
        sources = (
            scalars.source_of(tx, size) if isinstance(size, ScalarValue) else scalars.hint_of(size) for size in sizes
        )
        constants.unwrap(tx, tx.read(Computed(_order, *fixed, *sources, template="the order of an einsum"), order))
    return constants.wrap(tx, (json.loads(order), None))

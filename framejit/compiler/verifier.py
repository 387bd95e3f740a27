"""Checks a finished kernel against the rules of the loop IR, so that a fault in a pass never reaches machine code."""

from __future__ import annotations

import torch

from framejit.compiler.index import Size, Var, atoms
from framejit.compiler.ir import Kernel, Mode, Store
from framejit.compiler.ops import COMPARISONS, OPERATIONS, IllTyped, Scalar
from framejit.support.dtypes import DTYPES, FLOATS, HALVES


def verify(kernel: Kernel) -> None:
    declared = {*kernel.parallel, *kernel.reduced, *kernel.sizes}
    indices = kernel.indices + [variable.size for variable in kernel.parallel + kernel.reduced]
    used = [atom for index in indices for atom in atoms(index) if isinstance(atom, (Var, Size))]
    faults = [
        *(f"value {value}" for value in kernel.values if not _is_well_typed(value, kernel)),
        *(f"store to a{store.target.position}" for store in kernel.stores if not _is_sound(store, kernel)),
        *(f"check of {check}" for check in kernel.checks if check.dtype != torch.bool),
        *(f"undeclared {atom}" for atom in used if atom not in declared),
    ]
    if faults:
        raise IllTyped(f"bad {faults[0]} in\n{kernel.text}")


def _is_well_typed(value: Scalar, kernel: Kernel) -> bool:
    op, dtype, dtypes = value.op, value.dtype, [arg.dtype for arg in value.args]
    if op in OPERATIONS:
        count, allowed = OPERATIONS[op]
        result = torch.bool if op in COMPARISONS else dtypes[0]
        return dtypes == dtypes[:1] * count and dtypes[0] in allowed and dtype == result
    match op:
        case "constant" | "parameter":
            return dtype in DTYPES
        case "scalar":
            return dtype == torch.float64 and value.detail in kernel.scalars
        case "index" | "nonnegative":
            return dtype == (torch.int64 if op == "index" else torch.bool)
        case "load":
            return value.detail in kernel.arguments and dtype == value.detail.dtype and dtypes in ([], [torch.bool])
        case "where":
            return dtypes == [torch.bool, dtype, dtype]
        case "cast":
            return HALVES.isdisjoint((dtype, dtypes[0])) or torch.float32 in (dtype, dtypes[0])
        case "bitcast":
            return dtype.itemsize == dtypes[0].itemsize
        case "reduce" | "scan":
            has_dims = bool(kernel.reduced) if op == "reduce" else len(kernel.reduced) == 1
            return has_dims and dtypes == [dtype] and dtype in OPERATIONS[value.detail][1]
    return False


def _is_sound(store: Store, kernel: Kernel) -> bool:
    if store.target not in kernel.arguments or store.value.dtype != store.target.dtype:
        return False
    reloaded = [value for value in kernel.values if value.op == "load" and value.detail == store.target]
    if any(kernel.reduced or value.index != store.address for value in reloaded):
        return False
    addressed = kernel.variables_of(store.address)
    if store.mode is Mode.COLUMN_SUM:
        return store.value.dtype in FLOATS and addressed.isdisjoint(kernel.parallel)
    once_per_row = store.mode is Mode.SET and addressed.isdisjoint(kernel.reduced)
    return not once_per_row or kernel.variables[store.value].isdisjoint(kernel.reduced)

"""The dtypes that kernels are generated for.

A new storage format is a member of `HALVES`, its conversions in `compiler/cpu/elements.py`, and a name in
`compiler/gpu/spelling.py`.
"""

from __future__ import annotations

import torch

HALVES = frozenset({torch.float16, torch.bfloat16})  # only stored: they are computed in float32
FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOLS = frozenset({torch.bool})
NUMBERS = FLOATS | INTEGERS
DTYPES = HALVES | NUMBERS | BOOLS
COMPLEX = frozenset({torch.complex64, torch.complex128})  # kernels see these as pairs of floats
FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})  # on the CPU, kernels only cast from these
REALS = FLOATS | HALVES
QUANTISED = frozenset(item for name, item in vars(torch).items() if name.startswith(("qint", "quint")))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

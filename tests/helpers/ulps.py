"""Measures the error of the generated elementary functions, in units of the last place."""

import math

import numpy as np
import torch

from framejit.compiler.cpu import powers, vector_math
from framejit.compiler.cpu.builder import I64
from framejit.compiler.cpu.elements import held_type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.target import current_target
from tests.helpers.bare_kernel import load_kernel


def _from_c_library(function):
    """NumPy has no wider version of these, so for float64 the reference has its own error of up to an ulp."""
    return lambda x: np.array([function(number) for number in x.astype(np.float64).tolist()])


def _sigmoid(x):
    # Eager's formula gives zero once exp(-x) overflows.
    return 1 / (1 + np.exp(-x))


# name: (reference, the most ulps that docs/numerics.md allows)
UNARY = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2),
    "log10": (np.log10, 2),
    "log1p": (np.log1p, 2),
    "sigmoid": (_sigmoid, 3),
    "erf": (_from_c_library(math.erf), 7),
    "erfc": (_from_c_library(math.erfc), 7),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan": (np.arctan, 2),
    "sinh": (np.sinh, 4),
    "cosh": (np.cosh, 4),
    "tanh": (np.tanh, 3),
    "asinh": (np.arcsinh, 3),
    "acosh": (np.arccosh, 3),
    "atanh": (np.arctanh, 3),
}
BINARY = {"power": (np.power, 1), "atan2": (np.arctan2, 3), "fmod": (np.fmod, 0)}

_SPECIAL = [0.0, 0.5, 1.0, 2.0, 3.0, 10.0, 1000.0, 1e-40, 1e-310, 88.7, 89.4, 709.7, 710.4, 1e30, math.inf, math.nan]


def samples(dtype, count, operands):
    """Special values in all combinations, then bit patterns of every size, then numbers of everyday sizes."""
    generator = torch.Generator().manual_seed(0)
    special = torch.tensor(_SPECIAL + [-x for x in _SPECIAL], dtype=torch.float64).to(dtype)
    columns = []
    for grid in torch.meshgrid(*[special] * operands, indexing="ij"):
        patterns = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
        scales = 10 ** (torch.rand(count, generator=generator) * 4 - 1.5)
        columns.append(
            torch.cat([grid.flatten(), patterns, torch.randn(count, dtype=dtype, generator=generator) * scales])
        )
    return columns


def _writer(name):
    if name == "sigmoid":  # as its lowering composes it
        return lambda x: 1 / (1 + vector_math.exp(-x))
    return getattr(vector_math, name, None) or getattr(powers, name)


def generated(name, dtype, operands, *constants):
    k = KernelFunction(current_target())
    type, size = held_type(dtype).of(k.target.lanes()), k.argument(0, I64)
    k.reserve(size)
    for index, mask in k.vector_steps(0, size, type.lanes):
        inputs = [k.load(k.argument(2 + position), type, index, mask) for position in range(operands)]
        inputs += [k.constant(number, type) for number in constants]
        k.store(_writer(name)(*inputs), k.argument(1), index, mask)
    kernel = load_kernel(k)

    def run(*inputs):
        result = torch.empty_like(inputs[0])
        kernel(result.numel(), result, *inputs)
        return result

    return run


def worst_error(name, result, inputs):
    """The largest error and its inputs. A wrong NaN, infinity or sign of zero counts as infinite."""
    result = result.numpy()
    wide = np.float64 if result.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = {**UNARY, **BINARY}[name][0](*(x.numpy().astype(wide) for x in inputs))
        nearest = exact.astype(result.dtype)
        error = np.abs(result - exact) / np.spacing(np.abs(nearest))
    error[(result == nearest) & np.isinf(nearest) | np.isnan(result) & np.isnan(nearest)] = 0
    if name == "sigmoid":
        error[nearest < np.finfo(result.dtype).tiny] = 0
    error[np.isnan(error) | (np.signbit(result) != np.signbit(nearest)) & ~np.isnan(nearest)] = np.inf
    position = int(error.argmax())
    return float(error[position]), [x[position].item() for x in inputs]

"""The lowerings that only the CPU has. Each turns an operator into a template, with loops around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from framejit.compiler.cpu import bags, halves, masks
from framejit.compiler.cpu.attention import lowering as attention
from framejit.compiler.cpu.attention import written_out
from framejit.compiler.cpu.convolution import lowering as convolution
from framejit.compiler.cpu.convolution import padding
from framejit.compiler.cpu.linalg import lowering as linalg
from framejit.compiler.cpu.matmul import lowering as matmul
from framejit.compiler.cpu.matmul import narrow_lowering
from framejit.compiler.cpu.sorting import lowering as sorting
from framejit.compiler.lowering.registry import overloads
from framejit.compiler.target import DeviceTarget

_BY_NAME: dict[str, Callable[..., Any]] = {
    "mm bmm mv dot": matmul.multiply,
    "addmm baddbmm addmv": matmul.multiply_add,
    "_grouped_mm": matmul.multiply_groups,
    "_int_mm": narrow_lowering.multiply_int8,
    "_weight_int8pack_mm": matmul.multiply_by_int8,
    "_weight_int4pack_mm_for_cpu": matmul.multiply_by_int4,
    "sort sort.stable": sorting.sort,
    "topk": sorting.topk,
    "_linalg_check_errors": linalg.check_errors,
    "_linalg_det": linalg.determinant,
    "_linalg_slogdet": linalg.log_determinant,
    "_linalg_solve_ex": linalg.solve,
    "cholesky_solve": linalg.cholesky_solve,
    "linalg_cholesky_ex": linalg.cholesky,
    "linalg_inv_ex": linalg.invert,
    "linalg_lu_solve": linalg.lu_solve,
    "linalg_solve_triangular": linalg.solve_triangular,
    "nonzero": masks.nonzero,
    "masked_select": masks.masked_select,
    "index.Tensor": masks.subscript,
    "index_put": masks.index_put,
    "masked_scatter": masks.masked_scatter,
    "_embedding_bag _embedding_bag_forward_only": bags.embedding_bag,
    "_embedding_bag_backward": bags.embedding_bag_backward,
    "convolution": convolution.convolution,
    "convolution_backward": convolution.convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": attention.flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.flash_attention_backward,
}
_LOWERINGS = {operator: lower for names, lower in _BY_NAME.items() for operator in overloads(names)}
_LOWERINGS[written_out.plain_attention] = written_out.lower
_SIZES = {operator: size for name, size in masks.SIZES_BY_NAME.items() for operator in overloads(name)}
TARGET = DeviceTarget(
    _LOWERINGS, [padding.absorb_padding, written_out.find_attention, halves.leave_to_aten], sizes=_SIZES
)

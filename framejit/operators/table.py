"""One record for each ATen operator that is known to be better than the defaults of `Facts`, or to need a correction.

A record covers every overload, and the in-place form: `add` stands for `add.Tensor`, `add.out` and `add_`. Composite
operators need none, since they are decomposed first. A name that this version of torch lacks does no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.operators.facts import Arguments, Cost, Facts
from framejit.support.nested import tensors_in
from framejit.torch_internals.tensors import is_from_data

aten = torch.ops.aten

RECORDS: dict[str, Facts] = {}

Infer = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]


def _record(names: str, facts: Facts, **changes: Any) -> None:
    for name in names.split():
        assert name not in RECORDS, f"{name} has two records"
        RECORDS[name] = facts._replace(**changes)


def _is_tensor(*names: str) -> Callable[[Arguments], bool]:
    return lambda arguments: any(isinstance(arguments(name), torch.Tensor) for name in names)


def _is_integral(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.dtype.is_floating_point or operand.dtype.is_complex)
    return isinstance(operand, int | torch.SymInt | torch.SymBool)


_TOTAL = Facts(fails=False)
_ON_DEVICE = Facts(fails=False, capturable=True)
_ELEMENTWISE = Facts(fails=False, capturable=True, same_on_gpu=True, cost=Cost.ELEMENTWISE)
_HEAVY = Facts(fails=False, cost=Cost.HEAVY)
_CHECKED = Facts()


# Views


def _select(infer: Infer, tensor: torch.Tensor, dim: int, index: Any) -> None:
    torch._check(index >= -tensor.shape[dim])
    torch._check(index < tensor.shape[dim])


def _squeeze(infer: Infer, tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """A size that depends on data keeps its dim, which is right unless it is 1."""
    dims = range(tensor.dim()) if dim is None or not tensor.dim() else [dim] if isinstance(dim, int) else dim
    for size in filter(is_from_data, (tensor.shape[at] for at in dims)):
        torch._check(size != 1)


def _fits_view(view: OpOverload, infer: Infer, base: torch.Tensor, src: Any, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("out", None)
    for given, wanted in zip(src.shape, infer(view, (base, *args), kwargs).shape, strict=True):
        torch._check(given == wanted)


_record(
    """
    _conj _fw_primal _make_dual _neg_view _reshape_alias alias as_strided detach diagonal expand lift_fresh permute
    resize resize_as slice slice_inverse t transpose unfold unsqueeze view view_as_complex view_as_real
    """,
    _ON_DEVICE,
)
_record("split split_with_sizes unbind", _ON_DEVICE, takes_zeros=True)
_record("_unsafe_view", _ON_DEVICE, is_view=True)
_record("unsafe_split unsafe_split_with_sizes", _ON_DEVICE, is_view=True, takes_zeros=True)
_record("select", _ON_DEVICE, fails=lambda arguments: is_from_data(arguments("index")), precondition=_select)
_record("squeeze", _ON_DEVICE, precondition=_squeeze)
_record("slice_scatter", _TOTAL, precondition=partial(_fits_view, aten.slice.Tensor))
_record("select_scatter", _TOTAL, precondition=partial(_fits_view, aten.select.int))
_record("diagonal_scatter", _TOTAL, precondition=partial(_fits_view, aten.diagonal.default))
_record("_new_zeros_with_same_feature_meta", _TOTAL, cost=Cost.FILL, reads_offset=True)
_record("as_strided_copy as_strided_scatter", _TOTAL, reads_offset=True)
_record("split_copy split_with_sizes_copy unbind_copy", _TOTAL, takes_zeros=True)
_record(
    """
    _conj_copy _neg_view_copy _reshape_alias_copy _reshape_copy alias_copy detach_copy diagonal_copy expand_copy lift
    lift_fresh_copy narrow_copy permute_copy select_copy slice_copy squeeze_copy t_copy transpose_copy unfold_copy
    unsqueeze_copy view_as_complex_copy view_as_real_copy view_copy
    diagonal_backward select_backward slice_backward unfold_backward
    """,
    _TOTAL,
)


# Elementwise


def _divides_integers(arguments: Arguments) -> bool:
    divisor = arguments("other")
    return not (type(divisor) is int and divisor != 0) and _is_integral(arguments("self")) and _is_integral(divisor)


def _converts_value(arguments: Arguments) -> bool:
    """The value is read as a number, which may not fit."""
    value = arguments("value")
    return isinstance(value, torch.Tensor) and value.dtype != arguments("self").dtype


def _converts_across_devices(arguments: Arguments) -> bool:
    return _converts_value(arguments) and arguments("value").device != arguments("self").device


def _slope_keeps_signs(infer: Infer, gradient: Any, x: Any, slope: Any, x_is_result: bool, **_: Any) -> None:
    """The backward of an in-place activation tells its two sides apart by the result's sign."""
    if x_is_result:
        torch._check(slope >= 0)


def _alpha_keeps_signs(infer: Infer, gradient: Any, alpha: Any, *rest: Any, **_: Any) -> None:
    *_scales, x_is_result, x = rest
    _slope_keeps_signs(infer, gradient, x, alpha, x_is_result)


def _factor_fits(infer: Infer, base: torch.Tensor, *tensors: Any, value: Any = 1, **_: Any) -> None:
    if isinstance(value, torch.SymFloat) and value.node.hint is not None and base.dtype != torch.float64:
        torch._check(value <= torch.finfo(torch.float32).max)
        torch._check(value >= torch.finfo(torch.float32).min)


def _factor_may_not_fit(arguments: Arguments) -> bool:
    """The recorder checks one that comes from data. Assumptions about an optimiser's many would be slow to solve."""
    value = arguments("value")
    return isinstance(value, torch.SymFloat) and value.node.hint is None and arguments("self").dtype != torch.float64


_record("addcdiv addcmul", _ELEMENTWISE, precondition=_factor_fits, fails=_factor_may_not_fit)
_record("leaky_relu_backward", _ELEMENTWISE, precondition=_slope_keeps_signs)
_record("elu_backward", _ELEMENTWISE, precondition=_alpha_keeps_signs)
_record(
    """
    abs add angle ceil clamp clamp_max clamp_min clone complex conj_physical _conj_physical copysign
    deg2rad floor fmax fmin frac frexp gcd heaviside hypot lcm ldexp lerp maximum minimum mul nan_to_num neg nextafter
    polar pow rad2deg reciprocal round rsqrt rsub sgn sign signbit sqrt sub trunc where
    eq ge gt le lt ne isinf isnan isneginf isposinf logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    __lshift__ __rshift__ __ilshift__ __irshift__
    acos acosh asin asinh atan atan2 atanh cos cosh sin sinc sinh tan tanh tanh_backward
    exp exp2 expm1 log log10 log1p log2 logaddexp logaddexp2 logit logit_backward xlogy
    digamma erf erfc erfinv i0 igamma igammac lgamma polygamma special_airy_ai special_bessel_j0 special_bessel_j1
    special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_entr special_erfcx
    special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1 special_i1e
    special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0
    special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
    special_spherical_bessel_j0 special_xlog1py special_zeta
    celu elu gelu gelu_backward hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu mish mish_backward
    native_dropout_backward relu sigmoid sigmoid_backward silu silu_backward softplus softplus_backward softshrink
    softshrink_backward threshold threshold_backward
    """,
    _ELEMENTWISE,
)
_record("floor_divide fmod remainder", _ELEMENTWISE, fails=_divides_integers)
_record("div", _ELEMENTWISE, fails=lambda arguments: bool(arguments("rounding_mode")) and _divides_integers(arguments))
_record(
    "masked_fill",
    _ELEMENTWISE,
    fails=_converts_value,
    capturable=lambda arguments: isinstance(arguments("value"), int | float),
)
_record("_to_copy", _ELEMENTWISE, capturable=False)  # it may copy to the host
_record("copy", _ON_DEVICE)
_record("fill", _TOTAL, fails=_converts_across_devices)
_record(
    """
    _add_relu _masked_scale _prelu_kernel _prelu_kernel_backward glu glu_backward glu_backward_jvp glu_jvp
    log_sigmoid_backward log_sigmoid_forward rrelu_with_noise_backward zero
    """,
    _TOTAL,
)


# Creation and random numbers

_record("full", _TOTAL, cost=Cost.FILL)
_record("empty_strided", _ON_DEVICE, cost=Cost.FILL)
_record("empty empty_like", _ON_DEVICE)
_record("arange range", _TOTAL, numbers_give_size=True)
_record("linspace logspace", _TOTAL, fails=_is_tensor("start", "end"))
_record(
    """
    _efficientzerotensor empty_permuted eye full_like new_empty new_empty_strided
    new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zeros zeros_like
    bartlett_window blackman_window hamming_window hann_window kaiser_window fft_fftfreq fft_rfftfreq
    """,
    _TOTAL,
)
_record("native_dropout rand rand_like randn randn_like", _ON_DEVICE)
_record("bernoulli", _ON_DEVICE, fails=lambda arguments: not isinstance(arguments("p"), int | float))
_record("normal normal_functional", _TOTAL, fails=_is_tensor("std"))
_record("randint_like", _TOTAL, fails=_is_tensor("high"))
_record(
    """
    _dirichlet_grad _fused_dropout _sample_dirichlet _standard_gamma _standard_gamma_grad cauchy exponential geometric
    log_normal randint random randperm rrelu_with_noise rrelu_with_noise_functional uniform
    """,
    _TOTAL,
)


# Reductions, sorting and movement


def _has_mask(arguments: Arguments) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments("indices")))


def _unique_runs(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """FakeTensor's rule miscounts a negative dim, and does not put the dim outermost in memory."""
    if dim is None:
        return aten.unique_consecutive(x, inverse, counts)
    values, *rest = aten.unique_consecutive(x.movedim(dim, 0), inverse, counts, 0)
    return values.movedim(0, dim), *rest


def _unique_slices(x: torch.Tensor, dim: int, *options: bool) -> Any:
    """FakeTensor's rule does not put the dim outermost in memory."""
    values, *rest = aten.unique_dim(x.movedim(dim, 0), 0, *options)
    return values.movedim(0, dim), *rest


_record("unique_consecutive", _TOTAL, empty_result=_unique_runs)
_record("unique_dim", _TOTAL, empty_result=_unique_slices)
_record("cat cumprod cumsum sort topk", _ON_DEVICE)
_record("std_mean var_mean", _TOTAL)
_record("searchsorted", _TOTAL, fails=_is_tensor("sorter"))
_record("index", _CHECKED, sized_by_data=_has_mask)
_record("_pack_padded_sequence _padded_dense_to_jagged_forward", _CHECKED, sized_by_data=True)
_record(
    """
    _aminmax _is_all_true _is_any_true all amax amin aminmax any argmax argmin count_nonzero dist linalg__powsum
    linalg_cross linalg_vector_norm logsumexp max mean min nansum norm prod renorm std sum trace var
    _cummax_helper _cummin_helper _logcumsumexp cummax cummin logcumsumexp
    _log_softmax _log_softmax_backward_data _masked_softmax _masked_softmax_backward _safe_softmax _softmax
    _softmax_backward_data
    _unique _unique2 bucketize isin kthvalue masked_select median mode nanmedian nonzero nonzero_static
    unique_dim_consecutive
    _chunk_cat _stack block_diag channel_shuffle col2im constant_pad_nd diag_embed flip im2col native_channel_shuffle
    pixel_shuffle pixel_unshuffle repeat roll rot90 stack tril triu
    reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward reflection_pad3d
    reflection_pad3d_backward replication_pad1d replication_pad1d_backward replication_pad2d replication_pad2d_backward
    replication_pad3d replication_pad3d_backward
    _cdist_backward _cdist_forward _euclidean_dist _pdist_backward _pdist_forward _fft_c2c _fft_c2r _fft_r2c
    """,
    _TOTAL,
)


# Products, convolutions, attention and recurrent layers

_record("addmm addmv baddbmm bmm convolution convolution_backward mm mv", _HEAVY, capturable=True)
_record("dot", _ON_DEVICE)
_record("_compute_linear_combination _trilinear addr vdot", _TOTAL)
_record(
    """
    _addmm_activation _int_mm _scaled_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm addbmm
    _conv_depthwise2d _convolution _slow_conv2d_backward _slow_conv2d_forward conv_depthwise3d conv_tbc
    cudnn_convolution cudnn_convolution_transpose mkldnn_convolution slow_conv3d_forward slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
    """,
    _HEAVY,
)
_record(
    """
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    """,
    _HEAVY,
    takes_zeros=True,
    # With dropout, the seed is on the host outside a capture, and on the GPU inside one.
    capturable=lambda arguments: not arguments("dropout_p"),
)
_record(
    """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward
    """,
    _HEAVY,
    takes_zeros=True,
)
_record(  # they take offsets into packed sequences
    "_cudnn_attention_forward _efficient_attention_forward _flash_attention_forward",
    _CHECKED,
    cost=Cost.HEAVY,
    takes_zeros=True,
)
_record("_native_multi_head_attention _transformer_encoder_layer_fwd", _HEAVY, chooses_attention=True)
_record("scaled_dot_product_attention", _HEAVY, chooses_attention=True)
_record("_fused_sdp_choice", _TOTAL, chooses_attention=True, draws=False)
_record("_transform_bias_rescale_qkv _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward_impl", _TOTAL)
_record("_thnn_fused_gru_cell _thnn_fused_lstm_cell", _TOTAL, takes_zeros=True)


# Other layers, and losses


def _empty_grid(theta: torch.Tensor, size: Sequence[Any], align_corners: bool) -> torch.Tensor:
    axes = len(size) - 2
    for given, wanted in zip(theta.shape, (size[0], axes, axes + 1), strict=True):
        torch._check(given == wanted)
    return theta.new_empty(size[0], *size[2:], axes)


_record("affine_grid_generator", _TOTAL, empty_result=_empty_grid)
_STATISTICS = ("running_mean", "running_var")
_record("cudnn_batch_norm native_batch_norm", _ON_DEVICE, takes_zeros=True, writes=_STATISTICS)
_record("batch_norm_update_stats miopen_batch_norm", _TOTAL, takes_zeros=True, writes=_STATISTICS)
_record("_fused_rms_norm native_layer_norm", _ON_DEVICE, takes_zeros=True)
_record(
    "_fused_rms_norm_backward cudnn_batch_norm_backward native_batch_norm_backward native_layer_norm_backward",
    _ON_DEVICE,
    takes_zeros=True,
)
_record(
    """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm_backward
    miopen_batch_norm_backward native_group_norm native_group_norm_backward _weight_norm_interface
    _weight_norm_interface_backward
    """,
    _TOTAL,
)
_record(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward max_pool2d_with_indices
    max_pool2d_with_indices_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_nearest2d
    upsample_nearest2d_backward
    """,
    _ON_DEVICE,
)
_record("embedding_dense_backward nll_loss_forward", _CHECKED, capturable=True)
_record(
    """
    _adaptive_avg_pool3d _adaptive_avg_pool3d_backward adaptive_max_pool2d adaptive_max_pool2d_backward
    adaptive_max_pool3d adaptive_max_pool3d_backward avg_pool3d avg_pool3d_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_nearest_exact1d _upsample_nearest_exact1d_backward _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d _upsample_nearest_exact3d_backward upsample_bicubic2d
    upsample_bicubic2d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest1d
    upsample_nearest1d_backward upsample_nearest3d upsample_nearest3d_backward upsample_trilinear3d
    upsample_trilinear3d_backward
    cudnn_affine_grid_generator cudnn_affine_grid_generator_backward cudnn_grid_sampler
    cudnn_grid_sampler_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss
    mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    """,
    _TOTAL,
)


# Linear algebra. Factorisations and solvers refuse some matrices, so they keep the defaults.

_record("linalg_eig", _CHECKED, checks_phase=True)
_HAS_VECTORS = _CHECKED._replace(checks_phase=lambda arguments: arguments("A").is_complex())
_record("_linalg_eigh", _HAS_VECTORS, vectors_flag=("compute_v", 0))
_record("_linalg_svd", _HAS_VECTORS, vectors_flag=("compute_uv", 1))


# Optimisers

_record(
    """
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale _fused_adagrad _fused_adam _fused_adamw _fused_sgd
    _foreach_abs _foreach_acos _foreach_add _foreach_asin _foreach_atan _foreach_ceil _foreach_clamp_max
    _foreach_clamp_min _foreach_clone _foreach_copy _foreach_cos _foreach_cosh _foreach_div _foreach_erf _foreach_erfc
    _foreach_exp _foreach_expm1 _foreach_floor _foreach_frac _foreach_lerp _foreach_lgamma _foreach_log _foreach_log10
    _foreach_log1p _foreach_log2 _foreach_max _foreach_maximum _foreach_minimum _foreach_mul _foreach_neg _foreach_norm
    _foreach_pow _foreach_powsum _foreach_reciprocal _foreach_round _foreach_rsqrt _foreach_sigmoid _foreach_sign
    _foreach_sin _foreach_sinh _foreach_sqrt _foreach_sub _foreach_tan _foreach_tanh _foreach_trunc _foreach_zero
    """,
    _TOTAL,
)
_record("_foreach_addcdiv _foreach_addcmul", _TOTAL, fails=_is_tensor("scalars"))


# Metadata, memory and the world outside

_record("_assert_tensor_metadata _local_scalar_dense is_same_size", _TOTAL)
_record("_has_same_storage_numel _lazy_clone _pin_memory is_pinned is_set_to set", _CHECKED, about_memory=True)
_record("_print from_file record_stream", _CHECKED, irreversible=True)


# On a GPU


def _amend(names: str, **changes: Any) -> None:
    RECORDS.update({name: RECORDS.get(name, _CHECKED)._replace(**changes) for name in names.split()})


_amend("add div mul rsub sub", takes_cpu_scalar=True)
_amend("addmm amax amin bmm cat embedding mean mm nll_loss_forward sum _log_softmax _softmax", same_on_gpu=True)
# With half precision, only the GPU gives its statistics in float32.
_amend("native_layer_norm", same_on_gpu=lambda arguments: arguments("input").dtype.itemsize > 2)

# Linear maps

_amend(
    "_to_copy cat clone cumsum div flip gather index index_select masked_select mean neg roll sum", linear_in=((0,),)
)
_amend("bmm mm mul mv", linear_in=((0,), (1,)))
_amend("add select_scatter slice_scatter sub", linear_in=((0, 1),))
_amend("index_put masked_fill", linear_in=((0, 2),))
_amend("where", linear_in=((1, 2),))

# What holds for every operator of another namespace. A custom operator need not declare that it draws.
CUSTOM = Facts(draws=True)
NAMESPACES = {
    "_c10d_functional": Facts(),
    "c10d": Facts(irreversible=True),
    "framejit_held": Facts(),
    "prim": Facts(),
    "prims": Facts(),
    "profiler": Facts(irreversible=True),
}

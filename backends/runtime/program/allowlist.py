"""The ATen operators that a file may call: those that only compute on their arguments.

Left out on purpose: whatever touches files or prints (`from_file`, `save`, `_print`), rebinds
or resizes storage (`set_`, `resize_`, `_reshape_alias`), indexes with no bounds check
(`_unsafe_index`, `segment_reduce`), reaches autograd or a process-wide cache, or makes a tensor
that is not dense. An operator that a later torch adds is refused until it is listed here.
"""

from __future__ import annotations

_POINTWISE = """
    __and__ __lshift__ __or__ __rshift__ __xor__ _conj _conj_physical _neg_view _prelu_kernel
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan
    arctan2 arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex
    conj conj_physical copysign cos cosh deg2rad digamma div divide elu eq erf erfc erfinv exp
    exp2 expm1 fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask
    fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask fix float_power
    floor floor_divide fmax fmin fmod frac frexp gcd ge gelu glu greater greater_equal gt
    hardshrink hardsigmoid hardswish hardtanh heaviside hypot i0 igamma igammac imag isclose
    isfinite isinf isnan isneginf isposinf isreal lcm ldexp le leaky_relu lerp less less_equal
    lgamma log log10 log1p log2 log_sigmoid log_sigmoid_forward logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mul multiply
    mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma positive pow prelu
    rad2deg real reciprocal relu relu6 remainder resolve_conj resolve_neg round rsqrt rsub selu
    sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink sqrt square sub subtract tan
    tanh threshold true_divide trunc where xlogy
"""

_REDUCTIONS = """
    _log_softmax _safe_softmax _softmax _unique _unique2 all allclose amax amin aminmax any argmax
    argmin argsort bincount bucketize corrcoef count_nonzero cov cummax cummin cumprod cumsum
    cumulative_trapezoid diff dist equal gradient histc histogram histogramdd isin kthvalue
    log_softmax logcumsumexp logsumexp max mean median min mode msort nanmean nanmedian
    nanquantile nansum norm norm_except_dim prod quantile renorm searchsorted softmax sort std
    std_mean sum sum_to_size topk trace trapezoid trapz unique_consecutive unique_dim var var_mean
"""

_SHAPES = """
    _to_copy _unsafe_view adjoint alias alias_copy as_strided as_strided_copy as_strided_scatter
    atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cartesian_prod cat
    chalf channel_shuffle chunk clone col2im column_stack combinations concat concatenate
    constant_pad_nd contiguous copy detach detach_copy diag diag_embed diagflat diagonal
    diagonal_copy diagonal_scatter dsplit dstack expand expand_as expand_copy flatten flip fliplr
    flipud hsplit hstack im2col lift_fresh lift_fresh_copy mH mT matrix_H meshgrid moveaxis
    movedim narrow narrow_copy native_channel_shuffle numpy_T pad pad_sequence permute
    permute_copy pixel_shuffle pixel_unshuffle ravel reflection_pad1d reflection_pad2d
    reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d reshape reshape_as roll rot90 row_stack select select_copy select_scatter
    slice slice_copy slice_scatter split split_copy split_with_sizes split_with_sizes_copy squeeze
    squeeze_copy stack swapaxes swapdims t t_copy tensor_split tile to transpose transpose_copy
    tril triu type_as unbind unbind_copy unflatten unfold unfold_copy unsafe_chunk unsafe_split
    unsafe_split_with_sizes unsqueeze unsqueeze_copy view view_as view_as_complex
    view_as_complex_copy view_as_real view_as_real_copy view_copy vsplit vstack
"""

_INDEXING = """
    _embedding_bag _embedding_bag_forward_only argwhere embedding embedding_bag embedding_renorm
    gather index index_add index_copy index_fill index_put index_reduce index_select
    masked_scatter masked_select nonzero nonzero_numpy nonzero_static one_hot put scatter
    scatter_add scatter_reduce take take_along_dim
"""

_FACTORIES = """
    alpha_dropout arange bartlett_window bernoulli binomial blackman_window cauchy dropout empty
    empty_like empty_permuted empty_strided exponential eye feature_alpha_dropout feature_dropout
    fill fill_diagonal full full_like geometric hamming_window hann_window kaiser_window linspace
    log_normal logspace multinomial native_dropout new_empty new_empty_strided new_full new_ones
    new_zeros normal normal_functional ones ones_like poisson rand rand_like randint randint_like
    randn randn_like random randperm rrelu rrelu_with_noise_functional scalar_tensor tril_indices
    triu_indices uniform vander zero zeros zeros_like
"""

_PRODUCTS = """
    _addmm_activation _cdist_forward _euclidean_dist _fft_c2c _fft_c2r _fft_r2c _grouped_mm _int_mm
    _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd
    _pdist_forward _scaled_mm _trilinear addbmm addmm addmv addr baddbmm bilinear bmm cdist
    chain_matmul cholesky cholesky_inverse cholesky_solve cosine_similarity cross det dot einsum
    geqrf ger inner inverse istft kron linear logdet lu_solve lu_unpack matmul matrix_exp
    matrix_power mm mv orgqr ormqr outer pairwise_distance pdist pinverse qr slogdet stft svd
    tensordot triangular_solve vdot
"""

_LAYERS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update
    _batch_norm_with_update_functional _convolution _fused_rms_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _native_multi_head_attention _scaled_dot_product_attention_math
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _transformer_encoder_layer_fwd _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm
    _weight_norm_interface adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool1d
    avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution cudnn_batch_norm fractional_max_pool2d
    fractional_max_pool3d grid_sampler grid_sampler_2d grid_sampler_3d group_norm gru gru_cell
    instance_norm layer_norm lstm lstm_cell max_pool1d max_pool1d_with_indices max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d
    native_batch_norm native_group_norm native_layer_norm rms_norm rnn_relu rnn_relu_cell
    rnn_tanh rnn_tanh_cell scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""

_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
    cross_entropy_loss ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d
    nll_loss2d_forward nll_loss_forward nll_loss_nd poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss
"""

_SCALARS = """
    _assert_async _assert_scalar _local_scalar_dense is_nonzero item sym_constrain_range
    sym_constrain_range_for_size sym_numel sym_size
"""

_FAMILIES = {
    "fft": """
        fft fft2 fftfreq fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2
        ihfftn irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn
    """,
    "linalg": """
        cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh
        householder_product inv inv_ex lstsq lu lu_factor lu_factor_ex lu_solve matmul matrix_exp
        matrix_norm matrix_power matrix_rank multi_dot norm pinv qr slogdet solve solve_ex
        solve_triangular svd svdvals tensorinv tensorsolve vander vecdot vector_norm
    """,
    "special": """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t
        chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc
        erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln hermite_polynomial_h
        hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log1p
        log_ndtr log_softmax logit logsumexp modified_bessel_i0 modified_bessel_i1
        modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma psi round
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
        shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
        shifted_chebyshev_polynomial_w sinc softmax spherical_bessel_j0 xlog1py xlogy zeta
    """,
}

_GROUPS = (
    *(_POINTWISE, _REDUCTIONS, _SHAPES, _INDEXING, _FACTORIES),
    *(_PRODUCTS, _LAYERS, _LOSSES, _SCALARS),
)

NAMES = frozenset(name for group in _GROUPS for name in group.split()) | {
    f"{family}_{name}" for family, names in _FAMILIES.items() for name in names.split()
}


def allows(name: str) -> bool:
    """Whether a file may call `aten::name`. An operator's in-place form goes with it."""
    return name in NAMES or name.removesuffix("_") in NAMES

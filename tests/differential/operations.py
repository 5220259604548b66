"""The operations that programs are made of, as templates of torch.

`{0}`, `{1}` and `{2}` are tensors; in a reduction, DIM is one dim, DIMS several and KEEP a bool.
This table is written from torch's manual, and knows nothing of the generator's own.
"""

from typing import NamedTuple


class Operation(NamedTuple):
    """A template, and what it may be given.

    Attributes:
        scalar: Its last operand may be a Python number.
        divides: Between integers, its last operand must be neither 0 nor -1.
        condition: Its first operand is bool.
    """

    template: str
    discontinuous: bool = False
    scalar: bool = False
    divides: bool = False
    condition: bool = False

    @property
    def arity(self):
        return sum(f"{{{number}}}" in self.template for number in range(3))


def _each(form, names, **traits):
    return [Operation(form.replace("NAME", name), **traits) for name in names.split()]


def _all(*templates, **traits):
    return [Operation(template, **traits) for template in templates]


# What models are mostly made of. Random programs draw on these more often than on the rest.
COMMON_UNARY = [
    *_each("{0}.NAME()", "abs exp neg relu sigmoid sqrt square tanh"),
    *_each("F.NAME({0})", "gelu silu"),
]
UNARY = [
    *COMMON_UNARY,
    *_each("{0}.NAME()", "acos acosh asin asinh atan atanh cos cosh sin sinh tan erf erfc"),
    *_each("{0}.NAME()", "exp2 expm1 log log10 log1p log2 reciprocal rsqrt clone bitwise_not"),
    *_each("F.NAME({0})", "elu selu hardsigmoid hardswish hardtanh relu6 leaky_relu"),
    *_each("F.NAME({0})", "softplus"),
    Operation("F.logsigmoid({0}.contiguous())"),  # On the CPU, its result always is.
    *_each("{0} ** NAME", "0 1 2 3 5 0.5 -0.5 -1 -2 1.7"),
    *_each("NAME ** {0}", "2 0.3"),
    *_all(
        "F.gelu({0}, approximate='tanh')",
        "F.softplus({0}, 2.0, 1.2)",
        "F.leaky_relu({0}, 0.3)",
        "F.hardtanh({0}, 0.8, 1.2)",
        "torch.special.entr({0})",
        "{0}.clamp(0.8, 1.2)",
        "{0}.clamp(-1, 2)",
        "{0}.clamp(2, 1)",
        "{0} + torch.ones_like({0})",
        "{0} * torch.full_like({0}, 2.7)",
        "{0} - torch.zeros_like({0})",
        "{0} + {0}.new_full((), 3) * {0}.new_ones(()) - {0}.new_zeros(())",
    ),
    *_each(
        "{0}.NAME()",
        "ceil floor round trunc sign sgn isnan isinf isfinite logical_not nan_to_num",
        discontinuous=True,
    ),
    Operation("{0}.nan_to_num(0.3, 7, -2.5)", discontinuous=True),
]

COMMON_BINARY = _each("{0} NAME {1}", "+ - * /", scalar=True)
BINARY = [
    *COMMON_BINARY,
    *_each("{1} NAME {0}", "- /", scalar=True),
    *_each("{0} NAME {1}", "& | ^", scalar=True),
    *_each("{0}.NAME({1})", "bitwise_and bitwise_or bitwise_xor", scalar=True),
    *_each("{0}.NAME({1})", "clamp_min clamp_max xlogy", scalar=True),
    *_each("torch.NAME({0}, {1})", "maximum minimum max min atan2 logaddexp pow"),
    *_all("{0}.add({1}, alpha=3)", "{0}.sub({1}, alpha=0.3)", scalar=True),
    *_all("{0}.lerp({1}, 0.3)", "{0}.type_as({1})", "{0}.clamp(max={1})"),
    *_all(
        "F.kl_div({0}, {1}, reduction='none')",
        "F.kl_div({0}, {1}, reduction='none', log_target=True)",
    ),
    *_each("{0} NAME {1}", "< <= > >= == !=", scalar=True, discontinuous=True),
    *_each("{0}.logical_NAME({1})", "and or xor", discontinuous=True),
    *_all(
        "{0} // {1}",
        "{0} % {1}",
        "{0}.fmod({1})",
        "{0}.div({1}, rounding_mode='floor')",
        "{0}.div({1}, rounding_mode='trunc')",
        scalar=True,
        divides=True,
        discontinuous=True,
    ),
]

SELECTIONS = _all(
    "torch.where({0}, {1}, {2})", "{1}.masked_fill({0}, {2})", scalar=True, condition=True
)
TERNARY = _all(
    "{0}.addcmul({1}, {2}, value=2)",
    "{0}.addcdiv({1}, {2}, value=0.3)",
    "{0}.lerp({1}, {2})",
    "{0}.clamp({1}, {2})",
)

# Each changes `{0}`, and gives it back.
UPDATES = [
    *_each("{0}.NAME_({1})", "add sub mul div clamp_min", scalar=True),
    *_each("{0}.NAME_()", "neg relu sigmoid zero"),
    *_all("{0}.copy_({1})", "{0}.addcmul_({1}, {1})"),
    Operation("{0}.fill_({1})", scalar=True),
    Operation("{0}.masked_fill_({0} > 0.3, {1})", scalar=True, discontinuous=True),
]

# Each changes what autograd sees. `fuse` leaves those of the second list to torch.
DETACHING = _all(
    "{0}.detach()",
    "{0}.clone().detach_()",
    "{0}.data",
    "{0} * (2 if {0}.requires_grad else 3)",
)
CUSTOM_GRADIENTS = _all("StraightThrough.apply({0})", "hooked({0})")

COMMON_REDUCTIONS = [
    *_each("{0}.NAME(DIMS, KEEP)", "sum mean"),
    Operation("{0}.amax(DIMS, KEEP)", discontinuous=True),
]
REDUCTIONS = [
    *COMMON_REDUCTIONS,
    *_each("{0}.NAME(DIMS, keepdim=KEEP)", "logsumexp var std"),
    *_each("{0}.NAME(DIMS, KEEP, dtype=float32)", "sum mean"),
    *_each("torch.var_mean({0}, DIMS, correction=0, keepdim=KEEP)[NAME]", "0 1"),
    *_each("torch.std_mean({0}, DIMS, correction=0, keepdim=KEEP)[NAME]", "0 1"),
    *_each("torch.linalg.vector_norm({0}, NAME, DIMS, KEEP)", "1 2 3"),
    *_each("torch.linalg.vector_norm({0}, NAME, DIMS, KEEP)", "inf -inf", discontinuous=True),
    Operation("torch.linalg.vector_norm({0}.detach(), 0, DIMS, KEEP)", discontinuous=True),
    *_all("{0}.norm(2, DIMS, KEEP)", "{0}.prod(DIM, KEEP)"),
    *_each("{0}.NAME(DIMS, KEEP)", "amin any all", discontinuous=True),
    *_each("{0}.NAME(DIM, KEEP)", "argmax argmin", discontinuous=True),
    *_each("{0}.max(DIM, KEEP)[NAME]", "0 1", discontinuous=True),
    *_each("{0}.min(DIM, KEEP)[NAME]", "0 1", discontinuous=True),
    *_each("{0}.detach().aminmax(dim=DIM, keepdim=KEEP)[NAME]", "0 1", discontinuous=True),
    Operation("{0}.detach().topk(min(2, {0}.size(DIM)), DIM)[0]", discontinuous=True),
    Operation("{0}.count_nonzero(DIMS)", discontinuous=True),
]
TOTALS = [*_each("{0}.NAME()", "sum mean"), *_each("{0}.NAME()", "max min", discontinuous=True)]

# These keep the shape. A template with no DIM works on the last dim.
ROW_WISE = [
    *_each("{0}.NAME(DIM)", "softmax log_softmax"),
    *_all(
        "{0}.softmax(DIM, dtype=float32)",
        "F.layer_norm({0}, {0}.shape[-1:])",
        "F.rms_norm({0}, {0}.shape[-1:], eps=1e-6)",
        "F.layer_norm({0}, {0}.shape[-1:], (w := {0}[(0,) * ({0}.dim() - 1)]), w)",
        "F.normalize({0}, dim=DIM)",
    ),
    *_all(
        "({0}.amax(DIM, True) - {0}).sqrt()",
        "({0} - {0}.amax(DIM, True)).exp()",
        "{0} == {0}.amin(DIM, True)",
        discontinuous=True,
    ),
]
SCANS = [
    *_each("{0}.NAME(DIM)", "cumsum cumprod logcumsumexp"),
    *_each("{0}.cummax(DIM)[NAME]", "0 1", discontinuous=True),
    *_each("{0}.cummin(DIM)[NAME]", "0 1", discontinuous=True),
]

COMMON_SCALARS = ("2", "3", "-1", "0", "1", "0.5", "0.3", "0.2", "1.2", "-2.5")
SCALARS = (*COMMON_SCALARS, "True", "300", "2**40", "-0.0", "1e-8", "-1e9", "inf", "-inf", "nan")
DIVISORS = ("2", "3", "-3", "7", "0.2", "-2.5", "True")


def over(template, dims, keep=False):
    """A reduction's template, for these dims."""
    text = template.replace("DIMS", str(list(dims))).replace("DIM", str(dims[-1]))
    return text.replace("KEEP", str(keep))


def takes_several_dims(operation):
    return "DIMS" in operation.template

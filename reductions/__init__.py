"""torch's reductions as generated Triton kernels: the same answers, at memory speed.

On an NVIDIA GPU each call runs our kernels. Anywhere else it runs torch's own operations, and
`explain` says which and why.

>>> import torch
>>> from truefold import reductions
>>> reductions.argmax(torch.tensor([[1, 5, 5, 0]]), dim=-1)
tensor([1])
"""

from truefold.kernelgen.errors import NotFusable
from truefold.reductions.define_api import Defined, define
from truefold.reductions.fusion import fuse
from truefold.reductions.inspection import Explanation, explain, precompile
from truefold.reductions.laws import check_laws
from truefold.reductions.losses.cross_entropy import cross_entropy, cross_entropy_
from truefold.reductions.losses.head.functional import linear_cross_entropy, linear_log_probs
from truefold.reductions.operations import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    prod,
    softmax,
    std,
    std_mean,
    sum,
    var,
    var_mean,
    vector_norm,
)
from truefold.reductions.override import Enabled, disable, enable
from truefold.reductions.scans.functional import cummax, cummin, cumprod, cumsum, logcumsumexp
from truefold.reductions.selection.functional import sample, topk

__all__ = [
    "Defined",
    "Enabled",
    "Explanation",
    "NotFusable",
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "check_laws",
    "count_nonzero",
    "cross_entropy",
    "cross_entropy_",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "define",
    "disable",
    "enable",
    "explain",
    "fuse",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "max",
    "mean",
    "min",
    "precompile",
    "prod",
    "sample",
    "softmax",
    "std",
    "std_mean",
    "sum",
    "topk",
    "var",
    "var_mean",
    "vector_norm",
]

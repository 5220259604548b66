"""One call for each kind of reduction, schedule and type, as the rule itself would plan it."""

import functools
from typing import NamedTuple

import torch

from tests.reductions.checks import assert_equal, check_against_torch, on_kernel, tricky
from tests.reductions.examples import top2
from truefold import compat, reductions

# For each regime: the schedule that it must reach, then a shape and a dim that reach it.
REGIMES = {
    "unrolled": ("unrolled", (3, 1000), 0),
    "persistent": ("persistent", (300, 96), 1),
    "looped": ("looped", (1100, 20001), 1),
    "split": ("split", (2, 1 << 19), 1),
    "column": ("column", (20000, 48), 0),
}
MORE_REGIMES = {
    "tiny rows": ("persistent", (5000, 8), 1),
    "ragged rows": ("persistent", (50, 1001), 1),
    "one wide row": ("persistent", (2048,), 0),
    "one small split row": ("split", (70_000,), 0),
    "short columns": ("column", (5, 21, 64, 1024), 1),
    "odd short rows": ("looped", (700, 13), 1),
    "narrow columns": ("column", (40, 300, 3), 1),
    "odd columns": ("column", (9, 70, 51), 1),
}

# For each kind of fold: an operation that makes it, and the types that it takes.
KINDS = {
    "argmax": "number",
    "min": "any",
    "amax": "any",
    "sum": "any",
    "prod": "any",
    "any": "any",
    "count_nonzero": "any",
    "vector_norm": "float",
    "var_mean": "float",
    "logsumexp": "float",
    "softmax": "float",
    "top2": "number",
}
DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool)


class Specimen(NamedTuple):
    kind: str
    regime: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.kind}-{self.regime}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def geometry(self):
        if self.is_narrow and self.regime == "looped":
            return "looped", (50, 301), 1
        return {**REGIMES, **MORE_REGIMES}[self.regime]

    @property
    def is_narrow(self):
        """A combine with no `tl.reduce` takes narrow blocks, so the rule differs."""
        return self.kind in ("prod", "top2") and not compat.features().tl_reduce

    @property
    def function(self):
        function = top2 if self.kind == "top2" else getattr(reductions, self.kind)
        return functools.partial(function, dim=self.geometry[2])

    @property
    def meta(self):
        return torch.empty(self.geometry[1], dtype=self.dtype, device="meta")

    @property
    def schedule(self):
        if (self.kind, self.regime) == ("softmax", "odd short rows"):
            return "persistent"
        return None if self.is_narrow and self.regime not in REGIMES else self.geometry[0]

    def check(self):
        """Runs it on the GPU, on values that tie, with NaN and infinities in some rows."""
        _, shape, dim = self.geometry
        x = tricky(self.kind, shape, dim, self.dtype, "cuda")
        if self.kind == "top2":
            expected = x.double().topk(2, dim).values.to(x.dtype).unbind(dim)
            assert_equal(on_kernel(top2, x, dim, schedule=self.schedule), expected)
        else:
            check_against_torch(self.kind, x, dim=dim, schedule=self.schedule)


def takes(kind, dtype):
    inputs = KINDS[kind]
    return (
        dtype.is_floating_point or inputs == "any" or (inputs == "number" and dtype != torch.bool)
    )


def composites(device):
    """Calls of the generator's other features: dependent folds, gathers and serial folds."""
    x, centroids = (torch.randn(rows, 24, device=device) for rows in (500, 40))
    logits, target = torch.randn(50, 50257, device=device), torch.arange(50, device=device)
    norm = reductions.fuse(lambda x, w: torch.layer_norm(x.tanh(), [24], w, w))
    nearest = reductions.fuse(lambda x, c: (x[:, None] - c).square().sum(-1).amin(-1))
    across = reductions.fuse(lambda x: x.t().softmax(0))
    return {
        "layer_norm": (norm, (x, centroids[0])),
        "transposed_short": (across, (x,)),
        "transposed_long": (across, (logits,)),
        "nearest": (nearest, (x, centroids)),
        "cross_entropy": (reductions.cross_entropy, (logits, target)),
    }


def every_specimen():
    return [
        Specimen(kind, regime, dtype)
        for kind in KINDS
        for regime in (*REGIMES, *MORE_REGIMES)
        for dtype in (DTYPES if regime in REGIMES else DTYPES[:2])
        if takes(kind, dtype)
    ]

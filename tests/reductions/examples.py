"""Reductions that a user might define."""

import torch

from truefold import reductions


def _merge_top2(a, b):
    return torch.maximum(a[0], b[0]), torch.maximum(torch.minimum(a[0], b[0]), a[1].maximum(b[1]))


def _merge_moments(a, b):
    count = a[0] + b[0]
    share, gap = b[0] / count.clamp(min=1), b[1] - a[1]
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


top2 = reductions.define(
    "top2",
    identity=(-torch.inf, -torch.inf),
    lift=lambda x, index: (x, -torch.inf),
    combine=_merge_top2,
)

welford = reductions.define(
    "welford",
    identity=(0.0, 0.0, 0.0),
    lift=lambda x, index: (1.0, x, 0.0),
    combine=_merge_moments,
    finalize=lambda state: state[2] / (state[0] - 1),
)

last_positive = reductions.define(
    "last positive",
    identity=(False, -1),
    lift=lambda x, index: (x > 0, torch.where(x > 0, index, -1)),
    combine=lambda a, b: (a[0] | b[0], torch.maximum(a[1], b[1])),
)

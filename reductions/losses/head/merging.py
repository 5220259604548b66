"""The statistics of whole rows of logits, from those of their parts."""

from __future__ import annotations

import math

import torch

from truefold.reductions.losses.head.executors import Named


def merged(parts: Named) -> Named:
    """Each of `parts` is [parts, tokens, 1]. A part that is masked whole has a log-sum of -inf."""
    shifts = parts["shift"].where(parts["log_sum"] != -math.inf, -math.inf)
    shift = shifts.amax(0)
    log_sums = (shifts - shift).where(shifts != -math.inf, -math.inf) + parts["log_sum"]
    found = {"shift": shift, "log_sum": log_sums.logsumexp(0)}
    if "entropy" in parts:
        shares = (log_sums - found["log_sum"]).exp()
        within = (shares * parts["entropy"]).where(shares != 0, 0)
        found["entropy"] = (within + torch.special.entr(shares)).sum(0)
    return {name: found[name] if name in found else each.sum(0) for name, each in parts.items()}

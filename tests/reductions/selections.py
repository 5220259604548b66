"""Calls that reach each kernel of top-k and sampling, and what they must give."""

import math

import torch

from tests.reductions.checks import assert_equal, on_kernel
from truefold import reductions

# For each way through the family: a shape, k and a dim that take it, and its kernels with a scan.
TOP_K = {
    "router": ((37, 64), 8, 1, 1),
    "threshold": ((5, 301), 50, 1, 2),
    "groups": ((2, 8300), 3, 1, 3),
    "groups and threshold": ((9001,), 20, 0, 4),
    "columns": ((2, 40, 5), 4, 1, 1),
    "long columns": ((8200, 4), 2, 0, 3),
}
FILTERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}


def tied(shape, dtype, device, seed=0):
    """Values that tie often, with both zeros, both NaNs, and the type's extremes."""
    generator = torch.Generator().manual_seed(seed)
    x = (torch.randn(shape, generator=generator, dtype=torch.float64) * 30).round()
    if dtype.is_floating_point:
        x, special = (x / 7).to(dtype), [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]
    else:
        x, special = x.long().to(dtype), [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    places = torch.randint(x.numel(), (2, len(special)), generator=generator)
    x.view(-1)[places] = torch.tensor(special, dtype=dtype)
    return x.to(device)


def stable_top(x, k, dim=-1, largest=True):
    indices = x.detach().cpu().sort(dim=dim, descending=largest, stable=True).indices
    indices = indices.narrow(dim, 0, k).to(x.device)
    return torch.return_types.topk((x.gather(dim, indices), indices))


def check_topk(x, k, dim=-1, largest=True):
    found = on_kernel(reductions.topk, x, k, dim, largest, schedule="top_k")
    expected = stable_top(x, k, dim, largest)
    assert_equal(found, expected)
    zeros = expected[0] == 0
    assert_equal(found.values[zeros].signbit(), expected[0][zeros].signbit())


def probabilities(row, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """One row's distribution, by the definitions, a distinct logit at a time."""
    row = row.cpu().double()
    p = (row / temperature).softmax(0)
    if top_k:
        p = p * (row >= row.topk(min(top_k, len(row))).values[-1])
    if top_p is not None and top_p < 1:
        values, which = row.unique(return_inverse=True)
        masses = torch.zeros_like(values).index_add(0, which, p / p.sum())
        likelier = masses.flip(0).cumsum(0).flip(0) - masses
        p = p * ((likelier[which] < top_p) | (row == row.max()))
    p = p * (p >= (min_p or 0) * p.max())
    return p / p.sum()


def assert_drawn_from(tokens, p):
    """No token outside `p`, and a chi-squared test that a true sample fails once in 10,000."""
    counts = torch.bincount(tokens.cpu().flatten(), minlength=len(p)).double()
    assert not counts[p == 0].any()
    # Tokens in order of probability, in up to 20 bins that each expect about 10 draws or more.
    p, order = p.sort()
    many = min(20, tokens.numel() // 10)
    bins = ((p.cumsum(0) - p / 2) * many).long().clamp(max=many - 1)
    seen, expected = (torch.bincount(bins, each) for each in (counts[order], p * tokens.numel()))
    seen, expected = seen[expected > 0], expected[expected > 0]
    statistic = ((seen - expected) ** 2 / expected).sum()
    freedom = torch.tensor(max(len(seen) - 1, 1), dtype=torch.float64)
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-4, (seen, expected)


def specimens(device):
    """For each name: a function, its arguments, and its keywords."""
    found = {
        f"{name}, {dtype}": (reductions.topk, (tied(shape, dtype, device), k, dim), {})
        for name, (shape, k, dim, _) in TOP_K.items()
        for dtype in (torch.bfloat16, torch.float32, torch.int64)
    }
    logits = torch.randn(50257, generator=torch.Generator().manual_seed(0)).bfloat16() * 2
    for name, settings in {"sample": {}, "sample, filtered": FILTERS}.items():
        found[name] = (reductions.sample, (logits.to(device).expand(4000, -1),), settings)
    return found

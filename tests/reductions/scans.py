"""What the tests of scans share: tiles for small tensors, data, and calls at full size."""

import functools
from typing import NamedTuple

import torch

from tests.reductions.checks import assert_as_accurate, assert_equal, on_kernel, tensors_of
from truefold import reductions
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.plan import make_plan
from truefold.kernelgen.tiling import scan_tiles
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two, row_block, vector_width
from truefold.reductions.inspection import kernels_of
from truefold.reductions.scans import gradients

NAMES = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")

# h[t] = a[t] * h[t - 1] + b[t]. Its combine is not commutative.
recurrence = reductions.define(
    "recurrence",
    identity=(1.0, 0.0),
    lift=lambda ab, index: ab,
    combine=lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
    finalize=lambda state: state[1],
)


def recurrence_by_loop(a, b, dim, reverse=False):
    a, b = torch.broadcast_tensors(a, b)
    order, h, found = slice(None, None, -1 if reverse else 1), 0, []
    for factor, term in zip(a.unbind(dim)[order], b.unbind(dim)[order], strict=True):
        found.append(h := factor * h + term)
    return torch.stack(found[order], dim)


# For each way to walk a row: the lanes, the elements in each, and the splits.
TILES = {
    "whole": (None, 1, 1),
    "looped": (8, 1, 1),
    "split": (4, 1, 10),
    "threads": (1, 8, 1),
    "runs": (4, 2, 3),
}


def tiled(name):
    """Forces a tile so small that a row of 40 takes several steps, and several splits."""
    lanes, unroll, splits = TILES[name]

    def heuristic(layout, work, processors):
        split = splits > 1 and layout.length > lanes * unroll
        width, across = lanes or power_of_two(layout.length, 2), layout.across_rows(layout.leader)
        vector = vector_width(layout, across, (4,)) if unroll == 1 else 1
        tile = Tile(row_block(layout, 8), width, unroll, 1, vector, across, bool(lanes), split)
        return tile, splits if split else 1

    return scan_tiles.using(heuristic)


def streaming(peel):
    """Forces a loop that loads a step ahead. With `peel`, it walks the aligned middle of a row."""

    def heuristic(layout, work, processors):
        if peel:
            return Tile(1, 16, 1, 1, 4, looped=True, peel=peel, prefetch=True), 1
        across = layout.across_rows(layout.leader)
        return Tile(row_block(layout, 8), 4, 2, 1, 1, across, looped=True, prefetch=True), 1

    return scan_tiles.using(heuristic)


def looking_back(lanes):
    """Forces splits of `lanes` elements, in windows of 32."""

    def heuristic(layout, work, processors):
        tile = Tile(1, lanes, 1, 1, vector_width(layout, False, (2,)), split=True)
        return tile, ceil_div(layout.length, lanes)

    return scan_tiles.using(heuristic)


def data(name, shape, dtype, device, seed=0):
    """Values that tie for the extrema, and that keep a long product in range."""
    x = torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
    if dtype is torch.bool:
        return x > (-2 if name in ("cumprod", "cummin") else 1)
    if not dtype.is_floating_point:
        return (x * 3).abs().to(dtype) | 1
    if name == "cumprod":
        return ((x / max(shape, default=1) ** 0.5).exp() * x.sign()).to(dtype)
    return ((x * 2).round() if name in ("cummax", "cummin") else x).to(dtype)


def check(name, x, dim, schedule=None, **kwargs):
    """Integers and extrema must equal torch's, and the rest be as accurate."""
    ours = on_kernel(getattr(reductions, name), x, dim, schedule=schedule, **kwargs)
    assert all(each.is_contiguous() for each in tensors_of(ours))
    # On the CPU, since torch's GPU kernels take seconds on a long column.
    ours, x = (
        type(ours)([t.cpu() for t in ours]) if isinstance(ours, tuple) else ours.cpu(),
        x.cpu(),
    )
    theirs = getattr(torch, name)(x, dim, **kwargs)
    assert type(ours) is type(theirs)
    if name in ("cummax", "cummin") or not theirs.is_floating_point():
        assert_equal(ours, theirs)
    else:
        # torch's CPU kernels accumulate in float64, so the error allowed is that of a random walk.
        exact = getattr(torch, name)(x.to(theirs.dtype).double(), dim)
        walk = (x.shape[dim] if x.dim() else 1) ** 0.5 if theirs.element_size() > 2 else 0
        # In float64, `exact` is itself such a walk, and a serial one.
        steps = 2 if name == "cumprod" or theirs.dtype is torch.float64 else 0.2
        assert_as_accurate(ours, theirs, exact, ulps=4 + walk * steps)
    return ours


# For each tile of the rule: its schedule, then a shape and a dim that reach it.
REGIMES = {
    "tiny rows": ("persistent_scan", (5000, 16), 1),
    "odd rows": ("persistent_scan", (700, 101), 1),
    "many rows": ("looped_scan", (2200, 1200), 1),
    "some odd rows": ("looped_scan", (600, 5001), 1),
    "few rows": ("looped_scan", (120, 20000), 1),
    "few odd rows": ("looped_scan", (110, 20001), 1),
    "one row": ("look_back_scan", (3_000_000,), 0),
    "three odd rows": ("look_back_scan", (3, 100_001), 1),
    "short columns": ("column_scan", (9, 21, 1024), 1),
    "columns": ("column_scan", (1000, 4096), 0),
    "tall columns": ("column_scan", (3, 700, 4096), 1),
    "long odd columns": ("split_scan", (9000, 131), 0),
    "long columns": ("split_scan", (50000, 48), 0),
    "narrow columns": ("split_scan", (70000, 3), 0),
}


class Specimen(NamedTuple):
    name: str
    regime: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.name}-{self.regime}-{str(self.dtype).removeprefix('torch.')}"

    def kernels(self):
        """Those of the forward pass, and of the backward pass if there is one."""
        _, shape, dim = REGIMES[self.regime]
        x = torch.empty(shape, dtype=self.dtype, device="meta")
        if self.name == "recurrence":
            return kernels_of(recurrence.scan, (x, x), dim)
        found = kernels_of(getattr(reductions, self.name), x, dim)
        if self.dtype is torch.float32:
            saved = {"cumsum": [], "cumprod": [x], "logcumsumexp": [x, x]}.get(
                self.name, [x.long()]
            )
            specs = list(map(TensorSpec.of, [x, *saved]))
            backward = make_plan(gradients.describe(self.name, (dim,), self.dtype, specs))
            found += tuple(launch.source for launch in backward.launches)
        return found

    def check(self, schedule=None):
        """Runs it on the GPU, and in float32 its gradient too."""
        _, shape, dim = REGIMES[self.regime]
        x = data(self.name, shape, self.dtype, "cuda")
        if self.name == "recurrence":
            # With factors of 1 and -1 there is a closed form, which the wrong order would miss.
            a = torch.where(x > -1, 1, -1).to(x.dtype)
            b = (x.flip(dim) * 2).round()
            signs = a.cpu().double().cumprod(dim)
            expected = signs * (signs * b.cpu()).cumsum(dim)
            assert reductions.explain(recurrence.scan, (a, b), dim).route == "gpu"
            assert_equal(recurrence.scan((a, b), dim).cpu(), expected.to(x.dtype))
            return
        if self.name == "cumprod" and self.dtype is torch.float32:
            # Products close to 1 round down more often than up. These factors cancel in pairs.
            logs = data("cumsum", shape, self.dtype, "cuda", seed=2) / 4
            x = x * (logs - logs.roll(1, dim)).exp()
        check(self.name, x, dim, schedule)
        if self.dtype is torch.float32:
            grad = data("cumsum", shape, self.dtype, "cuda", seed=1)
            ours = gradient(functools.partial(getattr(reductions, self.name), dim=dim), x, grad)
            exact = gradient(
                functools.partial(getattr(torch, self.name), dim=dim),
                *(t.cpu().double() for t in (x, grad)),
            )
            torch.testing.assert_close(
                ours.cpu().double(), exact, rtol=0, atol=2e-3 * exact.abs().max().item()
            )


def gradient(function, x, grad):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(tensors_of(function(x))[0], x, grad)[0]


def every_specimen():
    """Each kind of state on each tile, in types that take turns."""
    others = {
        "cumsum": (torch.bfloat16, torch.bool, torch.float64),
        "cumprod": (torch.int64, torch.float64),
        "cummax": (torch.bfloat16, torch.int64),
        "logcumsumexp": (torch.bfloat16, torch.float64),
        "recurrence": (torch.bfloat16,),
    }
    return [
        Specimen(name, regime, dtype)
        for name, dtypes in others.items()
        for number, regime in enumerate(REGIMES)
        for dtype in (torch.float32, dtypes[number % len(dtypes)])
    ]


def a_few_specimens():
    """One for each tile, in operations and types that take turns."""
    on_tiles = [[each for each in every_specimen() if each.regime == name] for name in REGIMES]
    return [some[3 * number % len(some)] for number, some in enumerate(on_tiles)]

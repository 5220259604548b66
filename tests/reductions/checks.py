"""Calls that are sure to reach a kernel, and comparisons with torch."""

import torch

from truefold import reductions

SCHEDULES = ("unrolled", "persistent", "looped", "split", "column")


def in_torch(name):
    return torch.linalg.vector_norm if name == "vector_norm" else getattr(torch, name)


def on_kernel(function, *args, schedule=None, **kwargs):
    """The result of a call that must take a kernel, of `schedule` if one is named."""
    explanation = reductions.explain(function, *args, **kwargs)
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    assert explanation.route == ("gpu" if device.type == "cuda" else "interpreter"), explanation
    assert schedule in (None, explanation.schedule), explanation
    return function(*args, **kwargs)


def tensors_of(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def assert_equal(ours, theirs):
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0, equal_nan=True)


def assert_as_accurate(ours, theirs, exact, ulps=4, scale=0.0):
    """No further from `exact` than twice torch's error, or a few ulps of the result or `scale`."""
    for mine, other, truth in zip(*map(tensors_of, (ours, theirs, exact)), strict=True):
        assert (mine.dtype, mine.shape) == (other.dtype, other.shape)
        if not mine.is_floating_point():
            assert_equal(mine, other)
            continue
        rounded = truth.to(mine.dtype)
        finite = rounded.isfinite()
        assert_equal(mine[~finite], rounded[~finite])
        if finite.any():
            truth, info = truth[finite], torch.finfo(mine.dtype)
            their_error = (other[finite].double() - truth).abs().nan_to_num(0, 0).max()
            slack = ulps * info.eps * truth.abs().max().clamp(min=max(scale, info.tiny))
            error = (mine[finite].double() - truth).abs().max()
            assert error <= max(2 * their_error, slack), (error, their_error, slack)


EXACT = ("argmax", "argmin", "max", "min", "amax", "amin", "aminmax", "any", "all", "count_nonzero")


def check_against_torch(name, x, *args, schedule=None, **kwargs):
    """Indices and extrema must equal torch's, and the rest be as accurate."""
    ours = on_kernel(getattr(reductions, name), x, *args, schedule=schedule, **kwargs)
    theirs = in_torch(name)(x, *args, **kwargs)
    assert type(ours) is type(theirs)
    if name in EXACT or not tensors_of(theirs)[0].is_floating_point():
        assert_equal(ours, theirs)
        if name in ("max", "min") and x.is_floating_point() and not isinstance(ours, torch.Tensor):
            zeros = theirs.values == 0
            assert_equal(ours.values[zeros].signbit(), theirs.values[zeros].signbit())
        return ours
    wide = x.to(kwargs.pop("dtype", None) or x.dtype).double()
    # Where the result is a small difference of its terms, an ulp is one of theirs.
    cancels = name in ("sum", "mean", "var_mean", "std_mean", "logsumexp", "log_softmax")
    scale = wide.nan_to_num(0, 0, 0).abs().max().item() if cancels else 0.0
    if name == "sum":  # Its partial sums grow as the root of their length.
        scale *= max(1, (x.numel() / ours.numel()) ** 0.5 / 4)
    assert_as_accurate(ours, theirs, in_torch(name)(wide, *args, **kwargs), scale=scale)
    return ours


def tricky(name, shape, dim, dtype, device, seed=0):
    """Values from a few, so that they tie, with NaN, infinities and zeros where `name` allows."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(values):
        picks = torch.randint(len(values), shape, generator=generator, device=device)
        return torch.tensor(values, dtype=dtype, device=device)[picks]

    if dtype is torch.bool:
        x = draw([False] * 3 + [True])
    elif name == "prod":
        x = draw([1, 1, 1, -1] if dtype.is_signed else [1, 1, 3])
    elif not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        edges = [info.min, info.max - 1, info.max] if name in EXACT else [info.max >> 24]
        x = draw([0, 1, 2, *edges])
    elif name in EXACT:
        x = draw([-1.5, -0.0, 0.0] if seed % 2 else [-1.5, -0.0, 0.0, 0.1, 2])
    else:
        x = torch.randn(shape, generator=generator, device=device, dtype=torch.float64).to(dtype)
    if dim is None or not x.numel() or x.dim() < 2:
        return x
    rows = x.movedim(dim, -1)
    rows = rows[(0,) * (rows.dim() - 2)]
    if name in EXACT:
        rows[:1] = 0
    if dtype.is_floating_point and name != "top2" and len(rows) > 4:
        rows[1, len(rows[1]) // 2 :: 3] = torch.nan
        if not name.startswith(("var", "std")):
            rows[2], rows[3, -1] = -torch.inf, torch.inf
    return x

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

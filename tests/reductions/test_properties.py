"""Generated kernels against torch, over shapes, strides, dims, types, ties and NaN."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.depth import examples
from tests.reductions.checks import SCHEDULES, check_against_torch, tricky
from truefold.kernelgen.tiling import forcing

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EVERY = [*FLOATS, *INTEGERS, torch.bool]

# For each family: its operations, the types that they take, and whether over several dims.
FAMILIES = {
    "indices": (["argmax", "argmin"], FLOATS + INTEGERS, False),
    "extrema": (["max", "min", "aminmax"], EVERY, False),
    "bounds": (["amax", "amin", "any", "all", "count_nonzero"], EVERY, True),
    "sums": (["sum"], EVERY, True),
    "products": (["prod"], EVERY, False),
    "moments": (["mean", "var", "std", "var_mean", "std_mean", "vector_norm"], FLOATS, True),
    "exponentials": (["logsumexp", "softmax", "log_softmax"], FLOATS, False),
}


@st.composite
def views(draw, name, dtype, device):
    """A tensor that is sliced, unaligned, transposed and expanded, each now and then."""
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=0, max_size=2))
    sizes.insert(draw(st.integers(0, len(sizes))), draw(st.sampled_from([2, 5, 8, 12, 33, 40])))
    cuts = [draw(st.sampled_from([(0, 1)] * 3 + [(1, 1), (4, 1), (0, 2)])) for _ in sizes]
    whole = [start + size * step for size, (start, step) in zip(sizes, cuts, strict=True)]
    x = tricky(name, whole, -1, dtype, device, seed=draw(st.integers(0, 9)))
    x = x[tuple(slice(start, None, step) for start, step in cuts)]
    if draw(st.integers(0, 4)) == 0:
        x = x[..., None].expand(*sizes, 2)
    return x.permute(draw(st.permutations(range(x.dim()))))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=examples(brief=8, deep=60))
@given(data=st.data())
def test_kernels_agree_with_torch(kernel_device, form, family, data):
    names, dtypes, many_dims = FAMILIES[family]
    name = data.draw(st.sampled_from(names))
    x = data.draw(views(name, data.draw(st.sampled_from(dtypes)), kernel_device))
    dims = st.integers(-x.dim(), x.dim() - 1)
    if many_dims:
        dims |= st.lists(st.integers(0, x.dim() - 1), min_size=1, unique=True)
    options = {"dim": data.draw(dims if family == "exponentials" else dims | st.none())}
    if options["dim"] is None:
        options = {}
    elif "softmax" not in name and name != "count_nonzero":
        options["keepdim"] = data.draw(st.booleans())
    if name.startswith(("var", "std")):
        options["correction"] = data.draw(st.sampled_from([0, 0.5]))
    if name == "vector_norm":
        options["ord"] = data.draw(st.sampled_from([2, 1, 0, 3, torch.inf, -torch.inf]))
    forced = data.draw(st.sampled_from([None, *SCHEDULES]))
    with forcing.forced(forced) if forced else contextlib.nullcontext():
        check_against_torch(name, x, **options)

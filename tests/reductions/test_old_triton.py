"""Every kind of reduction, schedule and type at full size, by mask-and-sum.

tools/old_triton.py runs this file with the binaries of the real Triton 2.0.0.
"""

import pytest
import torch

from tests.reductions import heads, scans, selections, specimens
from tests.reductions.checks import on_kernel
from truefold import compat

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def mask_and_sum():
    with compat.override(tl_reduce=False):
        yield


@pytest.mark.parametrize("specimen", specimens.every_specimen(), ids=str)
def test_specimen(specimen):
    specimen.check()


@pytest.mark.parametrize("name", specimens.composites("meta"))
def test_composite(name):
    function, args = specimens.composites("cuda")[name]
    expected = getattr(function, "__wrapped__", torch.nn.functional.cross_entropy)(*args)
    torch.testing.assert_close(on_kernel(function, *args), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", heads.specimens("meta"))
def test_head(name):
    ours, theirs, args, options = heads.specimens("cuda")[name]
    results = on_kernel(ours, *args, **options), theirs(*args, **options)
    for found, expected in zip(*(heads.gradients(each, args[:2]) for each in results), strict=True):
        assert (found.float() - expected.float()).norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("name", selections.specimens("meta"))
def test_selection(name):
    function, args, options = selections.specimens("cuda")[name]
    if name.startswith("sample"):
        tokens = on_kernel(
            function, *args, generator=torch.Generator("cuda").manual_seed(0), **options
        )
        selections.assert_drawn_from(tokens, selections.probabilities(args[0][0], **options))
    else:
        selections.check_topk(*args)


@pytest.mark.parametrize("specimen", scans.a_few_specimens(), ids=str)
def test_scan(specimen):
    specimen.check()

import pytest

from truefold import compat


@pytest.fixture(params=["tl_reduce", "mask_and_sum"])
def form(request):
    """Runs a test in each way of folding a block."""
    if request.param == "tl_reduce" and not compat.features().tl_reduce:
        pytest.skip("this Triton has no tl.reduce")
    with compat.override(tl_reduce=request.param == "tl_reduce"):
        yield request.param

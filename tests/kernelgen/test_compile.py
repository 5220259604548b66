"""Every Triton compiles every operation, and every kind of load and store, with no GPU."""

import pytest

from tests.kernelgen import sources
from truefold import compat
from truefold.compat import compiler


@pytest.mark.skipif(not compat.features().triton, reason="needs a Triton")
@pytest.mark.parametrize("name", sources.COMPUTATIONS)
def test_it_compiles(name):
    binaries = compiler.compile_kernels(sources.kernels(name), "sm_80")
    assert binaries and all(each.cubin.startswith(b"\x7fELF") for each in binaries)

"""A leg runs what it names. With a broken Triton, its kernel tests would all skip and pass."""

import os

import pytest
from packaging.version import Version

from tests.integration.checkout import pins_of
from truefold import compat

LEG = os.environ.get("TRUEFOLD_LEG")


@pytest.mark.skipif(not LEG, reason="this is no leg of the matrix")
def test_the_leg_has_its_torch_and_a_working_triton():
    flags, pins = compat.features(), pins_of(LEG)
    assert flags.torch_version.base_version == pins["torch"]
    assert (flags.triton_version and flags.triton_version.base_version) == pins.get("triton")
    assert flags.triton == ("triton" in pins), flags.triton_problem
    assert flags.interpreter == (Version(pins.get("triton", "0")) >= Version("3.2"))

"""Settings and fixtures that every test shares. torch is imported only when asked for."""

import os

import hypothesis
import pytest

from tests.harness.depth import examples

hypothesis.settings.register_profile(
    "truefold",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=examples(brief=25, deep=100),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("truefold")

if "TEST_TMPDIR" in os.environ:
    # Bazel runs a test on each core, and gives it no home.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("HOME", os.environ["TEST_TMPDIR"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def interpreter(monkeypatch):
    """Sends CPU tensors to Triton's interpreter for one test."""
    from truefold import compat

    if not compat.features().interpreter:
        pytest.skip("this Triton has no usable interpreter")
    # Imported before the variable is set, Triton stays a compiler for torch's own use.
    import triton  # noqa: F401

    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def kernel_device(request):
    """The device on which kernels run: the GPU, or else the CPU under the interpreter."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    request.getfixturevalue("interpreter")
    return torch.device("cpu")


@pytest.fixture(params=["tl_reduce", "mask_and_sum"])
def form(request):
    """Runs a test in each way of folding a block."""
    from truefold import compat

    if request.param == "tl_reduce" and not compat.features().tl_reduce:
        pytest.skip("this Triton has no tl.reduce")
    with compat.override(tl_reduce=request.param == "tl_reduce"):
        yield request.param

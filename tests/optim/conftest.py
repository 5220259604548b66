"""The routes that a test of the optimizer runs on."""

from typing import NamedTuple

import pytest
import torch

from truefold import compat, optim


class Route(NamedTuple):
    name: str
    device: torch.device

    def check(self, optimizer):
        """Fails unless the last step took this route alone."""
        assert {part.route for part in optim.explain(optimizer)} == {self.name}


@pytest.fixture
def kernel(kernel_device):
    """Our kernels: on the GPU if there is one, and else in the interpreter."""
    return Route("gpu" if kernel_device.type == "cuda" else "interpreter", kernel_device)


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return Route("aten", torch.device("cpu"))


@pytest.fixture
def gpu_without_triton():
    with compat.override(triton=False):
        yield Route("aten", torch.device("cuda", torch.cuda.current_device()))


@pytest.fixture(params=["kernel", "cpu", pytest.param("gpu_without_triton", marks=pytest.mark.gpu)])
def route(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

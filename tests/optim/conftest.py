"""The routes that a test of the optimizer runs on."""

from typing import NamedTuple

import pytest
import torch

from tests.harness.depth import DEEP, examples
from truefold import compat, optim
from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.aten_step import step as aten_step


class Route(NamedTuple):
    name: str
    device: torch.device

    @property
    def long_run(self):
        """A thousand steps, or as many as the interpreter has time for."""
        return examples(brief=40, deep=100) if self.name == "interpreter" else 1000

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
def accelerator(monkeypatch):
    """Our code for a device that has no kernel and must not be waited for. The CPU can act one."""
    # torch's fused step on a GPU is less exact than these tests ask, and has a test of its own.
    monkeypatch.setattr(internals, "HAS_FUSED_ADAM", False)
    monkeypatch.setattr(aten_step, "is_host", lambda device: False)
    with compat.override(triton=False):
        yield Route("aten", torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))


@pytest.fixture(params=["kernel", "cpu", *["accelerator"] * (DEEP or torch.cuda.is_available())])
def route(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

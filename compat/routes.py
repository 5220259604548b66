"""Where a device's work runs: our kernels on the GPU, the interpreter, or torch's operations."""

from __future__ import annotations

import functools
import os
from typing import Literal, NamedTuple

import torch

from truefold.compat import compiler, driver, launcher, targets
from truefold.compat.flags import features
from truefold.compat.kernel import Kernel, KernelSource, capability

RouteName = Literal["gpu", "interpreter", "aten"]


class Route(NamedTuple):
    """A route, and why it is the one taken."""

    name: RouteName
    reason: str


def interpreting() -> bool:
    """Whether $TRITON_INTERPRET asks for CPU tensors to run kernels."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def choose(device: torch.device) -> Route:
    """The route of tensors on `device`, under the flags in force."""
    if device.type not in ("cpu", "cuda"):
        return Route("aten", f"there are no kernels for {device.type} tensors")
    if device.type == "cpu" and not interpreting():
        return Route("aten", "the tensor is on the CPU, and TRITON_INTERPRET is not 1")
    flags = features()
    if flags.triton_problem:
        return Route("aten", flags.triton_problem)
    if device.type == "cpu":
        if not flags.interpreter:
            return Route("aten", f"Triton {flags.triton_version}'s interpreter is unusable or off")
        return Route("interpreter", "the tensor is on the CPU, and TRITON_INTERPRET is 1")
    if torch.version.hip:
        return Route("aten", "there are no kernels for AMD GPUs")
    arch = launcher.device_arch(_index(device))
    if problem := _card_problem(arch, flags.fingerprint):
        return Route("aten", problem)
    return Route("gpu", f"the tensor is on an {arch} GPU, with Triton {flags.triton_version}")


def load(source: KernelSource, device: torch.device) -> Kernel:
    """`source`, ready to launch on `device`, whose route must not be "aten".

    Raises:
        compiler.CompileError: The kernel does not compile.
    """
    index = _index(device) if device.type == "cuda" else None
    return _load(source, index, features().fingerprint)


@functools.cache
def _card_problem(arch: str, fingerprint: str) -> str | None:
    """Why no kernel of this Triton can run on an `arch` card under this driver, or None."""
    if capability(arch) < capability(targets.OLDEST_ARCH):
        return f"the GPU is {arch}, and the kernels need {targets.OLDEST_ARCH} or later"
    triton = f"Triton {features().triton_version}"
    try:
        binary = compiler.trial(arch)
    except compiler.CompileError:
        return None  # The card is not the cause, so each kernel reports it as an error.
    if binary is None:
        return f"{triton} cannot compile for this {arch} GPU; a later Triton may"
    try:
        problem = targets.obstacle(binary, arch, driver.version())
    except driver.DriverError as error:
        return str(error)
    return problem and f"{triton}'s kernels are {problem}"


@functools.lru_cache(maxsize=4096)
def _load(source: KernelSource, gpu: int | None, fingerprint: str) -> Kernel:
    if gpu is None:
        from truefold.compat import interpreter  # It imports Triton.

        return interpreter.InterpretedKernel(source)
    return launcher.CudaKernel(compiler.compile_kernel(source, launcher.device_arch(gpu)), gpu)


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index

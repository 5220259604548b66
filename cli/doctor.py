"""`truefold doctor`: what is installed, and the route that each library takes with it."""

from __future__ import annotations

import argparse
import dataclasses
import platform
from typing import Any

import torch

from truefold import compat
from truefold.backends.runtime.backend import BACKENDS, instantiate, obstacle
from truefold.cli import display
from truefold.cli.version import own_version
from truefold.compat import launcher, routes, versions
from truefold.compat.torch_internals.calls import aten_calls
from truefold.compat.torch_internals.graphs import export


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any]:
    with progress.stage("examining Triton"):
        features = compat.features()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    chosen = {str(device): routes.choose(device) for device in (torch.device("cpu"), *gpus)}
    kernels = {device: f"{route.name} ({route.reason})" for device, route in chosen.items()}
    flags = {k: v for k, v in dataclasses.asdict(features).items() if isinstance(v, bool)}
    return {
        "versions": {
            "truefold": own_version(),
            "python": platform.python_version(),
            "torch": str(features.torch_version),
            "triton": features.triton_version and str(features.triton_version),
            "cuda": torch.version.cuda,
        },
        "warnings": versions.untested(features.torch_version, features.triton_version),
        "flags": flags,
        "gpus": [_gpu(device) for device in gpus],
        "routes": {
            "reductions": kernels,
            "optim": kernels,
            "backends": {name: _backend(name) for name in BACKENDS.names()},
            "lowering": _lowering(features),
        },
    }


def _gpu(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device)
    arch = launcher.device_arch(device.index)
    return {"name": card.name, "arch": arch, "memory_bytes": card.total_memory}


def _backend(name: str) -> str:
    try:
        aten_calls.require_runtime()
        cls = BACKENDS.get(name)
        kinds = cls.device_types or ("cpu",)
        obstacles = {kind: obstacle(instantiate(cls, torch.device(kind))) for kind in kinds}
    except Exception as error:  # A broken third-party backend is a finding, and not a failure.
        return f"unavailable ({display.one_line(error)})"
    if usable := [kind for kind, why in obstacles.items() if why is None]:
        return f"runs on {', '.join(usable)}"
    return f"unavailable ({obstacles[kinds[0]]})"


def _lowering(features: compat.Features) -> str:
    try:
        export.require_export()
    except RuntimeError as error:
        return f"unavailable ({error})"
    if features.triton_problem:
        return f"available, but not to triton ({features.triton_problem})"
    return "available"

"""Runs the main example: with this Python if it has what that needs, or else with a new one."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from environments import BASES, InstallError, base_python

ROOT = Path(__file__).resolve().parent.parent
# Each module that the example imports, and its distribution.
_NEEDS = {
    "absl": "absl-py",
    "numpy": "numpy",
    "packaging": "packaging",
    "safetensors": "safetensors",
    "tqdm": "tqdm",
}


def has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return "GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


def can_run_here() -> bool:
    modules = [*_NEEDS, "torch"]
    return sys.version_info >= (3, 10) and all(map(importlib.util.find_spec, modules))


def can_run_kernels_here() -> bool:
    query = "import torch, triton; raise SystemExit(not torch.version.cuda)"
    return subprocess.run([sys.executable, "-c", query], capture_output=True).returncode == 0


def choose_python() -> Path:
    gpu, runs_here = has_nvidia_gpu(), can_run_here()
    if runs_here and (not gpu or can_run_kernels_here()):
        return Path(sys.executable)
    # torch 2.11 and Triton 3.6 are the pair that is tested on a GPU.
    name, base = ("demo_gpu", "torch2_11") if gpu else ("demo_cpu", "torch2_13")
    pins = [each for each in BASES[base]["install"] if each.startswith(("torch==", "triton=="))]
    try:
        return base_python(name, [*pins, *_NEEDS.values()])
    except InstallError as error:
        if not runs_here:
            raise SystemExit(str(error)) from None
        print(f"{error}\nGoing on with {sys.executable}, which runs no kernel.", file=sys.stderr)
        return Path(sys.executable)


if __name__ == "__main__":
    python = choose_python()
    path = [str(ROOT / "tools" / "site"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    # By path, so that an `examples` folder in the working directory cannot stand in for ours.
    example = ROOT / "examples" / "language_model.py"
    os.execve(python, [str(python), str(example), *sys.argv[1:]], env)

"""Times a new process up to a model's first result.

Run as a script, it is that process: `backends_start.py LOADER FILE INPUT DEVICE`.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch


def measure(
    loader: str, file: Path, inputs: Path, device: str, runs: int, env: dict[str, str] | None = None
) -> dict[str, float]:
    """The medians of what the process reports.

    `seconds` count from `import torch` done, and `whole_seconds` from the process's start.
    `load_bytes` is the peak while loading, and `checksum` shows that the answers agree.
    """
    command = [sys.executable, "-m", "bench.backends_start", loader, file, inputs, device]
    results = []
    for _ in range(runs):
        started = time.time()
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {})
        )
        if done.returncode:
            raise RuntimeError(f"{loader} failed on {file}:\n{done.stderr[-2000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        results.append(result | {"whole_seconds": result.pop("ended") - started})
    return {key: statistics.median(each[key] for each in results) for key in results[0]}


def _load(loader: str, file: str) -> Any:
    if loader == "truefold":
        from truefold.backends import runtime

        return runtime.load(file)
    if loader == "compile":
        from bench import backends_models

        # Made on the GPU with no file to read, which is to the peer's advantage.
        return torch.compile(backends_models.build_on_gpu(Path(file).stem), dynamic=False)
    if loader == "export":
        return torch.export.load(file).module()
    from torch._inductor import aoti_load_package

    return aoti_load_package(file)


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _main(loader: str, file: str, inputs: str, device: str) -> None:
    x = safetensors.torch.load_file(inputs)["x"]
    before, start = _resident("VmRSS"), time.perf_counter()
    model = _load(loader, file)
    peak = _resident("VmHWM") - before
    with torch.no_grad():
        result = model(x.to(device)).cpu()
    report = {"seconds": time.perf_counter() - start, "ended": time.time(), "load_bytes": peak}
    print(json.dumps(report | {"checksum": result.float().abs().mean().item()}))


if __name__ == "__main__":
    _main(*sys.argv[1:])

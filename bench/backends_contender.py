"""One way of running one model on the GPU, in a process of its own.

`backends_contender.py MODEL CONTENDER FOLDER BATCHxSEQ...` gets ready, and prints how long its
compiling took. Then it waits for a line, which says that the GPU is free, and measures.
"""

from __future__ import annotations

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bench import backends_models as models
from truefold import backends

Model = Callable[[torch.Tensor], torch.Tensor]

_COMPARED_ROWS = 2


def _make(name: str, contender: str, folder: Path, report: dict[str, Any]) -> Model:
    file = folder / f"{name}.{contender.replace(' ', '_')}"
    if contender in ("eager", "default", "reduce-overhead"):
        model = models.build_on_gpu(name)
        return (
            model if contender == "eager" else torch.compile(model, mode=contender, dynamic=False)
        )
    if contender == "aoti":
        file = file.with_name(f"{file.name}.pt2")
    if not file.exists():
        model, start = models.build_on_gpu(name), time.perf_counter()
        program = models.export(model, models.example(name, 2, 128).cuda())
        report["export_seconds"] = time.perf_counter() - start
        if contender == "aoti":
            from torch._inductor import aoti_compile_and_package

            aoti_compile_and_package(program, package_path=str(partial := folder / f"_{file.name}"))
            partial.rename(file)
        else:
            start = time.perf_counter()
            lowered = backends.lower(program, "triton", {"cuda_graphs": "graphs" in contender})
            report["lower_seconds"] = time.perf_counter() - start
            lowered.save(file)
        for tensor in model.state_dict().values():
            tensor.untyped_storage().resize_(0)  # torch's caches may still hold the model.
        _forget_memory()
    if contender == "aoti":
        from torch._inductor import aoti_load_package

        return aoti_load_package(str(file))
    return backends.load(file)


def _exact(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    model = models.build_on_gpu(name).float()
    return [model(x[:_COMPARED_ROWS]).cpu() for x in inputs]


def _forget_memory() -> None:
    """Frees what earlier work left: blocks that would round later ones up, and workspaces."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def _error(model: Model, x: torch.Tensor, exact: torch.Tensor) -> float:
    """The root-mean-square error, once any CUDA graph has been recorded."""
    for _ in range(3):
        model(x)
    return (model(x)[:_COMPARED_ROWS].float() - exact.cuda()).square().mean().sqrt().item()


def _milliseconds(model: Model, x: torch.Tensor) -> float:
    """The median time from a call to its result, host work included."""
    times: list[float] = []
    deadline = time.perf_counter() + 0.25
    while len(times) < 11 or time.perf_counter() < deadline:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model(x)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _peak_megabytes(model: Model, x: torch.Tensor) -> float:
    """Weights, workspaces and a call's peak; and what CUDA graphs hold, which torch calls free."""
    torch.cuda.reset_peak_memory_stats()
    model(x)
    pools = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) != (0, 0)]
    held = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return float(torch.cuda.max_memory_allocated() + held) / 1e6


def _main(name: str, contender: str, folder: str, *shapes: str) -> None:
    inputs = [models.example(name, *map(int, shape.split("x"))).cuda() for shape in shapes]
    if contender == "truefold":
        safetensors.torch.save_file({"x": inputs[0]}, Path(folder) / f"{name}.safetensors")
    exact, report = _exact(name, inputs), dict[str, Any]()
    _forget_memory()
    model = _make(name, contender, Path(folder), report)
    start = time.perf_counter()
    model(inputs[0]).sum().item()
    report["first_call_seconds"] = time.perf_counter() - start
    errors = [_error(model, x, expected) for x, expected in zip(inputs, exact, strict=True)]
    gc.collect()
    torch.cuda.empty_cache()
    print(json.dumps(report), flush=True)
    if not sys.stdin.readline():
        return
    results = {
        shape: [_milliseconds(model, x), _peak_megabytes(model, x), error]
        for shape, x, error in zip(shapes, inputs, errors, strict=True)
    }
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        _main(*sys.argv[1:])

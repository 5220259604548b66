"""The reference backend on the CPU: start-up and memory beside torch's loaders; calls beside eager.

    python -m bench.backends_reference

AOTInductor needs a C++ compiler, and a minute or so for each model. With --work_dir, the files
are kept, and a second run only measures.
"""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch
from absl import app, flags

from bench import backends_models as models
from bench import backends_start, table, timing
from truefold import backends

_MODELS = flags.DEFINE_list("models", ["distilgpt2", "minilm", "resnet50"], "The models to load.")
_PEERS = flags.DEFINE_list("peers", ["export", "aoti"], "The loaders to compare with.")
_STAGES = flags.DEFINE_list("stages", ["start", "call"], "What to measure; none only prepares.")
_RUNS = flags.DEFINE_integer("runs", 3, "New processes for each loader.")
_WORK_DIR = flags.DEFINE_string("work_dir", None, "Where to keep the files.")

_SEQ = 32


def _prepare(name: str, folder: Path) -> dict[str, Path]:
    """Each loader's file, made if it is not there."""
    files = {"truefold": folder / f"{name}.tfold"}
    files |= {peer: folder / f"{name}.{peer}.pt2" for peer in _PEERS.value}
    if missing := [loader for loader, path in files.items() if not path.exists()]:
        program = models.export(models.build(name), models.example(name, 2, _SEQ))
        inputs = {"x": models.example(name, 1, _SEQ)}
        safetensors.torch.save_file(inputs, folder / f"{name}.safetensors")
        if "truefold" in missing:
            backends.lower(program, "reference").save(files["truefold"])
        if "export" in missing:
            torch.export.save(program, files["export"])
        if "aoti" in missing:
            from torch._inductor import aoti_compile_and_package

            aoti_compile_and_package(program, package_path=str(files["aoti"]))
    return files


def _start_rows(name: str, files: dict[str, Path]) -> list[list[object]]:
    inputs = files["truefold"].with_suffix(".safetensors")
    weights = files["truefold"].stat().st_size
    results = {
        loader: backends_start.measure(loader, file, inputs, "cpu", _RUNS.value)
        for loader, file in files.items()
    }
    ours = results["truefold"]
    if not all(
        math.isclose(r["checksum"], ours["checksum"], rel_tol=1e-3) for r in results.values()
    ):
        raise AssertionError(f"the loaders disagree on {name}: {results}")
    return [
        [name, loader, r["seconds"], r["seconds"] / ours["seconds"], r["load_bytes"] / weights]
        for loader, r in results.items()
    ]


def _alternating_microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's median time. Taking turns spreads the machine's noise evenly."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + 1.5
    while len(times[0]) < 9 or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [1e6 * statistics.median(taken) for taken in times]


def _call_row(name: str, file: Path | None) -> list[object]:
    model, x = models.build(name), models.example(name, 1, _SEQ)
    if file is None:
        lowered = backends.lower(models.export(model, models.example(name, 2, _SEQ)), "reference")
    else:
        lowered = backends.load(file)
    with torch.no_grad():
        torch.testing.assert_close(lowered(x), model(x), rtol=1e-3, atol=1e-3)
        eager, ours = _alternating_microseconds([lambda: model(x), lambda: lowered(x)])
    return [name, " x ".join(map(str, x.shape)), eager, ours, eager / ours]


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(_WORK_DIR.value or temporary)
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: _prepare(name, folder) for name in _MODELS.value}
        print(f"{timing.machine()}; on the CPU, {torch.get_num_threads()} threads\n", flush=True)
        if "start" in _STAGES.value:
            header = ["model", "loader", "first result, s", "times ours", "peak at load / weights"]
            rows = [row for name in files for row in _start_rows(name, files[name])]
            print(table.markdown(header, rows), end="\n\n", flush=True)
        if "call" in _STAGES.value:
            rows = [_call_row("perceptron", None)]
            rows += [_call_row(name, files[name]["truefold"]) for name in files]
            print(
                table.markdown(["model", "input", "eager, us", "reference, us", "speed-up"], rows)
            )


if __name__ == "__main__":
    app.run(main)

"""The triton backend beside eager torch, torch.compile and AOTInductor, in bf16 on the GPU.

    python -m bench.backends_triton

Each contender has a process, so that its memory is its own. They get ready together, and are
then timed one at a time. torch.compile is given each shape as a constant, which is its best case;
truefold and AOTInductor serve every shape from one file.

The stages:
  cold   lowering, beside torch.compile's first call, with empty caches
  warm   fills the caches and the work folder, and measures nothing
  calls  time, peak memory and error of a call
  start  from a new process to the first result, with the caches that `cold` filled
"""

from __future__ import annotations

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from bench import backends_start, table, timing

_MODELS = flags.DEFINE_list("models", ["gpt2", "bert", "llama"], "The models.")
_PEERS = flags.DEFINE_list("peers", ["default", "reduce-overhead", "aoti"], "Beside eager torch.")
_STAGES = flags.DEFINE_list("stages", ["cold", "warm", "calls", "start"], "What to do.")
_PATIENCE = flags.DEFINE_float("patience", 1800, "Seconds after which a contender is left out.")
_STARTS = flags.DEFINE_integer("starts", 1, "New processes to take the median of.")
_WORK_DIR = flags.DEFINE_string("work_dir", None, "Where to keep the files.")

_SHAPES = ("1x128", "32x512")
_OURS = ("truefold", "truefold graphs")
_CACHES = ("TRUEFOLD_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class _Contender:
    def __init__(self, model: str, name: str, shapes: Sequence[str], folder: Path, **env: str):
        self.model, self.name = model, name
        command = [sys.executable, "-m", "bench.backends_contender", model, name, str(folder)]
        self._log = folder / f"{model}.{name}.{shapes[0]}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *shapes],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | env,
            )

    def report(self) -> dict[str, Any]:
        """Its next report. That is empty if it has failed, which is then shown."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith("{"):
                logging.info("%s, %s: %s", self.model, self.name, line.strip())
                return dict(json.loads(line))
        print(
            f"{self.name} failed on {self.model}, or was too slow:\n{self._log.read_text()[-600:]}",
            flush=True,
        )
        return {}

    def measure(self) -> dict[str, Any]:
        print(file=self._process.stdin, flush=True)
        return self.report()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()


def _ready(folder: Path, names: Sequence[str]) -> list[_Contender]:
    contenders = []
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    for model, name in itertools.product(_MODELS.value, names):
        # A process that records CUDA graphs keeps their memory, so it has only one shape.
        apart = name in ("default", "reduce-overhead", "truefold graphs")
        for shapes in [[shape] for shape in _SHAPES] if apart else [list(_SHAPES)]:
            if name != "truefold graphs" or shapes == [_SHAPES[0]]:
                contenders.append(_Contender(model, name, shapes, folder, **threads))
    with ThreadPoolExecutor(len(contenders)) as pool:
        reports = {each: pool.submit(each.report) for each in contenders}
        wait(reports.values(), _PATIENCE.value)
        for each in contenders:
            if not reports[each].done():
                each.end()
    return [each for each in contenders if reports[each].result()]


def _calls(folder: Path) -> None:
    results: dict[tuple[str, str], dict[str, list[float]]] = {}
    contenders = _ready(folder, ["eager", *_PEERS.value, *_OURS])
    for each in contenders:
        for shape, figures in each.measure().items():
            results.setdefault((each.model, shape), {})[each.name] = figures
    for each in contenders:
        each.end()
    rows = []
    for (model, shape), by_name in results.items():
        eager_time, _, eager_error = by_name["eager"]
        for name, (taken, memory, error) in by_name.items():
            rows.append(
                [model, shape, name, taken, eager_time / taken, memory, error / eager_error]
            )
    header = ["model", "input", "contender", "ms", "times eager", "peak MB", "error / eager's"]
    print(table.markdown(header, rows), end="\n\n", flush=True)
    print("AOTInductor keeps its weights outside torch's allocator, so its peak lacks them.\n")


def _caches(folder: Path, model: str) -> dict[str, str]:
    return {variable: str(folder / model / variable) for variable in _CACHES}


def _cold(folder: Path) -> None:
    def one(model: str, name: str) -> dict[str, Any]:
        contender = _Contender(model, name, _SHAPES[:1], folder, **_caches(folder, model))
        report = contender.report()
        contender.end()
        return report

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rows = []
    with ThreadPoolExecutor(2 * len(_MODELS.value)) as pool:
        pairs = {
            m: [pool.submit(one, m, n) for n in ("truefold", "default")] for m in _MODELS.value
        }
        for model, (ours, theirs) in pairs.items():
            export, lower = (ours.result()[f"{step}_seconds"] for step in ("export", "lower"))
            compiled = theirs.result()["first_call_seconds"]
            rows.append([model, export, lower, compiled, lower / compiled])
    header = ["model", "torch.export, s", "lower, s", "torch.compile's first call, s", "share"]
    print(table.markdown(header, rows), end="\n\n", flush=True)


def _start(folder: Path) -> None:
    def row(model: str) -> list[object]:
        file, inputs = folder / f"{model}.truefold", folder / f"{model}.safetensors"
        ours, theirs = (
            backends_start.measure(
                loader, file, inputs, "cuda", _STARTS.value, _caches(folder, model)
            )
            for loader in ("truefold", "compile")
        )
        if not math.isclose(ours["checksum"], theirs["checksum"], rel_tol=0.02):
            raise AssertionError(f"the results for {model} differ: {ours}, {theirs}")
        whole = [ours["whole_seconds"], theirs["whole_seconds"]]
        return [model, *whole, whole[1] / whole[0], ours["seconds"], theirs["seconds"]]

    rows = list(map(row, _MODELS.value))
    header = ["model", "truefold, s", "torch.compile, s", "times"]
    after = ["after `import torch`: truefold, s", "torch.compile, s"]
    print(table.markdown([*header, *after], rows), end="\n\n", flush=True)


def main(argv: Sequence[str]) -> None:
    print(timing.machine(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(_WORK_DIR.value or temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if "cold" in _STAGES.value:
            _cold(folder / "cold")
        if "warm" in _STAGES.value:
            for each in _ready(folder, [*_PEERS.value, *_OURS]):
                each.end()
        if "calls" in _STAGES.value:
            _calls(folder)
        if "start" in _STAGES.value:
            _start(folder / "cold")


if __name__ == "__main__":
    app.run(main)

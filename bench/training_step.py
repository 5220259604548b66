"""A whole training step of six architectures, beside eager torch, Inductor and Liger.

A step is the model's own loss with its default dropout, the backward pass, clipping and AdamW. The
peers use `clip_grad_norm_` and torch's fused AdamW, and we use ours. Every compiler is given the
same function, which returns the loss. Each row has a process of its own, with empty caches. Rows
take their first steps side by side, each on its share of the cores, and are timed one at a time.

Usage: python -m bench.training_step [--models=Llama,BERT] [--together=1] [--logits] [--report=DIR]
"""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from absl import app, flags

from bench import side_by_side, table, timing, training_report
from bench.training_models import CASES, Case
from bench.training_report import Result
from truefold import optim

# For each, torch.compile's backend and mode.
CONTENDERS: dict[str, tuple[str | None, str | None]] = {
    "Inductor": ("inductor", None),
    "Inductor, reduce-overhead": ("inductor", "reduce-overhead"),
    "truefold": ("truefold", None),
    "truefold, reduce-overhead": ("truefold", "reduce-overhead"),
    "truefold, hf.apply": (None, None),
    "eager": (None, None),
    "Liger": (None, None),
}
_LIGER = {"LlamaForCausalLM": "llama", "MixtralForCausalLM": "mixtral"}
_WARM_UP_STEPS = 4

_MODELS = flags.DEFINE_list("models", list(CASES), "Which to train.")
_WHO = flags.DEFINE_multi_enum("who", list(CONTENDERS), list(CONTENDERS), "The contenders.")
_TOGETHER = flags.DEFINE_integer("together", 12, "Rows that compile at once, and share the cores.")
_LOGITS = flags.DEFINE_bool("logits", False, "Compile the model itself, which returns its logits.")
_PATIENCE = flags.DEFINE_integer("patience", 400, "Seconds after which a row is given up.")
_REPORT = flags.DEFINE_string("report", None, "A folder for the CSV and the plot.")
_TOY = flags.DEFINE_bool("toy", False, "Try the benchmark out on the CPU, at a tiny size.")


class Job(NamedTuple):
    name: str
    who: str
    case: Case
    device: str
    logits: bool


class Training:
    def __init__(self, job: Job) -> None:
        self._job, model = job, job.case.model(job.device)
        self._inputs = job.case.inputs(model.config, job.device)
        if job.who == "Liger":
            liger = importlib.import_module("liger_kernel.transformers")
            getattr(liger, f"apply_liger_kernel_to_{_LIGER[job.case.architecture]}")(model=model)
        backend, mode = CONTENDERS[job.who]
        if job.who.endswith("hf.apply"):
            importlib.import_module("truefold.hf").apply(model)
        self._ours, self._parameters = job.who.startswith("truefold"), list(model.parameters())
        self._optimizer = (
            optim.AdamW(self._parameters, lr=1e-4, max_grad_norm=1.0)
            if self._ours
            else torch.optim.AdamW(self._parameters, lr=1e-4, fused=True)
        )
        self._forward = model if job.logits else lambda **inputs: {"loss": model(**inputs).loss}
        if backend:
            ours = importlib.import_module("truefold.backends.compiler.dynamo").backend
            chosen = ours if self._ours else backend
            self._forward = torch.compile(self._forward, backend=chosen, mode=mode)

    def step(self) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self._job.device, torch.bfloat16, enabled=self._job.case.autocast):
            loss: torch.Tensor = self._forward(**self._inputs)["loss"]
        torch.autograd.backward(loss)
        if not self._ours:
            torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


def get_ready(job: Job) -> Callable[[], tuple[float, ...]]:
    """Takes the first steps, and gives the function that measures a `Result`'s fields."""
    training, start = Training(job), time.perf_counter()
    losses = [training.step().item()]
    first = time.perf_counter() - start
    losses += [training.step().item() for _ in range(_WARM_UP_STEPS)][-1:]
    torch.cuda.empty_cache()

    def measure() -> tuple[float, ...]:
        if job.device != "cuda":
            return timing.wall_microseconds(training.step, 1, 1) / 1e3, 0, 0, first, *losses
        torch.cuda.reset_peak_memory_stats()
        step = timing.wall_microseconds(training.step, calls=5, runs=3)
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return step / 1e3, peaks[0] / 1e6, peaks[1] / 1e6, first, *losses

    return measure


def main(_: list[str]) -> None:
    if not _TOY.value:
        timing.require_gpu()
    cases = {name: CASES[name].toy() if _TOY.value else CASES[name] for name in _MODELS.value}
    # By contender, so that the rows which get ready together take about as long.
    jobs = [
        Job(name, who, case, "cpu" if _TOY.value else "cuda", _LOGITS.value)
        for who in _WHO.value
        for name, case in cases.items()
        if who != "Liger" or case.architecture in _LIGER
    ]
    results: dict[str, dict[str, Result | str]] = {name: {} for name in cases}
    for start in range(0, len(jobs), _TOGETHER.value):
        batch = jobs[start : start + _TOGETHER.value]
        contenders = {job[:2]: functools.partial(get_ready, job) for job in batch}
        measured = side_by_side.run(contenders, _PATIENCE.value, cold=True)
        for name, who in contenders:
            found = measured.get((name, who))
            results[name][who] = Result(*found) if found else "failed"
            print(f"{name}, {who}: {results[name][who]}", flush=True)
    results = {name: training_report.checked(found) for name, found in results.items()}
    rows = training_report.rows(results)
    tables = table.markdown(training_report.COLUMNS, rows), training_report.summary(results)
    print("", timing.machine(), *tables, sep="\n\n")
    if _REPORT.value:
        stem = Path(_REPORT.value, "training-step")
        table.write_csv(training_report.COLUMNS, rows, stem.with_suffix(".csv"))
        training_report.plot(results, timing.machine(), stem.with_suffix(".png"))


if __name__ == "__main__":
    app.run(main)

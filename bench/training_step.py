"""A whole training step of six architectures, beside eager torch, Inductor and Liger.

A step is the model's own loss with its default dropout, the backward pass, clipping and AdamW. The
peers use `clip_grad_norm_` and torch's fused AdamW, and we use ours. Every compiler is given the
same function, which returns the loss. Each row has a process of its own, with empty caches. The
rows of a few models take their first steps side by side, and are then timed one at a time.

Usage: python -m bench.training_step [--models=Llama,BERT] [--together=1] [--logits] [--toy]
"""

from __future__ import annotations

import importlib
import itertools
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from absl import app, flags

from bench import contest, table, timing
from bench.training_models import CASES, Case
from truefold import optim

# For each, torch.compile's backend and mode.
CONTENDERS: dict[str, tuple[str | None, str | None]] = {
    "eager": (None, None),
    "Liger": (None, None),
    "Inductor": ("inductor", None),
    "Inductor, reduce-overhead": ("inductor", "reduce-overhead"),
    "truefold": ("truefold", None),
    "truefold, reduce-overhead": ("truefold", "reduce-overhead"),
    "truefold, hf.apply": (None, None),
}
_LIGER = {"LlamaForCausalLM": "llama", "MixtralForCausalLM": "mixtral"}
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRUEFOLD_CACHE_DIR")
_WARM_UP_STEPS = 4

_MODELS = flags.DEFINE_list("models", list(CASES), "Which to train.")
_WHO = flags.DEFINE_multi_enum("who", list(CONTENDERS), list(CONTENDERS), "The contenders.")
_TOGETHER = flags.DEFINE_integer(
    "together", 13, "Rows that compile at once; 1 for true first steps."
)
_LOGITS = flags.DEFINE_bool("logits", False, "Compile the model itself, which returns its logits.")
_PATIENCE = flags.DEFINE_integer("patience", 240, "Seconds after which a row is given up.")
_TOY = flags.DEFINE_bool("toy", False, "Try the benchmark out on the CPU, at a tiny size.")


class Job(NamedTuple):
    name: str
    who: str
    case: Case
    device: str
    logits: bool


class Result(NamedTuple):
    """The memory that is reserved includes that of CUDA graphs, which is not seen as allocated."""

    step_ms: float
    allocated_mb: float
    reserved_mb: float
    first_step_s: float
    first_loss: float
    fifth_loss: float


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


def measure(job: Job, parent: Connection) -> Result:
    training, on_gpu = Training(job), job.device == "cuda"
    start = time.perf_counter()
    losses = [training.step().item()]
    first = time.perf_counter() - start
    losses += [training.step().item() for _ in range(_WARM_UP_STEPS)][-1:]
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    if not on_gpu:
        return Result(timing.wall_microseconds(training.step, 1, 1) / 1e3, 0, 0, first, *losses)
    torch.cuda.reset_peak_memory_stats()
    step = timing.wall_microseconds(training.step, calls=4, runs=5)
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Result(step / 1e3, peaks[0] / 1e6, peaks[1] / 1e6, first, *losses)


def child(job: Job, parent: Connection, caches: str) -> None:
    os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    outcome = contest.cell(f"{job.name}, {job.who}", measure, job, parent)
    parent.send(tuple(outcome) if isinstance(outcome, Result) else outcome)


def _reply(pipe: Connection, deadline: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "timed out"
    except EOFError:
        return "crashed"


def run(jobs: Sequence[Job]) -> list[Result | str]:
    context, results = multiprocessing.get_context("spawn"), list[Result | str]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pipes, processes = [], []
        for number, job in enumerate(jobs):
            ours, theirs = context.Pipe()
            processes.append(
                context.Process(target=child, args=(job, theirs, f"{folder}/{number}"))
            )
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        deadline = time.monotonic() + _PATIENCE.value
        states = [_reply(pipe, deadline) for pipe in pipes]
        for state, process in zip(states, processes, strict=True):
            if state != "ready":
                process.kill()
        for state, pipe, process in zip(states, pipes, processes, strict=True):
            if state == "ready":
                pipe.send("go")
                state = _reply(pipe, time.monotonic() + _PATIENCE.value)
            results.append(Result(*state) if isinstance(state, tuple) else state)
            process.kill()
            process.join()
    return results


def rows_of(name: str, results: dict[str, Result | str]) -> list[list[Any]]:
    """A row whose first loss is not eager's, within what dropout can change, shows no time."""
    eager, rows = results.get("eager"), list[list[Any]]()
    for who, result in results.items():
        if isinstance(result, Result) and isinstance(eager, Result):
            agrees = math.isclose(result.first_loss, eager.first_loss, rel_tol=0.02)
            result = result if agrees else f"disagrees: a loss of {result.first_loss:.3g}"
        rows.append([name, who, *([result, *[None] * 5] if isinstance(result, str) else result)])
    return rows


def speedup(rows: list[list[Any]]) -> float | None:
    """Our best row against Inductor's."""
    times = [(who, ms) for _, who, ms, *_ in rows if isinstance(ms, float)]
    theirs, ours = (
        min((ms for who, ms in times if who.startswith(name)), default=None)
        for name in ("Inductor", "truefold")
    )
    return contest.ratio(theirs, ours)


def main(_: list[str]) -> None:
    if not _TOY.value:
        timing.require_gpu()
    cases = {name: CASES[name].toy() if _TOY.value else CASES[name] for name in _MODELS.value}
    jobs = [
        Job(name, who, case, "cpu" if _TOY.value else "cuda", _LOGITS.value)
        for name, case in cases.items()
        for who in _WHO.value
        if who != "Liger" or case.architecture in _LIGER
    ]
    results: dict[str, dict[str, Result | str]] = {name: {} for name in cases}
    for start in range(0, len(jobs), _TOGETHER.value):
        batch = jobs[start : start + _TOGETHER.value]
        for job, result in zip(batch, run(batch), strict=True):
            results[job.name][job.who] = result
            print(f"{job.name}, {job.who}: {result}", flush=True)
    rows = {name: rows_of(name, found) for name, found in results.items()}
    header = ["model", "", "step, ms", "peak MB", "reserved MB", "first step, s"]
    header += ["first loss", "fifth loss"]
    print(f"\n{timing.machine()}\n\n{table.markdown(header, itertools.chain(*rows.values()))}\n")
    speedups = {name: speedup(each) for name, each in rows.items()}
    speedups["geometric mean"] = contest.geometric_mean(speedups.values())
    print(table.markdown(["model", "Inductor's time / ours"], speedups.items()))


if __name__ == "__main__":
    app.run(main)

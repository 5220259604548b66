"""Plots the language-model example's loss with each rounding, each state dtype and Muon.

Usage: python -m bench.optim_loss [--steps=N] [--lr=RATE] [--figure=FILE]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from absl import app, flags
from matplotlib import rc_context
from matplotlib.figure import Figure

from bench import table, timing
from examples import language_model

RUNS: dict[str, dict[str, Any]] = {
    "fp32": {"dtype": torch.float32},
    "bf16, nearest": {"dtype": torch.bfloat16},
    "bf16, stochastic": {"dtype": torch.bfloat16, "rounding": "stochastic"},
    "bf16, kahan": {"dtype": torch.bfloat16, "rounding": "kahan"},
    "fp32, bf16 moments": {"dtype": torch.float32, "state_dtype": torch.bfloat16},
    "fp32, 8-bit moments": {"dtype": torch.float32, "state_dtype": torch.int8},
    "fp32, Muon": {"dtype": torch.float32, "muon": True},
}
_COLOURS = ("black", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_POINTS = 40

_STEPS = flags.DEFINE_integer("steps", 1000, "Optimizer steps of each run.", lower_bound=_POINTS)
_LR = flags.DEFINE_float("lr", 3e-4, "The peak rate. The smaller it is, the more rounding matters.")
_FIGURE = flags.DEFINE_string("figure", "docs/figures/optim-loss.svg", "Where to write the plot.")


def plot(losses: dict[str, list[float]], path: str) -> None:
    """Each run's loss, and its distance from the first run's, averaged over windows of steps."""
    window = len(losses["fp32"]) // _POINTS
    steps = [window * (point + 1) for point in range(_POINTS)]
    means = {
        name: torch.tensor(each[: window * _POINTS]).view(_POINTS, window).mean(1)
        for name, each in losses.items()
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss, excess = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for (name, mean), colour in zip(means.items(), _COLOURS, strict=True):
        loss.plot(steps, mean.tolist(), color=colour, label=name, linewidth=1.2)
        excess.plot(steps, (mean - means["fp32"]).tolist(), color=colour, linewidth=1.2)
    loss.set(xlabel="step", ylabel="training loss, nats a byte", ylim=(None, 3.0))
    excess.set(xlabel="step", ylabel="loss above fp32's")
    loss.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "truefold"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected argument {argv[1]!r}")
    config = language_model.Config(steps=_STEPS.value, lr=_LR.value)
    corpus = language_model.split(language_model.read_text(), config.context)
    losses, rows = {}, []
    for name, options in RUNS.items():
        model, _, losses[name] = language_model.train(corpus, config, progress=False, **options)
        last = losses[name][-(config.steps // _POINTS) :]
        held_out = language_model.evaluate(model, corpus.held_out).loss
        rows.append((name, f"{sum(last) / len(last):.3f}", f"{held_out:.3f}"))
    print(timing.machine())
    print(table.markdown(("weights", "final training loss", "held-out loss"), rows))
    plot(losses, _FIGURE.value)


if __name__ == "__main__":
    app.run(main)

"""What bench/training_step.py prints and draws."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bench import contest, table


class Result(NamedTuple):
    """The memory that is reserved includes that of CUDA graphs, which is not seen as allocated."""

    step_ms: float
    allocated_mb: float
    reserved_mb: float
    first_step_s: float
    first_loss: float
    fifth_loss: float


# By model and then by contender: what was measured, or a word for why nothing was.
Results = Mapping[str, Mapping[str, Result | str]]

COLUMNS = ["model", "contender", *Result._fields]
_COLOURS = {"eager": "#bbbbbb", "Liger": "#e69f00", "Inductor": "#56b4e9", "truefold": "#009e73"}


def checked(results: Mapping[str, Result | str]) -> dict[str, Result | str]:
    """A row whose first loss is not eager's, within what dropout can change, shows no time."""
    eager, found = results.get("eager"), dict(results)
    for who, result in results.items():
        measured = isinstance(result, Result) and isinstance(eager, Result)
        if measured and not math.isclose(result.first_loss, eager.first_loss, rel_tol=0.02):  # type: ignore[union-attr]
            found[who] = f"disagrees: a loss of {result.first_loss:.3g}"  # type: ignore[union-attr]
    return found


def rows(results: Results) -> list[list[Any]]:
    blanks = [None] * (len(Result._fields) - 1)
    return [
        [name, who, *([result, *blanks] if isinstance(result, str) else result)]
        for name, found in results.items()
        for who, result in found.items()
    ]


def _least(found: Mapping[str, Result | str], field: str, *names: str) -> float | None:
    values = (getattr(found.get(name), field, None) for name in names)
    return min((each for each in values if each is not None), default=None)


def _best_time(found: Mapping[str, Result | str], who: str) -> float | None:
    return _least(found, "step_ms", who, f"{who}, reduce-overhead")


def summary(results: Results) -> str:
    """Times are of each compiler's better mode, and the other figures of its default mode."""

    def ratios(found: Mapping[str, Result | str]) -> list[float | None]:
        def ours_over(field: str, *names: str) -> float | None:
            return contest.ratio(_least(found, field, "truefold"), _least(found, field, *names))

        return [
            contest.ratio(_best_time(found, "Inductor"), _best_time(found, "truefold")),
            ours_over("allocated_mb", "Inductor", "eager"),
            ours_over("allocated_mb", "Liger"),
            ours_over("first_step_s", "Inductor"),
        ]

    lines = {name: ratios(found) for name, found in results.items()}
    lines["geometric mean"] = list(map(contest.geometric_mean, zip(*lines.values(), strict=True)))
    header = ["model", "speed / Inductor's", "memory / Inductor's or eager's, the less"]
    header += ["memory / Liger's", "first step / Inductor's"]
    return table.markdown(header, ([name, *line] for name, line in lines.items()))


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panel, width, bars = figure.subplots(), 1 / (len(_COLOURS) + 0.8), {}
    for place, found in enumerate(results.values()):
        times = {who: ms for who in _COLOURS if (ms := _best_time(found, who))}
        for rank, (who, ms) in enumerate(times.items()):
            at = place + (rank - (len(times) - 1) / 2) * width
            bars[who] = panel.bar(at, ms, width, color=_COLOURS[who])
            panel.bar_label(bars[who], fmt="%.0f", fontsize=8)
    panel.set_xticks(range(len(results)), list(results))
    panel.set(ylabel="a training step, ms", title=title, ymargin=0.2)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(bars.values(), bars, ncols=len(bars), frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)

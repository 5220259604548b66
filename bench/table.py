"""Results as a Markdown table that also reads well in a terminal, or as CSV."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The table. Floats get three significant digits or more, and None is a dash."""
    cells = [list(header), *([text(value) for value in row] for row in rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in cells
    )


def write_csv(header: Sequence[str], rows: Iterable[Sequence[object]], path: Path) -> None:
    """The same cells, but that None is empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        lines = (["" if cell is None else text(cell) for cell in row] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([header, *lines])


def text(value: object) -> str:
    """One cell."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def report(
    summary: str, header: Sequence[str], rows: Sequence[Sequence[object]], stem: Path | None
) -> None:
    """Prints the rows and their summary. With a `stem`, also writes its .csv and its .md."""
    print(markdown(header, rows), summary, sep="\n\n", flush=True)
    if stem:
        write_csv(header, rows, stem.with_suffix(".csv"))
        stem.with_suffix(".md").write_text(summary + "\n")

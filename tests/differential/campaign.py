"""A run of many batches: what a worker does with one, and the count of what they all found."""

import collections
import re
import time
from dataclasses import dataclass

import torch

from tests.differential import generator, sweep
from tests.differential.checking import check
from tests.differential.shrinking import shrink

_STATUSES = ("agreed", "raised", "wrong", "in torch", "refused", "skipped")
_NOTES = (
    "gradients",
    "gradients from a kernel",
    "without tl.reduce",
    "needed a perturbed reference",
)


@dataclass(frozen=True)
class Job:
    """One batch of "programs" or of the "sweep". With `only`, one label's verdict is wanted."""

    kind: str
    number: int
    device: str
    without_tl_reduce: float = 0.5
    shrink_seconds: float = 0
    only: str | None = None

    def batch(self):
        maker = generator if self.kind == "programs" else sweep
        return maker.batch_of(self.number, self.without_tl_reduce)

    def __str__(self):
        if self.kind == "sweep":
            return f"--case {self.number // len(sweep.PATHS) * sweep.BATCH}"
        return f"--seed {self.number * generator.BATCH}"


def work(job):
    """The batch's path, its verdicts, and the seconds that they took."""
    start, batch = time.monotonic(), job.batch()
    verdicts = [each for each in check(batch, job.device) if job.only in (None, each.label)]
    if job.device == "cuda":
        torch.cuda.synchronize()  # It raises if a kernel faulted, and a new worker takes over.
    seconds = time.monotonic() - start
    for verdict in verdicts:
        if not batch.tl_reduce:
            verdict.notes.add("without tl.reduce")
        if verdict.status == "wrong":
            smallest = shrink(verdict, job.device, job.shrink_seconds)
            shown = [each for each in smallest.batch.programs if each.label == verdict.label]
            shown = smallest.batch if job.shrink_seconds else smallest.batch.of(shown)
            verdict.why = f"{smallest.why}\n{shown}"
    return batch.path, verdicts, seconds


class Tally:
    """Counts by kind and path. Notes are counted only for the programs that agreed."""

    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)
        self.reasons = collections.Counter()

    def add(self, kind, path, verdicts, seconds):
        counts = self.counts[kind, path]
        counts["seconds"] += seconds
        for verdict in verdicts:
            counts.update([verdict.status, *(verdict.notes if verdict.status == "agreed" else ())])
            if verdict.status in ("refused", "skipped"):
                self.reasons[verdict.status, re.sub(r"-?\d[\d._]*", "#", verdict.why)[:100]] += 1

    def total(self, column, kind=None):
        return sum(each[column] for key, each in self.counts.items() if kind in (None, key[0]))

    def judged(self, kind):
        """How many reached a kernel, or were wrong."""
        return self.total("agreed", kind) + self.total("wrong", kind)

    def __str__(self):
        keys = sorted(self.counts)
        lines = [" " * 30 + "".join(f"{' '.join(key):>18}" for key in keys)]
        for row in (_STATUSES[0], *_NOTES, *_STATUSES[1:], "seconds"):
            title = f"  {row}" if row in _NOTES else row
            lines.append(f"{title:30}" + "".join(f"{self.counts[key][row]:18.0f}" for key in keys))
        common = self.reasons.most_common(15)
        return "\n".join(lines + [f"{n:6} {status}: {why}" for (status, why), n in common])

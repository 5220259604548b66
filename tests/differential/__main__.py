"""The differential tester: `python -m tests.differential --count 20000 --sweep`.

It runs on the GPU if there is one, and else in Triton's interpreter. It exits with 1 if anything
was wrong, and with 2 if time ran out first.
"""

import argparse
import collections
import functools
import itertools
import math
import os
import sys
import time

import torch

from tests.differential import campaign, generator, sweep, workers
from truefold.compat import routes

_PROGRESS_SECONDS = 15


def _percents(text):
    low, high = map(float, text.split(":"))
    if not 0 <= low < high <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not a range within 0:100")
    return low, high


def parse(argv):
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=0, help="run random programs until this many have agreed")
    add("--start", type=int, default=0, help="their first seed")
    add("--sweep", type=_percents, nargs="?", const=(0, 100), metavar="FROM:TO", help="in percent")
    add("--seed", type=int, nargs="+", default=[], help="run these random programs")
    add("--case", type=int, nargs="+", default=[], help="run these cases of the sweep")
    add("--path", nargs="+", choices=sweep.PATHS, default=sweep.PATHS, help="only these paths")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=math.inf, help="the time limit")
    add("--without-tl-reduce", type=float, default=0.5, metavar="SHARE")
    add("--shrink", type=float, metavar="SECONDS", help="for each failure; 30 with --seed, else 0")
    options = parser.parse_args(argv)
    if not (options.count or options.sweep or options.seed or options.case):
        parser.error("give --count, --sweep, --seed or --case")
    if any(not 0 <= case < len(sweep.cases()) for case in options.case):
        parser.error(f"the sweep's cases are numbered from 0 to {len(sweep.cases()) - 1}")
    if options.shrink is None:
        options.shrink = 30 if options.seed else 0
    return options


class Unstarted:
    """The next batch of random programs, and the batches of the sweep that remain."""

    def __init__(self, options):
        self.number = options.start // generator.BATCH
        order = sweep.shuffled(options.path)
        low, high = (round(len(order) * percent / 100) for percent in options.sweep or (0, 0))
        self.swept = collections.deque(order[low:high])


def remainder(options, tally, unstarted, running):
    """The options with which another run does what this one has not."""
    words, order = [], sweep.shuffled(options.path)
    if (count := options.count - tally.judged("programs")) > 0:
        first = min([unstarted.number, *(job.number for job in running if job.kind == "programs")])
        words.append(f"--count {count} --start {first * generator.BATCH}")
    if left := [*unstarted.swept, *(job.number for job in running if job.kind == "sweep")]:
        percent = math.floor(min(map(order.index, left)) / len(order) * 1000) / 10
        words.append(f"--sweep {percent:g}:{options.sweep[1] if options.sweep else 100:g}")
    return " ".join(words)


def jobs(options, device, tally, unstarted):
    """The batches to run. The sweep's are shuffled, and keep pace with the random programs."""
    job = functools.partial(
        campaign.Job,
        device=device,
        without_tl_reduce=options.without_tl_reduce,
        shrink_seconds=options.shrink,
    )
    for seed in options.seed:
        yield job("programs", seed // generator.BATCH, only=f"seed {seed}")
    paths = [sweep.PATHS.index(each) for each in options.path]
    for case, path in itertools.product(options.case, paths):
        yield job("sweep", case // sweep.BATCH * len(sweep.PATHS) + path, only=f"case {case}")
    swept, share = unstarted.swept, len(unstarted.swept) or 1
    while True:
        done = tally.judged("programs")
        if done < options.count and done / options.count <= 1 - len(swept) / share:
            unstarted.number += 1
            if generator.path_of(unstarted.number - 1) in options.path:
                yield job("programs", unstarted.number - 1)
        elif swept:
            yield job("sweep", swept.popleft())
        else:
            return


def main(argv=None):
    options = parse(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    os.environ["OMP_NUM_THREADS"] = "1"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if (route := routes.choose(torch.device(device))).name == "aten":
        sys.exit(f"no kernel can run here: {route.reason}")
    say = functools.partial(print, flush=True)
    tally, lost, start = campaign.Tally(), 0, time.monotonic()
    reported, unstarted = start, Unstarted(options)
    queue = jobs(options, device, tally, unstarted)
    preload = [campaign.__name__, "torch._dynamo", "torch.export._trace"]
    try:
        for job, result in workers.results(
            campaign.work, queue, options.workers, options.seconds, preload
        ):
            if isinstance(result, workers.Lost):
                lost += 1
                say(f"LOST the batch of {job}: {result}\n")
                continue
            tally.add(job.kind, *result)
            for verdict in result[1]:
                if verdict.status == "wrong" or job.only:
                    say(f"{verdict.status.upper()} {verdict.label}, {result[0]}: {verdict.why}\n")
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                say(
                    f"{reported - start:.0f} s: {tally.total('agreed', 'programs')} programs and "
                    f"{tally.total('agreed', 'sweep')} cases agree, {tally.total('wrong')} do not"
                )
    except workers.OutOfTime as stop:
        finished = False
        say(f"To go on: {remainder(options, tally, unstarted, stop.args)}")
    else:
        finished = True
    ending = "finished" if finished else "ran out of time"
    say(f"{tally}\nOn {device}, {ending} in {time.monotonic() - start:.0f} s; {lost} batches lost")
    return 1 if lost or tally.total("wrong") else 0 if finished else 2


if __name__ == "__main__":
    sys.exit(main())

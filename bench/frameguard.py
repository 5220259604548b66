"""What a guard costs when nothing throws. Run: python -m bench.frameguard"""

from __future__ import annotations

import platform
import statistics
import time
import timeit
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from absl import app, flags

from bench.table import markdown
from truefold import frameguard

_ROUNDS = flags.DEFINE_integer("rounds", 200, "Timings of each contender, taken in turns.")
_BACKENDS = flags.DEFINE_list("backends", ["eager", "aot_eager"], "torch.compile backends.")
_WIDTHS = flags.DEFINE_list("widths", ["16", "128"], "Widths of the MLP; its batch is 32.")

# Two compilations of one function differ a little in speed, so each side gets several.
_COPIES = 3

Row = list[object]


def in_turns(timers: Mapping[Any, timeit.Timer], calls: int) -> dict[Any, list[float]]:
    """Nanoseconds a call, in each round. Taking turns gives every contender the same drift."""
    times: dict[Any, list[float]] = {name: [] for name in timers}
    for turn in range(_ROUNDS.value):
        for name in list(timers)[:: 1 if turn % 2 else -1]:
            times[name].append(1e9 * timers[name].timeit(calls) / calls)
    return times


def guard_rows(setting: str) -> Iterator[Row]:
    """Each form of the guard, less the call that it wraps, beside an empty no_grad block."""

    def nothing(x: object = None) -> None:
        pass

    class Nothing(torch.nn.Module):
        forward = staticmethod(nothing)

    scope = {
        "torch": torch,
        "restoring": frameguard.restoring,
        "function": nothing,
        "guarded_function": frameguard.guarded(nothing),
        "guarded_wide": frameguard.guarded(nothing, process_wide=True),
        "module": Nothing(),
        "guarded_module": frameguard.guarded(Nothing()),
    }
    contenders = {
        "with torch.no_grad()": ("with torch.no_grad(): pass", "pass"),
        "guarded(function)": ("guarded_function(1)", "function(1)"),
        "guarded(module)": ("guarded_module(1)", "module(1)"),
        "with restoring()": ("with restoring(): pass", "pass"),
        "guarded(function, process_wide=True)": ("guarded_wide(1)", "function(1)"),
    }
    timers = {
        code: timeit.Timer(code, globals=scope, timer=time.thread_time)
        for pair in contenders.values()
        for code in pair
    }
    times = {code: statistics.median(each) for code, each in in_turns(timers, 200).items()}
    costs = {name: times[code] - times[base] for name, (code, base) in contenders.items()}
    for name, cost in costs.items():
        yield [setting, name, cost, cost / costs["with torch.no_grad()"]]


def mlp(layers: torch.nn.Module, x: torch.Tensor) -> Any:
    return layers(x)


def mlp_without_grad(layers: torch.nn.Module, x: torch.Tensor) -> Any:
    with torch.no_grad():
        return layers(x)


def compiled(model: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    # Its own code object, or it would queue behind the others in Dynamo's cache.
    own = types.FunctionType(model.__code__.replace(), globals())
    return torch.compile(own, backend=backend, fullgraph=True, dynamic=False)


def backend_row(backend: str, width: int, model: Callable[..., Any]) -> Row:
    linear = [torch.nn.Linear(width, width) for _ in range(3)]
    layers = torch.nn.Sequential(linear[0], torch.nn.ReLU(), linear[1], torch.nn.ReLU(), linear[2])
    x = torch.randn(32, width)
    timers = {}
    for copy in range(_COPIES):
        for side in ("bare", "guarded", "control"):
            run = compiled(
                model, frameguard.wrap_backend(backend) if side == "guarded" else backend
            )
            torch.testing.assert_close(run(layers, x), layers(x))
            scope = {"run": run, "layers": layers, "x": x}
            timers[side, copy] = timeit.Timer(
                "run(layers, x)", globals=scope, timer=time.thread_time
            )
    times = in_turns(timers, 10)

    def percent_over_bare(side: str) -> str:
        ratios = [
            ours / bare
            for copy in range(_COPIES)
            for ours, bare in zip(times[side, copy], times["bare", copy], strict=True)
        ]
        return f"{100 * (statistics.median(ratios) - 1):+.2f}%"

    return [
        backend,
        width,
        "grad mode" if model is mlp_without_grad else "nothing",
        statistics.median(times["bare", 0]) / 1e3,
        percent_over_bare("guarded"),
        percent_over_bare("control"),
    ]


def main(argv: list[str]) -> None:
    torch.set_num_threads(1)
    print(f"{platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}\n")
    rows = list(guard_rows("CPU"))
    if torch.cuda.is_available():
        torch.cuda.init()
        rows += guard_rows("CUDA started")
    print(markdown(["process", "guard", "ns", "x no_grad"], rows), flush=True)

    rows = [
        backend_row(backend, int(width), model)
        for backend in _BACKENDS.value
        for width in _WIDTHS.value
        for model in (mlp_without_grad, mlp)
    ]
    header = ["backend", "width", "graph changes", "us", "wrapped", "unwrapped again"]
    print("\n" + markdown(header, rows))


if __name__ == "__main__":
    app.run(main)

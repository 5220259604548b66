"""A decode step of Llama 3.2 1B's shape in bf16, beside torch.compile and the floor.

    python -m bench.decode
    python -m bench.decode --tune    # the constants of kernelgen/tiling/decoding.py, one at a time
    TRITON_INTERPRET=1 python -m bench.decode --toy    # on the CPU, as a trial

A step's time is wall time, with CUDA graphs and host work included. The floor reads each bf16
weight of a product, and the filled part of the cache, at the speed of a plain copy. The error is
the root mean square of the logits' difference from eager torch in fp32, over that of the logits.

The second table sets `generate`, from a prompt of one token to the first position of the other
table, against a loop of bare steps over the same positions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from absl import app, flags

from bench import side_by_side, table, timing
from bench.decode_models import Decoder, Shape
from truefold import backends
from truefold.kernelgen.tiling import decoding

_BATCHES = flags.DEFINE_list("batches", ["1", "16"], "The batch sizes.")
_PEER_NAMES = ["eager", "inductor", "inductor tuned"]
_PEERS = flags.DEFINE_list("peers", _PEER_NAMES, "The peers.")
_WEIGHTS = flags.DEFINE_list("weights", ["bf16", "int8", "int4"], "Our kinds of weights.")
_TUNE = flags.DEFINE_bool("tune", False, "Vary our tiles, for the first of batches and weights.")
_TOY = flags.DEFINE_bool("toy", False, "A tiny model, on the CPU.")
_PATIENCE = flags.DEFINE_float("patience", 150, "Seconds after which a contender is left out.")

_ATTENTION = {"key_bytes": (8192, 32768), "attention_programs": (1, 2), "unsplit_keys": (2048,)}
_ONE_ROW = {"program_bytes": (32768, 131072), "thread_bytes": (128, 512), "programs": (1, 4, 8)}
_MORE_ROWS = {
    "step_bytes": (8192, 32768),
    "stages": (3, 5),
    "chunks": (1,),
    "dot_columns": (32, 128),
}

_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}


class Case(NamedTuple):
    shape: Shape
    batch: int
    length: int
    device: str

    @property
    def positions(self) -> tuple[int, int]:
        """Early in the cache, and with it full."""
        return self.length // 16 - 1, self.length - 1

    def floor_bytes(self, position: int) -> int:
        shape, shared = self.shape, self.shape.width // self.shape.heads * self.shape.kv_heads
        layer = shape.width * (2 * shape.width + 2 * shared + 3 * shape.hidden)
        cached = 2 * self.batch * (position + 1) * shared
        return 2 * (shape.layers * (layer + cached) + shape.vocabulary * shape.width)


class Measured(NamedTuple):
    """A step's milliseconds and logits at each position, and what `_generation` gives."""

    times: list[float]
    logits: list[Any]
    generation: dict[str, float]


def _build(case: Case) -> Decoder:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # Many processes share the card's memory.
    with torch.device(case.device):
        model = Decoder(case.shape, case.batch, case.length)
    torch.set_default_dtype(torch.float32)
    return model


def _fill_caches(tensors: Mapping[str, torch.Tensor]) -> None:
    torch.manual_seed(1)
    for name in sorted(name for name in tensors if name.endswith(("keys", "values"))):
        tensors[name].normal_()


def _inputs(case: Case, position: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.arange(case.batch, device=case.device)[:, None] + 1
    return tokens, torch.tensor([position], device=case.device)


def _lowered(case: Case, model: Decoder, weights: str) -> backends.LoweredModule:
    programs = {
        "forward": torch.export.export(model, _inputs(case, 0)),
        "sample": backends.export_sampler(model.head.weight.t(), case.batch),
    }
    spec = {"cuda_graphs": True, "weights": None if weights == "bf16" else weights}
    module = backends.lower(programs, "triton", {"forward": spec})
    module.metadata["generation"] = {"max_length": case.length}
    module.prepare()  # It takes note of the empty caches, with which `generate` starts.
    _fill_caches(module.state_dict())
    return module


def _generation(case: Case, module: backends.LoweredModule) -> dict[str, float]:
    """The milliseconds of a bare step, and of a token by each kind of sampling."""
    count, prompts = case.positions[0] + 1, [[1]] * case.batch
    inputs = [_inputs(case, position) for position in range(count)]

    def bare() -> None:
        for each in inputs:
            module(*each)

    def generate(options: Mapping[str, Any]) -> None:
        backends.generate(module, prompts, count, **options).tokens()

    loops: dict[str, Callable[[], None]] = {"bare": bare}
    loops |= {name: functools.partial(generate, options) for name, options in _SAMPLING.items()}
    return {
        name: timing.wall_microseconds(loop, calls=1, runs=3) / count / 1e3
        for name, loop in loops.items()
    }


def _contender(
    case: Case, name: str, tuning: Mapping[str, int], generates: bool
) -> Callable[[], Measured]:
    torch.set_grad_enabled(False)
    model: Any = _build(case)
    if name == "fp32" or name in _PEER_NAMES:
        _fill_caches(dict(model.named_buffers()))
    if name == "fp32":
        model = model.float()
    elif name.startswith("inductor"):
        options: Any = {
            "triton.cudagraphs": True,
            "coordinate_descent_tuning": name.endswith("tuned"),
        }
        model = torch.compile(model, options=options, dynamic=False, fullgraph=True)
    elif name != "eager":
        with decoding.tuned(**tuning):
            model = _lowered(case, model, name)
    steps = [functools.partial(model, *_inputs(case, position)) for position in case.positions]
    on_gpu = case.device == "cuda"
    for _ in range(
        3 if on_gpu and name not in ("eager", "fp32") else 1
    ):  # Until every graph has been recorded.
        logits = [step().float().cpu().numpy() for step in steps]
    torch.cuda.empty_cache()
    if name == "fp32":
        return lambda: Measured([], logits, {})
    calls, runs = (1, 1) if not on_gpu else (3, 3) if name == "eager" else (40, 5)

    def measure() -> Measured:
        times = [timing.wall_microseconds(step, calls, runs) / 1e3 for step in steps]
        return Measured(times, logits, _generation(case, model) if generates else {})

    return measure


def _bytes_a_millisecond(device: str) -> float:
    source, target = torch.ones(2, 2**28 if device == "cuda" else 2**16, device=device)
    return (
        2e3 * int(source.nbytes) / timing.wall_microseconds(lambda: target.copy_(source), calls=5)
    )


def _entries(cases: Sequence[Case]) -> list[tuple[Case, str, dict[str, int]]]:
    if not _TUNE.value:
        names = ["fp32", *_PEERS.value, *_WEIGHTS.value]
        return [(case, name, {}) for case in cases for name in names]
    choices = (_ONE_ROW if cases[0].batch == 1 else _MORE_ROWS) | _ATTENTION
    changes = [{}, *({key: value} for key, values in choices.items() for value in values)]
    return [(cases[0], "fp32", {}), *((cases[0], _WEIGHTS.value[0], each) for each in changes)]


def main(argv: Sequence[str]) -> None:
    if not _TOY.value:
        timing.require_gpu()
    toy = Shape(layers=1, width=64, heads=2, kv_heads=1, hidden=64, vocabulary=32)
    shape, length, device = (toy, 32, "cpu") if _TOY.value else (Shape(), 2048, "cuda")
    contenders = {
        (case, f"{name} {tuning or ''}".strip()): functools.partial(
            _contender, case, name, tuning, name == _WEIGHTS.value[0] and not _TUNE.value
        )
        for case, name, tuning in _entries(
            [Case(shape, int(n), length, device) for n in _BATCHES.value]
        )
    }
    results, speed = side_by_side.run(contenders, _PATIENCE.value), _bytes_a_millisecond(device)
    rows, generated = [], []
    for (case, name), measured in results.items():
        for kind, taken in measured.generation.items():
            added = taken / measured.generation["bare"] - 1
            generated.append([case.batch, name, kind, taken, f"{added:+.1%}"])
        for at, taken in enumerate(measured.times):
            logits = measured.logits[at]
            exact = results[case, "fp32"].logits[at] if (case, "fp32") in results else None
            error = None if exact is None else float((logits - exact).std() / exact.std())
            floor = case.floor_bytes(case.positions[at]) / speed
            label = name if name in _PEERS.value else f"truefold {name}"
            rows.append([case.batch, case.positions[at], label, taken, floor, taken / floor, error])
    header = ["batch", "position", "contender", "ms", "floor, ms", "times the floor", "error"]
    print(timing.machine(), end="\n\n")
    print(table.markdown(header, sorted(rows, key=lambda row: row[:2])))
    if generated:
        print("\n" + table.markdown(["batch", "weights", "loop", "ms a token", "added"], generated))


if __name__ == "__main__":
    app.run(main)

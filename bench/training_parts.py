"""A whole training step of GPT-2, with our loss, clipping and optimizer, and with torch's.

The model has random fp32 weights, runs under bf16 autocast with fused attention, and takes
8 x 1024 tokens. torch gets its fused AdamW, and its loss in both usual ways: widened to fp32, as
transformers does and as ours is computed, and left in bf16, which is quicker and less exact.

Usage: python -m bench.training_parts
"""

from __future__ import annotations

import collections
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from absl import app
from torch import Tensor

from bench import table, timing
from truefold import optim, reductions

_BATCH, _LENGTH = 8, 1024
_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "truefold, cross_entropy_": reductions.cross_entropy_,
    "truefold, cross_entropy": reductions.cross_entropy,
    "torch, fp32 loss": lambda logits, target: F.cross_entropy(logits.float(), target),
    "torch, bf16 loss": F.cross_entropy,
}
# The first word that a kernel's name holds gives its kind.
_KINDS = {
    **dict.fromkeys(("cross_entropy", "adam", "gradient_norm"), "loss, clipping, optimizer"),
    **dict.fromkeys(("flash", "fmha", "sdpa"), "attention"),
    **dict.fromkeys(("gemm", "nvjet", "cutlass"), "matrix products"),
    **dict.fromkeys(("layer_norm", "gammabeta"), "layer norm"),
    "copy": "copies and casts",
    "elementwise": "other pointwise work",
}


class Training:
    def __init__(self, who: str, lora: bool) -> None:
        transformers: Any = importlib.import_module("transformers")
        torch.manual_seed(0)
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        with torch.device("cuda"):
            self.model = transformers.GPT2LMHeadModel(config)
        if lora:
            peft: Any = importlib.import_module("peft")
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(fan_in_fan_out=True))
        self.tokens = torch.randint(config.vocab_size, (_BATCH, _LENGTH + 1), device="cuda")
        self.target, self.loss = self.tokens[:, 1:].flatten(), _LOSSES[who]
        self.params = [each for each in self.model.parameters() if each.requires_grad]
        self.clips_itself = who.startswith("truefold")
        self.optimizer = (
            optim.AdamW(self.params, lr=1e-4, max_grad_norm=1.0)
            if self.clips_itself
            else torch.optim.AdamW(self.params, lr=1e-4, fused=True)
        )

    def logits(self) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(self.tokens[:, :-1]).logits.flatten(0, 1)

    def update(self) -> None:
        if not self.clips_itself:
            torch.nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(self.logits(), self.target)
        torch.autograd.backward(loss)
        self.update()
        return loss.detach()

    def parts(self, logits: Tensor) -> None:
        """The loss both ways, the clipping and the optimizer, with none of the model."""
        torch.autograd.grad(self.loss(logits, self.target), logits)
        self.update()


def measure(who: str, lora: bool) -> list[Any]:
    training = Training(who, lora)
    loss = [training.step().item() for _ in range(4)][-1]
    torch.cuda.reset_peak_memory_stats()
    step = timing.wall_microseconds(training.step, calls=3, runs=3)
    peak = torch.cuda.max_memory_allocated()
    logits = training.logits()
    parts = timing.wall_microseconds(functools.partial(training.parts, logits), calls=5, runs=5)
    return ["LoRA" if lora else "full", who, step / 1e3, parts / 1e3, peak / 1e6, loss]


def profile() -> str:
    """Where the GPU's time goes in our full step."""
    training = Training("truefold, cross_entropy_", lora=False)
    training.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        training.step()
        torch.cuda.synchronize()
    times = collections.Counter[str]()
    for event in trace.key_averages():
        kind = next((kind for word, kind in _KINDS.items() if word in event.key.lower()), "other")
        times[kind] += event.device_time_total
    return table.markdown(["kernels", "ms"], ([kind, us / 1e3] for kind, us in times.most_common()))


def main(_: list[str]) -> None:
    timing.require_gpu()
    rows: list[list[Any]] = []
    for lora in (False, True):
        found = {who: measure(who, lora) for who in _LOSSES}
        for row in found.values():
            torch.testing.assert_close(row[-1], found["torch, fp32 loss"][-1], rtol=0.01, atol=0)
        rows += found.values()
    header = ["GPT-2", "", "step, ms", "loss, clipping, optimizer, ms", "peak MB", "fourth loss"]
    print(f"{timing.machine()}\n\n{table.markdown(header, rows)}\n", flush=True)
    print(profile())


if __name__ == "__main__":
    app.run(main)

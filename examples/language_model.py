"""Trains a small byte-level transformer on a text file, then scores it and samples from it.

The optimizer is `truefold.optim.AdamW`. The loss, the accuracy and the decoding go through
`truefold.reductions`, so on an NVIDIA GPU they run generated kernels. It ends by lowering the
model to a file, and sampling from that in a new process that cannot import Triton.

Usage: python -m examples.language_model [--text=FILE] [--steps=N] [--save=FILE.tfold]
"""

from __future__ import annotations

import codecs
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor, nn
from tqdm import tqdm

from truefold import backends, optim, reductions
from truefold.compat.torch_internals.graphs import export

VOCABULARY = 256
HEAD_WIDTH = 32
# The last tenth of the text is never trained on.
_HELD_OUT_PARTS = 10
_MOST_HELD_OUT_WINDOWS = 1024
_MOST_TEXT_BYTES = 2**30
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class Config:
    """The sizes of the model and of its training. `width` is a multiple of `HEAD_WIDTH`."""

    context: int = 64
    width: int = 128
    layers: int = 2
    batch: int = 16
    steps: int = 800
    lr: float = 4e-3


class BadText(ValueError):
    """The text cannot be trained on."""


class Corpus(NamedTuple):
    """A text's bytes, in two parts that do not overlap."""

    training: Tensor
    held_out: Tensor


class Trained(NamedTuple):
    """A model, its optimizer, and the training loss at every step."""

    model: Transformer
    optimizer: optim.Optimizer
    losses: list[float]


class Score(NamedTuple):
    """The mean loss in nats a byte, and the share of bytes that were the model's first choice."""

    loss: float
    accuracy: float


def read_text(path: Path | None = None) -> bytes:
    """The file's bytes, or else Python's language reference.

    Lines end in a line feed, and a file with a byte-order mark becomes plain UTF-8.
    """
    if path is None:
        # Some topics repeat others, and a repeat would leak into the held-out part.
        paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_TEXT_BYTES + 1)
    except OSError as error:
        raise BadText(f"it cannot be read ({error.strerror})") from None
    if len(text) > _MOST_TEXT_BYTES:
        raise BadText("it is larger than 1 GiB")
    if encoding := next((name for mark, name in _MARKS.items() if text.startswith(mark)), None):
        try:
            text = text.decode(encoding).encode()
        except UnicodeError as error:
            raise BadText(f"it is not what its byte-order mark says ({error})") from None
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split(text: bytes, context: int) -> Corpus:
    """Holds out the end of `text`. Each part has room for a window and the byte after it."""
    least = _HELD_OUT_PARTS * (context + 1)
    if not text:
        raise BadText("it is empty")
    if len(text) < least:
        raise BadText(f"it has {len(text)} bytes, and a context of {context} needs {least}")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    cut = len(text) - len(text) // _HELD_OUT_PARTS
    return Corpus(data[:cut], data[cut:])


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer, each normalised on the way in."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH))
        query, key, value = heads.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        mixed: Tensor = x + self.feed_forward(x)
        return mixed


class Transformer(nn.Module):
    """From bytes of shape (batch, length) to logits for the byte after each."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.context = config.context
        self.bytes = nn.Embedding(VOCABULARY, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config.width) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, VOCABULARY)
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.blocks(self.bytes(tokens) + self.positions(places))
        logits: Tensor = self.head(self.norm(x))
        return logits


class NextByte(nn.Module):
    """From bytes of shape (batch, length) to the logits of the next one, (batch, 256)."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens)
        return logits[:, -1]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train(
    corpus: Corpus,
    config: Config,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    progress: bool = True,
    muon: bool = False,
    **optimizer_options: Any,
) -> Trained:
    """Trains a new model whose weights have `dtype`.

    One `seed` gives the same first weights and the same batches for every dtype and device.
    `optimizer_options` go to `truefold.optim.AdamW`, or to `Muon` with `muon`.
    """
    device = device or default_device()
    torch.manual_seed(seed)
    model = Transformer(config).to(device, dtype)
    options: dict[str, Any] = {
        "lr": config.lr,
        "betas": (0.9, 0.99),
        "max_grad_norm": 1.0,
        "seed": seed,
    }
    options |= optimizer_options
    optimizer: optim.Optimizer
    if muon:
        groups = optim.muon_groups(model, betas=options.pop("betas"))
        optimizer = optim.Muon(groups, weight_decay=0.01, adjust_lr_fn="match_rms_adamw", **options)
    else:
        optimizer = optim.AdamW(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: _lr_share(n, config.steps))
    windows = corpus.training.to(device).unfold(0, config.context + 1, 1)
    # Drawn all at once, since a copy to the GPU at each step would wait for the step before.
    starts = torch.randint(len(windows), (config.steps, config.batch)).to(device)
    losses = torch.empty(config.steps, device=device)
    pause = 0.1 if sys.stderr.isatty() else 10.0  # A log keeps every redrawing of the bar.
    steps = range(config.steps)
    with tqdm(steps, "training", unit="step", mininterval=pause, disable=not progress) as bar:
        for step in bar:
            batch = windows[starts[step]].long()
            loss = _loss(model(batch[:, :-1]), batch[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses[step] = loss.detach()
            # Reading the loss waits for the GPU, so do it seldom.
            if progress and step % 20 == 0:
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return Trained(model.eval(), optimizer, losses.tolist())


@torch.no_grad()
def evaluate(model: Transformer, text: Tensor) -> Score:
    """How well `model` predicts `text`, over windows that are spread evenly through it."""
    stride = max(model.context, len(text) // _MOST_HELD_OUT_WINDOWS)
    windows = text.unfold(0, model.context + 1, stride).to(model.head.weight.device, torch.long)
    logits, targets = model(windows[:, :-1]), windows[:, 1:]
    right = reductions.argmax(logits, dim=-1) == targets
    return Score(_loss(logits, targets).item(), reductions.mean(right.float()).item())


@torch.no_grad()
def sample(
    model: Transformer, prompt: bytes, length: int, temperature: float = 0.0, seed: int = 0
) -> bytes:
    """The `length` bytes after `prompt`. A temperature of 0 takes the model's first choices."""
    tokens = torch.tensor([list(prompt)], device=model.head.weight.device)
    generator = torch.Generator(tokens.device).manual_seed(seed)
    for _ in range(length):
        logits = model(tokens[:, -model.context :])[:, -1]
        drawn = reductions.sample(logits, temperature=temperature, generator=generator)
        tokens = torch.cat([tokens, drawn[:, None]], dim=1)
    return bytes(tokens[0, len(prompt) :].tolist())


@torch.no_grad()
def routes(model: Transformer, text: Tensor) -> dict[str, reductions.Explanation]:
    """Where each of the three reductions runs for this model's logits."""
    window = text[: model.context + 1].to(model.head.weight.device, torch.long)
    logits, targets = model(window[None, :-1])[0].float(), window[1:]
    return {
        "cross_entropy": reductions.explain(reductions.cross_entropy, logits, targets),
        "argmax": reductions.explain(reductions.argmax, logits, dim=-1),
        "mean": reductions.explain(reductions.mean, targets.float()),
    }


def lower(model: Transformer, backend: str) -> backends.LoweredModule:
    """`NextByte`, for one text of any length up to the context."""
    tokens = torch.zeros(1, model.context, dtype=torch.long, device=model.head.weight.device)
    dims = {1: torch.export.Dim("length", min=1, max=model.context)} if model.context > 1 else {}
    program = torch.export.export(NextByte(model), (tokens,), dynamic_shapes=[dims])
    return backends.lower(program, backend)


def _lower_and_generate(model: Transformer, backend: str) -> None:
    given = flags.FLAGS
    with tempfile.TemporaryDirectory() as folder:
        file = Path(given.save or Path(folder, "model.tfold"))
        lower(model, backend).save(file)
        print(f"lowered to {backend}: {file.stat().st_size:,} bytes", flush=True)
        passed_on = ("prompt", "sample", "context", "temperature", "seed")
        options = [f"--{name}={getattr(given, name)}" for name in passed_on]
        script = str(Path(__file__).with_name("generate.py"))
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, script, *options, "--", str(file)], check=True, env=env)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    # A bf16 loss has three digits, too few to compare two runs by.
    return reductions.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _lr_share(step: int, steps: int) -> float:
    """A linear warm-up over a twentieth of the steps, and a cosine decay to a tenth."""
    return min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def _define_flags() -> None:
    # Not at import, since other examples import this one and have flags of their own.
    flags.DEFINE_string("text", None, "A text file. By default, Python's language reference.")
    flags.DEFINE_string("prompt", "The ", "What the sample begins with.")
    flags.DEFINE_integer("sample", 120, "Bytes to sample.", lower_bound=0)
    flags.DEFINE_float("temperature", 0.7, "Of the sample; 0 is greedy.", 0, 100)
    flags.DEFINE_integer("steps", Config.steps, "Optimizer steps.", lower_bound=1)
    flags.DEFINE_integer("batch", Config.batch, "Windows in each step.", lower_bound=1)
    flags.DEFINE_integer("context", Config.context, "Bytes in a window.", lower_bound=1)
    flags.DEFINE_integer("width", Config.width, "The model's width.", lower_bound=HEAD_WIDTH)
    flags.DEFINE_integer("layers", Config.layers, "Transformer blocks.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Of the weights, batches and sample.", 0, 2**31 - 1)
    flags.DEFINE_bool("cpu", False, "Stay on the CPU even if there is a GPU.")
    flags.DEFINE_string("save", None, "Keep the lowered model as this .tfold file.")
    flags.register_validator(
        "save",
        lambda path: not path or (Path(path).parent.is_dir() and not Path(path).is_dir()),
        "it must name a file in a folder that exists",
    )
    flags.register_validator("prompt", bool, "it must not be empty")
    flags.register_validator(
        "width", lambda width: width % HEAD_WIDTH == 0, f"it must be a multiple of {HEAD_WIDTH}"
    )


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise SystemExit(f"error: unexpected argument {argv[1]!r}; name a file with --text=FILE")
    given = flags.FLAGS
    config = Config(given.context, given.width, given.layers, given.batch, given.steps)
    source = "Python's language reference" if given.text is None else repr(given.text)
    try:
        corpus = split(read_text(None if given.text is None else Path(given.text)), config.context)
    except BadText as error:
        raise SystemExit(f"error: cannot train on {source}: {error}") from None
    device = torch.device("cpu") if given.cpu else default_device()
    print(f"text: {len(corpus.training):,} bytes of {source}, {len(corpus.held_out):,} held out")
    print(f"device: {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}")

    start = time.perf_counter()
    model, _, losses = train(corpus, config, device=device, seed=given.seed)
    seconds = time.perf_counter() - start
    print(f"training loss: {losses[0]:.3f} to {losses[-1]:.3f}, in {seconds:.1f} s")

    score = evaluate(model, corpus.held_out)
    print(f"held-out loss: {score.loss:.3f} nats a byte (a blind guess has 5.545)")
    print(f"held-out accuracy: {score.accuracy:.1%}")
    prompt = given.prompt.encode(errors="surrogateescape")
    sampled = prompt + sample(model, prompt, given.sample, given.temperature, given.seed)
    print(f"sample: {sampled.decode(errors='replace')!r}")
    taken = routes(model, corpus.held_out)
    for name, explanation in taken.items():
        print(f"route of {name}: {explanation.route} ({explanation.reason})")
    try:
        export.require_export()
    except RuntimeError as error:  # Training works on an older torch than lowering does.
        print(f"not lowered: {error}")
        return
    _lower_and_generate(model, "triton" if taken["argmax"].route == "gpu" else "reference")


if __name__ == "__main__":
    _define_flags()
    app.run(main)

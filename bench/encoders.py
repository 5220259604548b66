"""Image, text and speech encoders at large batch in bf16: `lower` beside eager torch and Inductor.

    python -m bench.encoders
    TRITON_INTERPRET=1 python -m bench.encoders --toy --peers=eager    # on the CPU, as a trial

The weights are random. The error is the root mean square of a result's difference from eager
torch in fp32, over that of the result.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from absl import app, flags

from bench import side_by_side, table, timing
from bench.backends_models import Logits
from truefold import backends


class Encoder(NamedTuple):
    """A transformers class and its input, at their real sizes and at toy ones."""

    model: str
    options: dict[str, Any]
    shape: tuple[int, ...]
    toy_options: dict[str, Any]
    toy_shape: tuple[int, ...]


_IMAGES, _TOY_IMAGES = (64, 3, 224, 224), (2, 3, 16, 16)
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WHISPER = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12}
_ENCODERS = {
    "resnet50": Encoder("ResNetModel", {}, _IMAGES, _STAGES | {"embedding_size": 8}, _TOY_IMAGES),
    "convnext": Encoder("ConvNextModel", {}, _IMAGES, _STAGES | {"num_stages": 2}, _TOY_IMAGES),
    "vit": Encoder(
        "ViTModel",
        {},
        _IMAGES,
        {
            "hidden_size": 24,
            "num_hidden_layers": 1,
            "intermediate_size": 8,
            "image_size": 16,
            "patch_size": 4,
        },
        _TOY_IMAGES,
    ),
    "t5": Encoder(
        "T5EncoderModel",
        {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
        (32, 512),
        {"d_model": 16, "d_ff": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8},
        (2, 12),
    ),
    "whisper": Encoder(
        "WhisperModel",
        _WHISPER | {"encoder_ffn_dim": 3072, "decoder_layers": 1},
        (16, 80, 3000),
        {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10},
        (2, 80, 20),
    ),
}

_MODELS = flags.DEFINE_list("models", list(_ENCODERS), "The models.")
_PEERS = flags.DEFINE_list("peers", ["eager", "inductor"], "The peers.")
_TOY = flags.DEFINE_bool("toy", False, "Tiny models, on the CPU.")
_PATIENCE = flags.DEFINE_float("patience", 150, "Seconds after which a contender is left out.")


def _contender(encoder: Encoder, name: str, toy: bool) -> Callable[[], tuple[float, float]]:
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    options, shape = encoder[3:] if toy else encoder[1:3]
    with torch.device("cpu" if toy else "cuda"):
        cls = getattr(transformers, encoder.model)
        whole = cls(cls.config_class(**options))
        model: Any = Logits(whole.encoder if hasattr(whole, "decoder") else whole).eval()
        x = torch.randint(1000, shape) if len(shape) == 2 else torch.randn(shape).bfloat16()
    exact = model.bfloat16().float()(x[:2].float() if x.is_floating_point() else x[:2])
    model.bfloat16()
    if name == "inductor":
        model = torch.compile(model, dynamic=False)
    elif name == "truefold":
        model = backends.lower(torch.export.export(model, (x,)), "triton")
    error = float((model(x)[:2] - exact).std() / exact.std())
    torch.cuda.empty_cache()
    repeats = (1, 1) if toy else (5, 5)
    return lambda: (timing.wall_microseconds(lambda: model(x), *repeats) / 1e3, error)


def main(argv: Sequence[str]) -> None:
    if not _TOY.value:
        timing.require_gpu()
    contenders = {
        (model, name): functools.partial(_contender, _ENCODERS[model], name, _TOY.value)
        for model in _MODELS.value
        for name in (*_PEERS.value, "truefold")
    }
    results = side_by_side.run(contenders, _PATIENCE.value)
    print(timing.machine(), end="\n\n")
    rows = [[*key, *figures] for key, figures in results.items()]
    print(table.markdown(["model", "contender", "ms", "error"], rows))
    for peer in _PEERS.value:
        both = [m for m in _MODELS.value if {(m, peer), (m, "truefold")} <= results.keys()]
        if gains := [results[m, peer][0] / results[m, "truefold"][0] for m in both]:
            mean = statistics.geometric_mean(gains)
            print(f"\ntruefold is {mean:.2f} times as fast as {peer}, over {', '.join(both)}")


if __name__ == "__main__":
    app.run(main)

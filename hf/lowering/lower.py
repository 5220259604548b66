"""`hf.lower`: exports a model's prefill and decode over one cache, and lowers them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from truefold import backends
from truefold.hf.lowering import attention, pretrained, probe

# A longer prompt is prefilled in pieces, which bounds the activations and the mask.
_PREFILL_TOKENS = 2048
# Where each token takes a copy of its experts' weights.
_PREFILL_TOKENS_OF_GATHERED_EXPERTS = 16


def lower(
    model: nn.Module,
    tokenizer: Any = None,
    backend: str = "triton",
    max_batch: int = 1,
    max_length: int = 2048,
    compile_spec: Mapping[str, Any] | None = None,
) -> backends.LoweredModule:
    """Lowers a causal language model for `backends.generate`. The model is left as it is.

    The result has the methods `prefill` and `decode`, over the same weights and one cache. Each
    takes `tokens` and `positions`, [batch, length], and gives the last token's logits. For
    "triton" it also has `sample`, which is `backends.export_sampler`'s.

    Args:
        model: One of transformers' decoders, in the dtype that it is to run in.
        tokenizer: Stored with its chat template, so that the module takes and gives text.
        backend: A registered name. "reference" runs on the CPU too.
        max_batch: The most prompts at once.
        max_length: The most tokens in a row, its prompt included. It is cut to the number of
            positions that the model was made for.
        compile_spec: The backend's options. For "triton", `decode` replays CUDA graphs unless
            `cuda_graphs` is given.

    Raises:
        UnsupportedModelError: The model needs more than a cache of keys and values.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        hint = "; call merge_and_unload() first" if hasattr(model, "peft_config") else ""
        raise TypeError(f"lower takes a transformers model, got {type(model).__name__}{hint}")
    for name, value, least in (("max_batch", max_batch, 1), ("max_length", max_length, 4)):
        if type(value) is not int or value < least:
            raise ValueError(f"{name} is a whole number from {least}, got {value!r}")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    max_length = min(max_length, positions or max_length)
    probe.check(model, max_length)
    metadata = pretrained.generation_metadata(model, tokenizer, max_length)

    decoder = _Decoder(model, max_batch, max_length)
    programs = {
        "prefill": decoder.export(one_token=False),
        "decode": decoder.export(one_token=True),
    }
    if backend == "triton":
        like = programs["decode"].graph.output_node().all_input_nodes[-1].meta["val"]
        example = torch.empty(like.shape[-1], dtype=like.dtype, device=like.device)
        programs["sample"] = backends.export_sampler(example, max_batch)
    lowered = backends.lower(programs, backend, _spec(backend, compile_spec))
    lowered.metadata |= {"generation": metadata, "state_dict_prefix": "model."}
    return lowered


def _spec(backend: str, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    options = {} if given is None else given
    if backend != "triton" or not isinstance(options, Mapping):
        return given
    if not options.keys() & {"prefill", "decode", "sample"}:
        options = {"prefill": options, "decode": {"cuda_graphs": True, **options}}
    # One launch gains nothing from a graph, but it must be built for the same cards.
    of_decode = options.get("decode")
    cards = isinstance(of_decode, Mapping) and "archs" in of_decode
    return {"sample": {"archs": options["decode"]["archs"]} if cards else {}, **options}


class _Decoder(nn.Module):
    """A twin of a model, which shares its tensors, with a cache."""

    def __init__(self, model: Any, max_batch: int, max_length: int) -> None:
        super().__init__()
        shared = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
        self.model: Any = copy.deepcopy(model, shared).eval()
        self.model.set_attn_implementation(attention.NAME)
        self._max_batch, self._longest = max_batch, min(max_length, _PREFILL_TOKENS)
        if any(hasattr(module, "has_gate") for module in model.modules()):
            # The other forms loop over the experts that were hit, which no graph can hold.
            grouped = model.dtype == torch.bfloat16  # torch traces its grouped product in no other.
            self.model.set_experts_implementation("grouped_mm" if grouped else "batched_mm")
            if not grouped:
                self._longest = min(max_length, _PREFILL_TOKENS_OF_GATHERED_EXPERTS)
        self.cache: Any = nn.ModuleList(
            attention.LayerCache(k, v, max_batch, max_length)
            for k, v in probe.cached_tensors(self.model)
        )

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        cached = attention.CachedAttention(self.cache, positions, tokens.shape[1] == 1)
        return attention.run(self.model, cached, tokens, positions)

    def export(self, one_token: bool) -> ExportedProgram:
        shape = (min(self._max_batch, 2), 1 if one_token else 3)
        dims = [
            Dim("batch", min=1, max=self._max_batch) if self._max_batch > 1 else Dim.STATIC,
            Dim.STATIC if one_token else Dim("length", min=2, max=self._longest),
        ]
        example = tuple(self.cache[0].keys.new_zeros(shape, dtype=torch.int64) for _ in range(2))
        try:
            with torch.no_grad():
                return torch.export.export(
                    self,
                    example,
                    dynamic_shapes=[dims, dims],
                    # Export cannot prove some conditions on strides that hold at every length.
                    prefer_deferred_runtime_asserts_over_guards=True,
                )
        except Exception as error:  # Tracing runs the model's own code, which can raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise probe.unsupported(self.model, f"torch.export fails: {cause}") from error

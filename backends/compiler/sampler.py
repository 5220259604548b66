"""`export_sampler`: the method by which a lowered decoder draws its tokens in one kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram


class _Sampler(torch.nn.Module):
    def forward(
        self, logits: Tensor, seed: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
    ) -> Tensor:
        tokens: Tensor = torch.ops.truefold.sample(logits, seed, temperature, top_k, top_p, None)
        return tokens


def export_sampler(logits: Tensor, max_batch: int = 1) -> ExportedProgram:
    """The program to lower as a decoder's method `sample`, which `generate` then calls.

    The `triton` backend stores the kernel of `reductions.sample` for it. Without that method,
    `generate` draws with torch's operations, of which top-k and top-p take many.

    >>> export_sampler(torch.empty(1, 100), max_batch=4).graph_signature.user_inputs
    ('logits', 'seed', 'temperature', 'top_k', 'top_p')

    Args:
        logits: An example of what the decoder gives. Its vocabulary, dtype and device count.
        max_batch: The most rows at once.
    """
    from truefold.reductions.transforms import selection_ops  # noqa: F401  It defines the operator.

    dtypes = torch.int64, torch.float32, torch.int64, torch.float32
    example = logits.new_zeros(min(max_batch, 2), logits.shape[-1])
    settings = [logits.new_ones((), dtype=dtype) for dtype in dtypes]
    batch = {0: Dim("batch", min=1, max=max_batch)} if max_batch > 1 else None
    return torch.export.export(
        _Sampler(), (example, *settings), dynamic_shapes=[batch, *[None] * len(settings)]
    )

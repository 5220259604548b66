"""Brings each step's tokens to the host while the GPU goes on with the next steps."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import torch

# Steps that are queued beyond the one that the host waits for. As many are wasted at a stop.
_AHEAD = 2


def read_behind(steps: Iterator[torch.Tensor], device: torch.device) -> Iterator[list[int]]:
    """The values of each tensor that `steps` gives."""
    if device.type != "cuda":
        yield from (tokens.flatten().tolist() for tokens in steps)
        return
    # On the model's own stream, a copy would stand between one step and the next.
    side = torch.cuda.Stream(device)
    pending: collections.deque[tuple[torch.cuda.Event, torch.Tensor, torch.Tensor]]
    pending = collections.deque()

    def oldest() -> list[int]:
        copied, on_host, _ = pending.popleft()
        copied.synchronize()
        return on_host.flatten().tolist()

    for tokens in steps:
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            on_host = tokens.to("cpu", non_blocking=True)
        pending.append((side.record_event(), on_host, tokens))  # Its memory must not be reused yet.
        while pending and (len(pending) > _AHEAD or pending[0][0].query()):
            yield oldest()
    while pending:
        yield oldest()

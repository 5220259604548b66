"""`generate`: from prompts to a stream of tokens."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truefold.backends.runtime.errors import InputError
from truefold.backends.runtime.generation import prompts
from truefold.backends.runtime.generation.decoder import Config, Decoder
from truefold.backends.runtime.generation.readback import read_behind
from truefold.backends.runtime.generation.sampling import Sampler
from truefold.backends.runtime.generation.text import Detokenizer
from truefold.backends.runtime.module import LoweredModule

# Each is held by the generation that is using that module's cache.
_in_use: weakref.WeakKeyDictionary[LoweredModule, threading.Lock] = weakref.WeakKeyDictionary()


class Token(NamedTuple):
    """A new token.

    Attributes:
        row: The position of its prompt in the batch.
        id: Its id.
        text: What it adds to that row's text, if the prompts were text. A token that ends in
            the middle of a character adds nothing, and a later one adds all that was held back.
    """

    row: int
    id: int
    text: str


def generate(
    lowered: LoweredModule,
    input_ids: Any,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    *,
    stop_tokens: Collection[int] | None = None,
    seed: int | None = None,
) -> Generation:
    """Continues prompts with a lowered decoder. The work is done as the result is read.

    Args:
        lowered: What `hf.lower` made, or any module that keeps docs/generation.md's contract.
            Its state is reset before and after.
        input_ids: A prompt, or a batch of them of any lengths. A prompt is token ids, text, or
            a list of messages for the chat template.
        max_new_tokens: The most for each prompt. By default, as many as the cache holds.
        temperature: 0 takes the likeliest token.
        top_k: Samples among that many of the likeliest tokens.
        top_p: Samples among the fewest tokens that hold that share of the probability.
        stop_tokens: Those that end a row, in place of the module's own.
        seed: By default it is drawn from torch's generator, so `torch.manual_seed` fixes it.

    Raises:
        InputError: A prompt is empty or does not fit, or there are too many.
        ValueError: An option is out of range, or the module does not keep the contract.
    """
    if not isinstance(lowered, LoweredModule):
        raise TypeError(f"generate takes what lower or load gives, got {type(lowered).__name__}")
    if max_new_tokens is not None and (type(max_new_tokens) is not int or max_new_tokens < 0):
        raise ValueError(f"max_new_tokens is None or a whole number, got {max_new_tokens!r}")
    config, decoder = Config.of(lowered), Decoder(lowered)
    lowered.prepare()
    sample = Sampler(temperature, top_k, top_p, seed, lowered.device, decoder.sample)
    given = prompts.as_batch(input_ids)
    if len(given) >= decoder.batches.stop:
        raise InputError(
            f"there are {len(given)} prompts, and the module was lowered for at most "
            f"{decoder.batches.stop - 1} (max_batch)"
        )
    names = [f"prompt {row}" for row in range(len(given))] if given[1:] else ["the prompt"]
    room = 1 if max_new_tokens is None else max_new_tokens
    ids = [prompts.to_ids(*pair, config, room) for pair in zip(given, names, strict=True)]
    limits = [config.max_length - len(row) if max_new_tokens is None else room for row in ids]
    stops = config.stop_tokens if stop_tokens is None else stop_tokens
    stops = frozenset(prompts.token_ids(stops, "stop_tokens", config))
    stream = _new_tokens(lowered, ids, limits, stops, sample)
    return Generation(stream, ids, stops, config, any(map(prompts.is_text, given)))


class Generation(Iterator[Token]):
    """The new tokens as they come: one for each unfinished row in turn, its stop token included.

    Attributes:
        prompts: The ids of each prompt.
    """

    def __init__(
        self,
        stream: Generator[tuple[int, int, bool]],
        ids: list[list[int]],
        stops: Collection[int],
        config: Config,
        as_text: bool,
    ) -> None:
        self.prompts = ids
        self._stream, self._stops, self._config = stream, stops, config
        self._detokenizers = [Detokenizer(row, config) for row in ids] if as_text else []
        self._rows: list[list[Token]] = [[] for _ in ids]

    def __next__(self) -> Token:
        row, token, last = next(self._stream)
        shown = [] if token in self._stops else [token]
        text = self._detokenizers[row].add(shown, last) if self._detokenizers else ""
        self._rows[row].append(result := Token(row, token, text))
        return result

    def tokens(self) -> list[list[int]]:
        """Runs to the end, and gives each row's new ids."""
        for _ in self:
            pass
        return [[token.id for token in row] for row in self._rows]

    def text(self) -> list[str]:
        """Runs to the end, and gives each row's new text, without stop and special tokens."""
        rows = self.tokens()
        if self._detokenizers:
            return ["".join(token.text for token in row) for row in self._rows]
        return [
            Detokenizer(prompt, self._config).add([x for x in row if x not in self._stops], True)
            for prompt, row in zip(self.prompts, rows, strict=True)
        ]

    def close(self) -> None:
        """Ends it early, and lets go of the module's cache. Dropping it does the same."""
        self._stream.close()


def _new_tokens(
    lowered: LoweredModule,
    ids: Sequence[list[int]],
    limits: Sequence[int],
    stops: Collection[int],
    sample: Sampler,
) -> Generator[tuple[int, int, bool]]:
    """Each new token's row and id, and whether it is that row's last."""
    left = {row: limit for row, limit in enumerate(limits) if limit}
    if not left:
        return
    with _free_cache(lowered) as module:
        decoder = Decoder(module)
        # The steps that each row spends on the rest of its prompt, where rows share a position.
        shortest = min(map(len, ids))
        delays = [0 if decoder.per_row else len(row) - shortest for row in ids]
        steps = _steps(decoder, ids, delays, limits, sample)
        for step, tokens in enumerate(read_behind(steps, module.device)):
            for row in [row for row in left if step >= delays[row]]:
                left[row] -= 1
                if last := not left[row] or tokens[row] in stops:
                    del left[row]
                yield row, tokens[row], last
            if not left:
                return


def _steps(
    decoder: Decoder,
    ids: Sequence[list[int]],
    delays: Sequence[int],
    limits: Sequence[int],
    sample: Sampler,
) -> Iterator[torch.Tensor]:
    """Queues each step, and gives its tokens, [batch, 1], which stay on the device."""
    device, longest = decoder.module.device, max(map(len, ids))
    count = max(delay + limit for delay, limit in zip(delays, limits, strict=True))
    end = max(len(row) + limit for row, limit in zip(ids, limits, strict=True))
    rows = [*range(len(ids)), *[0] * (decoder.batches.start - len(ids))]  # Spare ones repeat row 0.
    # Padding lies after a row's position, so it is overwritten before anything attends to it.
    padded = torch.tensor([ids[r] + [0] * (longest - len(ids[r])) for r in rows], device=device)
    starts = [len(ids[row]) - 1 - delays[row] for row in rows]
    first, waits = torch.tensor([starts, [delays[row] for row in rows]], device=device)[..., None]
    # [step, batch, 1]. A finished row goes on with the others, but stays inside the cache.
    positions = (torch.arange(count, device=device)[:, None, None] + first).clamp_(max=end - 2)

    decoder.prefill(padded[:, : max(starts)])
    tokens, forced_steps = padded.gather(1, first), max(delays)
    for step in range(count):
        tokens = sample(decoder.decode(tokens, positions[step]))
        if step < forced_steps:
            tokens = padded[:, starts[0] + step + 1, None].where(waits > step, tokens)
        yield tokens


@contextlib.contextmanager
def _free_cache(lowered: LoweredModule) -> Iterator[LoweredModule]:
    """The module, or a new session if another generation is using it."""
    lock = _in_use.setdefault(lowered, threading.Lock())
    if not lock.acquire(blocking=False):
        yield lowered.session()
        return
    try:
        lowered.reset_state()
        try:
            yield lowered
        finally:
            lowered.reset_state()  # So that a save holds nothing of a conversation.
    finally:
        lock.release()

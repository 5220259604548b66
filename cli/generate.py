"""`truefold generate`: streams what a lowered decoder makes of each prompt."""

from __future__ import annotations

import argparse
import io
import sys
import time
from typing import Any

from truefold.backends import runtime
from truefold.backends.runtime import generation
from truefold.cli import display


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any] | None:
    prompts = _prompts(options)
    with progress.stage(f"loading {options.file}") as tell:
        module = runtime.load(
            options.file, options.device, allow_operators=options.allow_operator, progress=tell
        )
    temperature = options.temperature
    if temperature is None:
        temperature = 0.0 if options.top_k is None and options.top_p is None else 1.0
    limits = (options.max_new_tokens, temperature, options.top_k, options.top_p)
    stream = generation.generate(module, prompts, *limits, seed=options.seed)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    start, times = time.perf_counter(), []
    for token in stream:
        times.append(time.perf_counter())
        if token.row == 0 and not options.json:  # The other rows wait their turn.
            _show(f"{token.id} " if options.ids else token.text)

    rows = stream.tokens()
    texts = [" ".join(map(str, row)) for row in rows] if options.ids else stream.text()
    later = times[len(rows) - 1 :]  # From the end of the first step, which includes the prompts.
    speed = (len(later) - 1) / (later[-1] - later[0]) if len(later) > 1 else None
    if options.json:
        return {
            "results": [
                {"prompt_tokens": len(prompt), "tokens": row, "text": None if options.ids else text}
                for prompt, row, text in zip(stream.prompts, rows, texts, strict=True)
            ],
            "seconds_to_first_token": times[0] - start if times else None,
            "tokens_per_second": speed,
        }
    _show("".join(f"\n\n{text}" for text in texts[1:]) + "\n")
    if times and not options.quiet:
        rate = "" if speed is None else f", then {speed:.1f} tokens a second"
        print(f"{len(times)} tokens: the first in {times[0] - start:.2f} s{rate}", file=sys.stderr)
    return None


def _prompts(options: argparse.Namespace) -> list[Any]:
    if options.system is not None and not options.chat:
        raise ValueError("--system is part of a conversation, so it needs --chat")
    typed = _standard_input() if "-" in options.prompts else ""
    texts = [typed if text == "-" else text for text in options.prompts]
    if options.ids:
        try:
            return [[int(word) for word in text.replace(",", " ").split()] for text in texts]
        except ValueError:
            raise ValueError("with --ids, a prompt is whole numbers, such as 1,15,7") from None
    if not options.chat:
        return texts
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return [[*system, {"role": "user", "content": text}] for text in texts]


def _standard_input() -> str:
    """Its text, as a shell's `$(cat)` would give it, whatever the editor that saved it."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8, at byte {error.start}") from None
    return text.replace("\r\n", "\n").rstrip("\n")


def _show(text: str) -> None:
    print(display.harmless(text) if sys.stdout.isatty() else text, end="", flush=True)

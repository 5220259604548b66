"""Between text and tokens: the tokenizer, the chat template, and text that comes in pieces."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from truefold.backends.runtime.errors import InputError
from truefold.backends.runtime.generation.decoder import Config

Messages = Sequence[Mapping[str, Any]]

_INCOMPLETE = "\ufffd"  # What the first bytes of a character decode to.
# transformers' tags around the assistant's words, which matter only in training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def encode(prompt: str | Messages, config: Config) -> list[int]:
    """The tokens of plain text, or of a conversation in which the assistant speaks next."""
    plain = isinstance(prompt, str)
    text = prompt if isinstance(prompt, str) else _render(prompt, config)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode at character {error.start}") from None
    # A template writes the special tokens itself.
    ids: list[int] = _tokenizer(config.tokenizer).encode(text, add_special_tokens=plain).ids
    return ids


class Detokenizer:
    """Gives the text that each token adds, and never half a character.

    A token's text can depend on the one before, as its leading space does, so each is decoded
    after the last piece that had any text.
    """

    def __init__(self, prompt: Sequence[int], config: Config) -> None:
        self._decode = _tokenizer(config.tokenizer).decode
        self._window, self._shown = list(prompt), len(prompt)

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._window += tokens
        text: str = self._decode(self._window)
        if text.endswith(_INCOMPLETE) and not last:
            return ""
        before = self._decode(self._window[: self._shown])
        common = os.path.commonprefix([before, text])  # noqa: RUF071
        if piece := text[len(common) :]:
            del self._window[: self._shown]
            self._shown = len(self._window)
        return piece


@functools.lru_cache(maxsize=2)
def _tokenizer(definition: bytes | None) -> Any:
    if definition is None:
        raise InputError("the module has no tokenizer, so it takes and gives only token ids")
    with _text_extra():
        import tokenizers
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(definition)
    except ValueError as error:
        raise ValueError(f"the module's tokenizer cannot be read: {error}") from None
    # One that was saved with these on would cut a long prompt in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _render(messages: Messages, config: Config) -> str:
    if config.chat_template is None:
        raise InputError("the module has no chat template; give the prompt as plain text")
    if not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise InputError("a conversation is a list of dicts such as {'role': ..., 'content': ...}")
    with _text_extra():
        import jinja2.sandbox
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    source = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], config.chat_template
    )
    variables = {"tools": None, "documents": None, **config.template_variables}
    variables |= {"messages": [dict(each) for each in messages], "add_generation_prompt": True}
    try:
        return str(sandbox.from_string(source).render(variables))
    except InputError:
        raise
    except Exception as error:  # A template's own expressions can raise anything.
        raise ValueError(f"the chat template failed: {error}") from error


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses the conversation: {reason}")


def _now(layout: str) -> str:
    return datetime.datetime.now().strftime(layout)


@contextlib.contextmanager
def _text_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"text needs {error.name}: pip install 'truefold[text]'"
        ) from None

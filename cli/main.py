"""Parses the command line, runs one command, and prints its report or its error."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from typing import Any, NoReturn

from absl import app, logging
from absl.flags import argparse_flags

from truefold.cli import display
from truefold.cli.version import own_version

_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130


class _UsageError(Exception):
    """A wrong command line, which has been reported on standard error."""


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: error: {message} (see {self.prog} --help)", file=sys.stderr)
        raise _UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="truefold",
        description="Check an installation; lower, inspect and run models; generate text.",
    )
    parser.add_argument("--version", action="version", version=f"truefold {own_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        added = commands.add_parser(name, help=summary, description=description)
        added.add_argument("--json", action="store_true", help="print the report as JSON")
        added.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        added.add_argument(
            "--import",
            action="append",
            default=[],
            dest="imports",
            metavar="MODULE",
            help="import it first, for the custom operators or classes that it defines",
        )
        return added

    command("doctor", "show the versions, flags and GPUs, and the route that each library takes")

    lower = command(
        "lower",
        "lower exported programs, or a transformers model, to a .tfold file",
        "torch reads a .pt2 with pickle, so lower only those that you trust.",
    )
    lower.add_argument(
        "programs",
        nargs="+",
        metavar="SOURCE",
        help="[METHOD=]FILE.pt2, which torch.export.save wrote; or hf:NAME or hf:FOLDER",
    )
    lower.add_argument("-o", "--output", required=True, metavar="FILE.tfold")
    lower.add_argument("--backend", help="default: reference, or for hf: with a GPU, triton")
    lower.add_argument("--spec", metavar="JSON", help="the backend's options")
    model = lower.add_argument_group("for hf:")
    model.add_argument("--max-batch", type=int, metavar="N", help="the most prompts at once")
    model.add_argument("--max-length", type=int, metavar="N", help="tokens in a prompt and reply")
    model.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 for reference, or else the checkpoint's",
    )

    inspect = command("inspect", "check a .tfold file's hashes and show what it holds")
    inspect.add_argument("file", metavar="FILE.tfold")

    def loading_command(name: str, summary: str) -> argparse.ArgumentParser:
        caution = "Any GPU kernels in the file are code, so run only those that you trust."
        added = command(name, summary, caution)
        added.add_argument("file", metavar="FILE.tfold")
        added.add_argument("--device", help="default: the kind that the file was saved from")
        added.add_argument(
            "--allow-operator",
            action="append",
            default=[],
            metavar="NAMESPACE::NAME",
            help="a custom operator that the file may call",
        )
        return added

    run = loading_command("run", "run a .tfold file on tensors from a safetensors file")
    run.add_argument(
        "-i", "--input", metavar="FILE", help="the inputs, under the names that inspect shows"
    )
    run.add_argument("-o", "--output", required=True, metavar="FILE", help="gets the results")
    run.add_argument("--method", help="default: forward, or the only one")

    generate = loading_command("generate", "stream text from a lowered language model")
    generate.add_argument("prompts", nargs="+", metavar="PROMPT", help="- reads standard input")
    form = generate.add_mutually_exclusive_group()
    form.add_argument("--chat", action="store_true", help="each prompt is a user's message")
    form.add_argument("--ids", action="store_true", help="prompts and results are token ids")
    generate.add_argument("--system", metavar="TEXT", help="the system message, with --chat")
    generate.add_argument(
        "-n", "--max-new-tokens", type=int, metavar="N", help="default: as many as fit"
    )
    generate.add_argument(
        "--temperature", type=float, help="default: 0, the likeliest; or 1 with --top-k or --top-p"
    )
    generate.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest")
    generate.add_argument("--top-p", type=float, metavar="P", help="sample among that share")
    generate.add_argument("--seed", type=int, help="makes sampling repeatable")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    try:
        return _parser().parse_args(words[1:])
    except _UsageError as error:
        if "--json" in words:
            print(json.dumps({"error": str(error)}))
        sys.exit(_USAGE_STATUS)


def _execute(options: argparse.Namespace) -> int:
    progress = display.Progress(None if options.quiet else sys.stderr)
    try:
        for name in options.imports:
            importlib.import_module(name)
        # Each command imports what it needs, so --help is instant and `run` has no compiler.
        module: Any = importlib.import_module(f"truefold.cli.{options.command}")
        report = module.run(options, progress)
        if report is not None:  # Or else the command has streamed its result.
            print(
                json.dumps(report, indent=2) if options.json else display.text(report), flush=True
            )
    except KeyboardInterrupt:
        return _fail(options, progress, "interrupted", _INTERRUPTED_STATUS)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Keep Python from flushing again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        logging.debug("The error in full:", exc_info=True)
        return _fail(options, progress, display.one_line(error), 1)
    return 0


def _fail(options: argparse.Namespace, progress: display.Progress, why: str, status: int) -> int:
    progress.clear()
    print(f"truefold {options.command}: error: {why}", file=sys.stderr)
    if options.json:
        print(json.dumps({"error": why}))
    return status


def main(argv: list[str] | None = None) -> NoReturn:
    """Runs the command in `argv`, whose first item is the program's name, and exits."""
    logging.set_verbosity(logging.WARNING)  # The hub logs each request at INFO.
    app.run(_execute, argv, flags_parser=_parse)

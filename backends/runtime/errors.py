"""What can go wrong between a file and a result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class FormatError(ValueError):
    """A file is damaged, is too new, passes a limit, or asks for something that is not allowed."""


class InputError(ValueError):
    """A call's arguments are not what the method was lowered for."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot run in this process. The message says why."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Reports data of the wrong structure as a fault of `what`, a part of the file."""
    try:
        yield
    except FormatError:
        raise
    except RecursionError:
        raise FormatError(f"{what} is nested too deeply") from None
    except KeyError as error:
        raise FormatError(f"{what} is malformed: it lacks {brief(error.args[0])}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise FormatError(f"{what} is malformed: {str(error)[:200]}") from error


def natural(value: object) -> int:
    """`value`, which a file gave as a count, a size or a position."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a whole number, got {brief(value)}")
    return value


def text(value: object) -> str:
    """`value`, which a file gave as a name."""
    if not isinstance(value, str):
        raise ValueError(f"expected a string, got {brief(value)}")
    return value


def brief(value: object) -> str:
    """`repr(value)`, cut to a length that suits an error message."""
    whole = repr(value)
    return whole if len(whole) <= 80 else whole[:77] + "..."

"""What symshape raises, and the limits past which it refuses."""

from typing import Any

MAX_DEPTH = 128
"""How deeply an expression may nest."""

MAX_TERMS = 10_000
"""How many terms one sum may have."""

MAX_DEGREE = 128
"""How many sizes may be multiplied together, however the product is nested."""

MAX_BITS = 4096
"""How long a constant, or the value of an integer power, may be."""

MAX_JSON_ITEMS = 200_000
"""How many nodes, operands, symbols and guards one JSON document may hold."""


class LimitError(ValueError):
    """An expression or a document is past one of the stated limits."""


class UndecidableError(RuntimeError):
    """A branch depends on a symbol with no hint, and what is known does not settle it.

    Attributes:
        condition: The `SymBool` in question, or None if it was a number's value that was asked
            for. To cover both outcomes, trace again with it required, and with its opposite.
    """

    condition: Any = None


class GuardError(ValueError):
    """Values break a symbol's range, a guard or a requirement."""


class ShapeError(ValueError):
    """Shapes do not fit the operation that was asked of them."""

"""truefold's own version, found without importing torch."""

from __future__ import annotations

from truefold import compat


def own_version() -> str:
    return compat.__version__

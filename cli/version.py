"""truefold's own version, found without importing torch."""

from __future__ import annotations

from importlib import metadata


def own_version() -> str:
    try:
        return metadata.version("truefold")
    except metadata.PackageNotFoundError:
        return "a checkout"

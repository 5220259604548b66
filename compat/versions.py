"""The installed versions of torch and Triton, found without importing either."""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

# Every name under which the `triton` package is distributed.
_TRITON_DISTRIBUTIONS = (
    "triton",
    "pytorch_triton",
    "triton_nightly",
    "triton_windows",
    "pytorch_triton_rocm",
    "triton_rocm",
    "pytorch_triton_xpu",
    "triton_xpu",
)

# The latest minor releases in tools/matrix.bzl.
NEWEST_TESTED = {"torch": "2.14", "Triton": "3.9"}


def parse(text: str) -> Version | None:
    """The version in `text`. Where a vendor's suffix breaks the standard, its leading numbers.

    >>> parse("3.1.0+git5fe38ff"), parse("2.1.0-vendor_7"), parse("unknown")
    (<Version('3.1.0+git5fe38ff')>, <Version('2.1.0')>, None)
    """
    try:
        return Version(text)
    except InvalidVersion:
        numbers = re.match(r"\d+(\.\d+)*", text)
        return Version(numbers.group()) if numbers else None


def at_least(version: Version | None, release: str) -> bool:
    """Whether `version` is `release` or later. A dev or local build counts as its release."""
    return version is not None and Version(version.base_version) >= Version(release)


def untested(torch: Version | None, triton: Version | None) -> list[str]:
    """A sentence for each of the two that is of a later minor release than any tested.

    >>> untested(Version("2.14.3"), Version("4.0.0"))
    ['Triton 4.0.0 is newer than any that truefold is tested with (3.9)']
    """
    return [
        f"{name} {version} is newer than any that truefold is tested with ({tested})"
        for (name, tested), version in zip(NEWEST_TESTED.items(), (torch, triton), strict=True)
        if version and version.release[:2] > Version(tested).release
    ]


def package_dir(name: str) -> Path | None:
    """The folder that `import name` would load, or None. A bare folder of that name is not one."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin and spec.has_location else None


@functools.cache
def torch_version() -> Version | None:
    """The version of the torch that is, or would be, imported."""
    if imported := getattr(sys.modules.get("torch"), "__version__", None):
        return parse(str(imported))
    folder = package_dir("torch")
    return _installed_version(folder, ("torch",), "version.py") if folder else None


def triton_version(folder: Path) -> Version | None:
    """The version that the Triton in `folder` claims."""
    return _installed_version(folder, _TRITON_DISTRIBUTIONS, "__init__.py")


def torch_at_least(release: str) -> bool:
    """Whether the installed torch is `release` or later."""
    return at_least(torch_version(), release)


def require_torch(release: str, feature: str) -> None:
    """Raises an error that says which torch `feature` needs, unless that one is installed."""
    if not torch_at_least(release):
        raise RuntimeError(
            f"{feature} needs torch {release} or later, but torch {torch_version()} is installed"
        )


def _installed_version(folder: Path, distributions: tuple[str, ...], module: str) -> Version | None:
    # Only metadata beside the package describes it: another copy may lie further down the path.
    recorded = [
        parse(metadata.stem.partition("-")[2])
        for name in distributions
        for metadata in sorted(folder.parent.glob(f"{name}-*.dist-info"))
    ]
    if len(recorded) == 1 and recorded[0] is not None:
        return recorded[0]
    # A source build has no metadata there, and distributions that overwrote each other
    # leave several.
    return _declared_version(folder / module) or next(filter(None, recorded), None)


def _declared_version(path: Path) -> Version | None:
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError):
        return None
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id="__version__")], value=ast.Constant(value=text)):
                return parse(str(text))
    return None

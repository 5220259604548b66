"""The source tree, for tests of the repository as a whole."""

import runpy
import shutil
from pathlib import Path

# Under Bazel this file is a link into the checkout.
ROOT = Path(__file__).resolve().parents[2]

# Every top-level folder that is a package. The others hold tests, scripts and pages.
LIBRARIES = sorted(file.parent.name for file in ROOT.glob("*/__init__.py"))

_MATRIX = runpy.run_path(str(ROOT / "tools" / "matrix.bzl"))
LEGS = _MATRIX["LEGS"]


def pins_of(leg):
    """The exact versions that `leg` installs, by package."""
    installs = _MATRIX["BASES"][LEGS[leg]["base"]]["install"] + LEGS[leg]["overlay"]
    return dict(each.split("==") for each in installs if "==" in each)


def sources(library):
    return sorted((ROOT / library).rglob("*.py"))


def copy_to(folder):
    """Copies what a user's build can see, so that building leaves nothing in the checkout."""
    ignore = shutil.ignore_patterns("__pycache__")
    for name in [*LIBRARIES, "tools"]:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    (folder / "truefold_site").symlink_to((ROOT / "truefold_site").readlink())
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder)
    return folder

"""A new process that has what //backends/runtime has, and nothing else of truefold."""

from pathlib import Path

from tests.harness.process import run_python
from truefold import backends

_RUNTIME_TARGET = [
    "backends/__init__.py",
    "backends/runtime",
    "compat/__init__.py",
    "compat/bound_plan.py",
    "compat/driver.py",
    "compat/kernel.py",
    "compat/launcher.py",
    "compat/targets.py",
    "compat/torch_internals/__init__.py",
    "compat/torch_internals/calls",
    "compat/torch_internals/pytree.py",
    "compat/versions.py",
    "symshape",
]

_FORBIDDEN = ("triton", "sympy", "torch._dynamo", "torch._inductor", "transformers")


def run_deployed(code, folder, path=()):
    """Runs `code` there, and checks that it imported no compiler."""
    root = Path(backends.__file__).parent.parent
    for part in _RUNTIME_TARGET:
        link = folder / "site" / "truefold" / part
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(root / part)
    check = f"""
import importlib.util, sys
assert not [name for name in {_FORBIDDEN} if name in sys.modules]
assert importlib.util.find_spec("truefold.backends.compiler") is None
"""
    only = ":".join(map(str, [folder / "site", *path]))
    return run_python(code + check, PYTHONPATH=only, TRITON_INTERPRET=None)

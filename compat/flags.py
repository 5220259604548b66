"""Feature flags: decided from the installed versions, confirmed, and open to being turned off."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from packaging.version import Version

from truefold.compat import probe, toolchain, versions

# The first release with each feature in the form that we use. The interpreter is older, but gave
# wrong answers. So are scans, which had no `reverse`, and `tl.dot`, which had no `input_precision`.
_TRITON_SINCE = {
    "triton": "2.0",
    "tl_reduce": "2.1",
    "tl_propagate_nan": "3.0",
    "tl_scan": "3.0",
    "tl_sort": "3.0",
    "tl_dot": "3.0",
    "tl_inline_asm": "3.0",
    "interpreter": "3.2",
    "dependent_launch": "3.4",
    "tl_batched_dot": "3.5",  # 3.0 aborts on it. This is the first on which it is tested.
}
_TORCH_SINCE = {"custom_ops": "2.4", "aten_override": "2.9"}
_NAMES = (*_TRITON_SINCE, *_TORCH_SINCE)

# What goes off with a feature. Without `tl_reduce`, source must suit Triton 2.0.0.
_DEPENDENTS = {
    "triton": tuple(_TRITON_SINCE),
    "tl_reduce": tuple(name for name in _TRITON_SINCE if name not in ("triton", "interpreter")),
}


@dataclass(frozen=True)
class Features:
    """What the installed torch and Triton can do, less what has been turned off.

    Attributes:
        torch_version: None if there is no torch.
        triton_version: What Triton claims; None if there is none.
        triton: A Triton that imports and compiles.
        tl_reduce: `tl.reduce`. Without it, kernels fold a block by mask-and-sum.
        tl_propagate_nan: A one-instruction maximum and minimum that keep NaN.
        interpreter: An interpreter that can run our kernels on the CPU.
        custom_ops: `torch.library.custom_op`, through which torch.compile and torch.export
            see our operations.
        aten_override: Replacing an ATen kernel, with a way back to the original.
        triton_problem: Why `triton` is False; None when it is True.
        fingerprint: All the flags and the Triton build, as text. Caches are keyed by it.
        tl_scan: `tl.associative_scan`, of several blocks and in either direction.
        tl_sort: `tl.sort`.
        tl_dot: `tl.dot`, with an accumulator and `input_precision`.
        tl_inline_asm: `tl.inline_asm_elementwise`.
        dependent_launch: Programmatic dependent launch. It also needs sm_90 or later.
        tl_batched_dot: `tl.dot` of batches of matrices, in a pipelined loop.
    """

    torch_version: Version | None
    triton_version: Version | None
    triton: bool
    tl_reduce: bool
    tl_propagate_nan: bool
    interpreter: bool
    custom_ops: bool
    aten_override: bool
    triton_problem: str | None
    fingerprint: str = field(repr=False)
    tl_scan: bool = False
    tl_sort: bool = False
    tl_dot: bool = False
    tl_inline_asm: bool = False
    dependent_launch: bool = False
    tl_batched_dot: bool = False


# `os.environ.get` takes most of a microsecond on a miss, and every reduction asks for the flags.
_environ = getattr(os.environ, "_data", os.environ)
_DISABLE = (
    "TRUEFOLD_DISABLE" if _environ is os.environ else os.environ.encodekey("TRUEFOLD_DISABLE")
)

_overrides: list[dict[str, bool]] = []
_overrides_lock = threading.Lock()
# The flags under the current overrides, for each value of TRUEFOLD_DISABLE.
_current: dict[object, Features] = {}


def features() -> Features:
    """The flags in force. Neither torch nor Triton is imported into this process.

    Raises:
        ValueError: $TRUEFOLD_DISABLE names an unknown feature.
    """
    disabled = _environ.get(_DISABLE)
    try:
        return _current[disabled]
    except KeyError:
        _installed()  # The slow part, outside the lock.
    with _overrides_lock:
        names = os.fsdecode(disabled or "").replace(",", " ").split()
        settings = dict.fromkeys(_known(names, "TRUEFOLD_DISABLE"), False)
        for layer in _overrides:
            settings.update(layer)
        found = _current[disabled] = _without(frozenset(n for n in settings if not settings[n]))
    return found


@contextlib.contextmanager
def override(**settings: bool) -> Iterator[Features]:
    """Turns features off for a block, in the whole process, so that autograd's threads see it.

    `True` undoes an outer override or $TRUEFOLD_DISABLE. It cannot add what is not installed.

    Raises:
        ValueError: A name is unknown, or a feature set to True is not installed.
    """
    for name in _known(settings, "override"):
        if not isinstance(settings[name], bool):
            raise TypeError(f"override: {name} must be True or False, got {settings[name]!r}")
        if settings[name] and not getattr(installed := _installed(), name):
            raise ValueError(
                f"override: cannot turn {name} on, as torch {installed.torch_version} "
                f"with Triton {installed.triton_version} does not have it"
            )
    with _overrides_lock:
        _overrides.append(settings)
        _current.clear()
    try:
        yield features()
    finally:
        with _overrides_lock:
            # By identity, since blocks in different threads need not end in order.
            _overrides[:] = [layer for layer in _overrides if layer is not settings]
            _current.clear()


def _known(names: Iterable[str], where: str) -> list[str]:
    names = list(names)
    for name in names:
        if name not in _NAMES:
            raise ValueError(
                f"{where}: unknown feature {name!r}; the features are {', '.join(_NAMES)}"
            )
    return names


@functools.cache
def _installed() -> Features:
    torch_version, folder = versions.torch_version(), versions.package_dir("triton")
    triton_version = versions.triton_version(folder) if folder else None
    present: frozenset[str] = frozenset()
    if folder is None:
        problem = "Triton is not installed"
    elif triton_version is None:
        problem = f"the Triton in {folder} states no version"
    elif not versions.at_least(triton_version, _TRITON_SINCE["triton"]):
        problem = f"Triton {triton_version} is older than {_TRITON_SINCE['triton']}"
    elif (findings := probe.examine(folder)).failure:
        problem = f"Triton {triton_version} fails to import: {findings.failure}"
    elif "triton" not in findings.present:
        problem = f"the module that claims to be Triton {triton_version} has no kernel language"
    else:
        problem, present = None, findings.present
    flags = {
        name: name in present and versions.at_least(triton_version, since)
        for name, since in _TRITON_SINCE.items()
    } | {name: versions.at_least(torch_version, since) for name, since in _TORCH_SINCE.items()}
    stamp = hashlib.sha256(toolchain.stamp(folder).encode()).hexdigest()[:16] if folder else ""
    build = f"torch {torch_version}, Triton {triton_version} {stamp}"
    return Features(
        torch_version, triton_version, **flags, triton_problem=problem, fingerprint=build
    )


@functools.cache
def _without(turned_off: frozenset[str]) -> Features:
    installed = _installed()
    off = {name for name in _NAMES if name in turned_off or not getattr(installed, name)}
    off.update(*(_DEPENDENTS.get(name, ()) for name in off))
    problem = installed.triton_problem or ("Triton is turned off" if "triton" in off else None)
    flags = {name: name not in off for name in _NAMES}
    return dataclasses.replace(
        installed,
        **flags,  # type: ignore[arg-type]
        triton_problem=problem,
        fingerprint=f"{installed.fingerprint} without {sorted(off)}",
    )

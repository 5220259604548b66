"""A suite that tells a backend's author whether it keeps the contract."""

from __future__ import annotations

import copy
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truefold.backends.compiler.conformance_models import CASES, WIDTH, Case
from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.lowering import lower
from truefold.backends.runtime.backend import BACKENDS
from truefold.backends.runtime.errors import BackendUnavailableError
from truefold.backends.runtime.loading import load
from truefold.backends.runtime.module import LoweredModule
from truefold.compat.torch_internals.graphs import export

_MAX_BATCH = 300

_LAYOUTS: list[Callable[[Tensor], Tensor]] = [
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
]


@dataclass
class ConformanceReport:
    """What the suite found. It is true when something passed and nothing failed.

    Attributes:
        passed: The checks that held, each as "model: check".
        declined: The models that the backend refused with a LoweringError, which is allowed.
        failed: The checks that did not hold, each with what went wrong.
    """

    passed: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.passed) and not self.failed

    def __str__(self) -> str:
        lines = [f"{len(self.passed)} checks passed, {len(self.failed)} failed"]
        lines += [f"declined {name}" for name in self.declined]
        return "\n".join([*lines, *(f"FAILED {name}: {why}" for name, why in self.failed.items())])


def check_conformance(
    backend: str,
    compile_spec: Mapping[str, Any] | None = None,
    *,
    models: Sequence[str] | None = None,
    tolerance: float = 1e-4,
) -> ConformanceReport:
    """Lowers small models to `backend`, and compares it with eager torch in many situations.

    >>> print(check_conformance("reference", models=["perceptron"]))
    7 checks passed, 0 failed

    Args:
        backend: A registered name. It must be available.
        compile_spec: Its options.
        models: The names of the models to try; by default, all.
        tolerance: The relative and the absolute error that a result may have.
    """
    BACKENDS.get(backend)
    if unknown := [name for name in models or () if name not in CASES]:
        raise ValueError(f"there is no model {unknown[0]!r}; the models are {', '.join(CASES)}")
    report = ConformanceReport()
    for name in CASES if models is None else models:
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            trial = _Trial(CASES[name], backend, compile_spec, Path(folder), tolerance)
            # Calls that update a buffer race in eager torch too.
            stateful = any(list(model.buffers()) for model in trial.models.values())
            for check in (*_CHECKS, *([] if stateful else [_threads])):
                label = f"{name}: {check.__name__.strip('_').replace('_', ' ')}"
                try:
                    check(trial)
                except LoweringError:
                    report.declined.append(name)
                except BackendUnavailableError:
                    raise
                except Exception as error:
                    report.failed[label] = f"{type(error).__name__}: {' '.join(str(error).split())}"
                else:
                    report.passed.append(label)
                if trial.lowered is None:
                    break
    return report


class _Trial:
    """One model and its lowered module. Each check works on copies of both."""

    def __init__(self, case: Case, backend: str, spec: Any, folder: Path, tolerance: float) -> None:
        built = case.build()
        self.models = built if isinstance(built, dict) else {"forward": built}
        self.case, self.folder, self.tolerance = case, folder, tolerance
        tensors = [torch.randn(5, WIDTH) for _ in range(case.tensors)]
        shapes: Any = torch.export.ShapesCollection()
        for tensor in tensors:
            shapes[tensor] = {0: torch.export.Dim("batch", min=1, max=_MAX_BATCH)}
        programs = {
            name: torch.export.export(model, *case.arrange(*tensors), dynamic_shapes=shapes)
            for name, model in copy.deepcopy(self.models).items()
        }
        self.lower: Callable[[], LoweredModule] = lambda: lower(programs, backend, spec)
        self.lowered: LoweredModule | None = None

    def copies(self) -> tuple[LoweredModule, dict[str, torch.nn.Module]]:
        assert self.lowered is not None
        return copy.deepcopy(self.lowered), copy.deepcopy(self.models)

    def calls(
        self,
        module: LoweredModule,
        models: Mapping[str, torch.nn.Module],
        batch: int,
        layout: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> Iterator[tuple[Any, Any]]:
        """For each method, our results and inputs after a call, and eager torch's."""
        for name, model in models.items():
            theirs = [torch.randn(batch, WIDTH) for _ in range(self.case.tensors)]
            ours = [layout(x.to(module.device, copy=True)) for x in theirs]
            args, kwargs = self.case.arrange(*ours)
            got = getattr(module, name)(*args, **kwargs)
            args, kwargs = self.case.arrange(*theirs)
            with torch.no_grad():
                expected = model(*args, **kwargs)
            yield [got, ours], [expected, theirs]

    def compare(self, pairs: Any) -> None:
        for got, expected in pairs:
            ours, theirs = export.leaves(got), export.leaves(expected)
            limits = {"rtol": self.tolerance, "atol": self.tolerance}
            torch.testing.assert_close(ours, theirs, check_device=False, **limits)  # type: ignore[arg-type]


def _lowering(trial: _Trial) -> None:
    lowered = trial.lower()
    lowered.prepare()
    trial.lowered = lowered


def _every_size(trial: _Trial) -> None:
    module, models = trial.copies()
    for batch in (5, 1, 2, 17, _MAX_BATCH):
        trial.compare(trial.calls(module, models, batch))


def _any_strides(trial: _Trial) -> None:
    module, models = trial.copies()
    for layout in _LAYOUTS:
        trial.compare(trial.calls(module, models, 6, layout))


def _results_outlive_later_calls(trial: _Trial) -> None:
    module, models = trial.copies()
    trial.compare([pair for _ in range(4) for pair in trial.calls(module, models, 4)])


def _copies_keep_the_state(trial: _Trial) -> None:
    module, models = trial.copies()
    trial.compare(trial.calls(module, models, 3))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        module.release()
        trial.compare(trial.calls(twin, copy.deepcopy(models), 3))


def _saved_and_loaded(trial: _Trial) -> None:
    module, models = trial.copies()
    first, second = trial.folder / "first.tfold", trial.folder / "second.tfold"
    module.save(first)
    trial.lower().save(second)
    if first.read_bytes() != second.read_bytes():
        raise AssertionError("lowering the same program twice gave different files")
    trial.compare(trial.calls(module, models, 3))
    module.save(first)
    trial.compare(trial.calls(load(first), models, 7))


def _threads(trial: _Trial) -> None:
    module, models = trial.copies()
    with ThreadPoolExecutor(4) as pool:
        batches = [2, 3] * 8
        for pairs in pool.map(lambda batch: list(trial.calls(module, models, batch)), batches):
            trial.compare(pairs)


_CHECKS = (
    _lowering,
    _every_size,
    _any_strides,
    _results_outlive_later_calls,
    _copies_keep_the_state,
    _saved_and_loaded,
)

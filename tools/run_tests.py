"""Runs the tests on every leg of the matrix, then the linters. It installs what it needs."""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

import outcomes
import programs
from environments import LEGS, InstallError, leg_python, tools_dir
from outcomes import Outcome

ROOT = Path(__file__).resolve().parent.parent
_LINT = "lint"
_LINT_LEG = "no_triton"  # It has ruff and mypy, and is the smallest to install.
_DEEP_LEG = "newest"
_DOWNSTREAM = Path("tests/integration/test_downstream.py")

Step = tuple[str, Callable[[], Outcome]]


def files_of(leg: str, only: Sequence[str] = ("",)) -> list[Path]:
    """The test files that `leg` runs, of those whose path under tests/ starts with an `only`."""
    tests = ROOT / "tests"
    return [
        file.relative_to(ROOT)
        for file in sorted(tests.rglob("test_*.py"))
        if (path := file.relative_to(tests).as_posix()).startswith(tuple(LEGS[leg]["tests"]))
        and path.startswith(tuple(only))
    ]


def with_bazel(
    bazel: programs.Program, leg: str, files: Sequence[Path], caches: dict[str, str]
) -> Outcome:
    # By name as well, so that a file which no BUILD file lists is an error.
    targets = [f"//{file.parent}:{file.stem}" for file in files]
    everything = ["//..."] if files == files_of(leg) else []
    with tempfile.TemporaryDirectory() as folder:
        events = Path(folder, "events.json")
        options = [
            f"--config={leg}",
            "--keep_going",
            "--noshow_progress",
            "--show_result=0",
            f"--build_event_json_file={events}",
            *(f"--test_env={name}" for name in caches),
            *(f"--sandbox_writable_path={path}" for path in caches.values()),
        ]
        command = [bazel.path, "test", *options, *everything, *targets]
        done = subprocess.run(command, cwd=ROOT, env=bazel.env | caches | _bazel_9(files))
        return outcomes.of_bazel(events, targets).given(done.returncode == 0, "bazel test")


def with_pytest(python: Path, leg: str, files: Sequence[Path], caches: dict[str, str]) -> Outcome:
    """As Bazel would run them: a process for each file, and a file on each core."""
    env = os.environ | caches | {"OMP_NUM_THREADS": "1", "TRUEFOLD_LEG": leg}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tools" / "site")])
    env["TRUEFOLD_TEST_DEPTH"] = "deep" if leg == _DEEP_LEG else "brief"

    def run(file: Path) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            done = subprocess.run(
                [python, "tools/pytest_main.py", file, f"--basetemp={folder}/tmp"],
                cwd=ROOT,
                env=env | {"XML_OUTPUT_FILE": str(report)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            outcome = outcomes.of_file(str(file), report, done.returncode == 0)
        print(f"{done.stdout if outcome.failures else ''}{file}: {outcome}", flush=True)
        return outcome

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return outcomes.total(pool.map(run, files))


def leg_steps(legs: Sequence[str], only: Sequence[str], use_bazel: bool) -> Iterator[Step]:
    """A step for each leg, as soon as it is installed. The others go on installing meanwhile."""
    with ThreadPoolExecutor(len(legs)) as pool:
        installs = {pool.submit(leg_python, leg): leg for leg in legs}
        bazel = programs.find("bazel") if use_bazel else None
        if use_bazel and bazel is None:
            print("No Bazel 7 is on PATH or can be installed, so pytest runs the same tests.")
        caches = _caches()

        def test(install: Future[Path]) -> Outcome:
            leg, python = installs[install], install.result()
            if bazel:
                return with_bazel(bazel, leg, files_of(leg, only), caches)
            return with_pytest(python, leg, files_of(leg, only), caches)

        for install in as_completed(installs):
            yield installs[install], functools.partial(test, install)


def lint_steps() -> Iterator[Step]:
    yield "ruff check", lambda: _module("ruff", "check", "--output-format=concise", ".")
    yield "ruff format", lambda: _module("ruff", "format", "--check", ".")
    yield "mypy", lambda: _module("mypy")
    yield "buildifier", lambda: _program("buildifier", "-mode=check", "-lint=warn", "-r", ".")
    workflows = sorted(map(str, ROOT.glob(".github/workflows/*.yml")))
    yield "actionlint", lambda: _program("actionlint", *workflows)


def run_steps(steps: Iterator[Step]) -> bool:
    """Runs every step, whatever the others do, and prints a summary. True if all is well."""
    rows, overall = [], Outcome()
    for name, step in steps:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        try:
            outcome = step()
        except InstallError as error:
            print(error)
            outcome = Outcome(failures=("its installation",))
        rows.append(f"{name:<12} {time.monotonic() - start:5.0f} s  {outcome}")
        rows.extend(f"    FAILED {failure}" for failure in outcome.failures)
        overall += outcome
    print("\n== summary", *rows, overall, sep="\n", flush=True)
    return not overall.failures


def _caches() -> dict[str, str]:
    """The folders that all targets share, by the variable that names each."""
    # Empty, so that each run compiles every kernel that it tests.
    kernels = tools_dir() / "test-kernels"
    shutil.rmtree(kernels, ignore_errors=True)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    models = Path(os.environ.get("HF_HOME") or cache / "huggingface").absolute()
    for folder in (kernels, models):
        folder.mkdir(parents=True, exist_ok=True)
    return {"TRUEFOLD_CACHE_DIR": str(kernels), "HF_HOME": str(models)}


def _bazel_9(files: Sequence[Path]) -> dict[str, str]:
    """The variable that names Bazel 9, if one of `files` builds with it and it can be had."""
    program = _DOWNSTREAM in files and programs.find("bazel9")
    return {"TRUEFOLD_BAZEL9": program.path} if program else {}


def _module(name: str, *arguments: str) -> Outcome:
    return _check(name, leg_python(_LINT_LEG), "-m", name, *arguments)


def _program(name: str, *arguments: str) -> Outcome:
    if program := programs.find(name):
        return _check(name, program.path, *arguments)
    print(f"Skipped: {name} is not on PATH, and conda-forge's cannot be installed.")
    return Outcome(skipped=1)


def _check(name: str, *command: str | Path) -> Outcome:
    failed = subprocess.run(command, cwd=ROOT).returncode
    return Outcome(failures=(name,)) if failed else Outcome(passed=1)


def main(arguments: Sequence[str]) -> int:
    parts = [*LEGS, _LINT]
    parser = argparse.ArgumentParser("tools/test", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; default all")
    parser.add_argument(
        "--only", action="append", metavar="PREFIX", help="just the files tests/PREFIX*; repeatable"
    )
    parser.add_argument("--pytest", action="store_true", help="use pytest even if there is Bazel")
    given = parser.parse_intermixed_args(arguments)
    if unknown := [part for part in given.parts if part not in parts]:
        parser.error(f"unknown part {unknown[0]!r}; the parts are {', '.join(parts)}")
    chosen = given.parts or (list(LEGS) if given.only else parts)
    only = [prefix.removeprefix("tests/") for prefix in given.only or [""]]
    legs = [leg for leg in LEGS if leg in chosen and files_of(leg, only)]
    for prefix in only if given.only else ():
        if not any(files_of(leg, [prefix]) for leg in legs):
            parser.error(f"none of these legs runs a file tests/{prefix}*")

    def steps() -> Iterator[Step]:
        if legs:
            yield from leg_steps(legs, only, use_bazel=not given.pytest)
        if _LINT in chosen:
            yield from lint_steps()

    return 0 if run_steps(steps()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Counts what passed, failed and was skipped, from pytest's and Bazel's own reports."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


@dataclass(frozen=True)
class Outcome:
    """The counts of some tests or checks, with the name of each that failed."""

    passed: int = 0
    failures: tuple[str, ...] = ()
    skipped: int = 0

    def __add__(self, other: Outcome) -> Outcome:
        return Outcome(
            self.passed + other.passed, self.failures + other.failures, self.skipped + other.skipped
        )

    def __str__(self) -> str:
        return f"{self.passed} passed, {len(self.failures)} failed, {self.skipped} skipped"

    def given(self, succeeded: bool, name: str) -> Outcome:
        """With a failure of `name` if its process failed and no test accounts for that."""
        return self if succeeded or self.failures else self + Outcome(failures=(name,))


def total(outcomes: Iterable[Outcome]) -> Outcome:
    return sum(outcomes, Outcome())


def of_file(name: str, report: Path, succeeded: bool) -> Outcome:
    """One test file's outcome, from its JUnit report. A crash may have left none."""
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return Outcome(failures=(name,))
    return total(_of_case(name, case) for case in cases).given(succeeded, name)


def of_bazel(events: Path, targets: Iterable[str]) -> Outcome:
    """The outcome of a Build Event Protocol file. Any of `targets` that it lacks has failed."""
    outcome, missing = Outcome(), set(targets)
    for line in events.read_text().splitlines() if events.exists() else ():
        event = json.loads(line)
        if result := event.get("testResult"):
            files = {file["name"]: file["uri"] for file in result.get("testActionOutput", ())}
            report = Path(unquote(urlparse(files.get("test.xml", "")).path))
            label = event["id"]["testResult"]["label"]
            outcome += of_file(label, report, result.get("status") == "PASSED")
            missing.discard(label)
    return outcome + Outcome(failures=tuple(f"{label} did not run" for label in sorted(missing)))


def _of_case(file: str, case: ElementTree.Element) -> Outcome:
    kinds = {child.tag for child in case}
    if kinds & {"failure", "error"}:
        return Outcome(failures=(f"{file} {case.get('name')}",))
    return Outcome(skipped=1) if "skipped" in kinds else Outcome(passed=1)

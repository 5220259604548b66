"""Runs pytest on one test file, as a Bazel test."""

import os
import sys

import pytest


class _Skips:
    """Notes whether a file skipped itself as it was imported."""

    seen = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.seen |= report.skipped


def main(arguments: list[str]) -> int:
    # The caller supplies the import path, so that an undeclared dependency fails.
    options = ["-p", "no:cacheprovider", "-o", "pythonpath="]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        options.append(f"--junitxml={report}")
    if selection := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        options += ["-k", selection]  # Bazel's --test_filter.
    skips = _Skips()
    status = pytest.main([*options, *arguments], plugins=[skips])
    # A file that holds no test at all is still a failure.
    excused = status == pytest.ExitCode.NO_TESTS_COLLECTED and (skips.seen or selection)
    return 0 if excused else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Runs pytest as a Bazel test."""

import os
import sys

import pytest

if __name__ == "__main__":
    # Bazel supplies the import path, so that an undeclared dependency fails.
    options = ["-p", "no:cacheprovider", "-o", "pythonpath="]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        options.append(f"--junitxml={report}")
    sys.exit(pytest.main([*options, *sys.argv[1:]]))

"""Runs the module that the first argument names, from where `bazel run` was typed."""

import os
import runpy
import sys

if __name__ == "__main__":
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)

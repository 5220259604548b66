load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "harness",
    testonly = True,
    srcs = ["conftest.py"] + glob(["harness/*.py"]),
    visibility = ["//tests:__subpackages__"],
    # Its pytest plugin audits every test.
    deps = ["//frameguard"],
)

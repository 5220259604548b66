load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "scenes",
    testonly = True,
    srcs = [
        "conftest.py",
        "scenes.py",
    ],
    deps = ["//frameguard"],
)

pytest_tests(
    name = "frameguard",
    srcs = glob(["test_*.py"]),
    deps = [":scenes"],
)

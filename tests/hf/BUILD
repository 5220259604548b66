load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "models",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["test_*.py"],
    ),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//hf",
        "//tests/backends:programs",
    ],
)

pytest_tests(
    name = "hf",
    srcs = glob(["test_*.py"]),
    deps = [
        ":models",
        "//cli",
        "//tests/integration/optim:ranks",
    ],
)

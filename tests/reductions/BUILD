load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "support",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["test_*.py"],
    ),
    visibility = ["//tests:__subpackages__"],
    deps = ["//reductions"],
)

pytest_tests(
    name = "reductions",
    srcs = glob(["test_*.py"]),
    deps = [":support"],
)

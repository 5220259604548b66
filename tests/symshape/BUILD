load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "programs",
    testonly = True,
    srcs = ["programs.py"],
)

pytest_tests(
    name = "core",
    srcs = [
        "test_against_python.py",
        "test_against_z3.py",
        "test_env.py",
        "test_numbers.py",
    ],
    data = glob(["data/*"]),
    deps = [
        ":programs",
        "//symshape",
    ],
)

pytest_tests(
    name = "bridge",
    srcs = ["test_torch.py"],
    deps = [
        "//compat:torch_internals",
        "//symshape",
        "//symshape:torch_bridge",
    ],
)

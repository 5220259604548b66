load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "programs",
    testonly = True,
    srcs = [
        "architectures.py",
        "compiling.py",
        "decoders.py",
        "programs.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//backends/compiler",
        "//backends/runtime:generation",
    ],
)

py_library(
    name = "files",
    testonly = True,
    srcs = ["files.py"],
    data = glob(["data/*"]),
)

# With no other dependency, this shows that the runtime stands alone.
pytest_tests(
    name = "runtime",
    srcs = ["test_file.py"],
    deps = [
        ":files",
        "//backends/runtime",
    ],
)

pytest_tests(
    name = "compiler",
    srcs = glob(
        ["test_*.py"],
        exclude = ["test_file.py"],
    ),
    deps = [
        ":files",
        ":programs",
        "//bench",
        "//tests/reductions:support",
    ],
)

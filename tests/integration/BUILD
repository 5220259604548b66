load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

_LIBRARIES = [
    "//cli",
    "//frameguard",
    "//optim",
    "//reductions",
    "//symshape:torch_bridge",
]

py_library(
    name = "checkout",
    testonly = True,
    srcs = [
        "checkout.py",
        "imports.py",
        "workspaces.py",
    ],
)

py_library(
    name = "public_names",
    testonly = True,
    srcs = ["public_names.py"],
    data = ["public_names.txt"],
    deps = _LIBRARIES,
)

pytest_tests(
    name = "example",
    srcs = [
        "test_fine_tune.py",
        "test_language_model.py",
    ],
    deps = [
        "//examples",
        "//tests/hf:models",
    ],
)

pytest_tests(
    name = "interface",
    srcs = ["test_public_names.py"],
    deps = [":public_names"],
)

# These read the checkout itself, to find what no BUILD file lists. `external` keeps Bazel from
# reusing their results.
pytest_tests(
    name = "repository",
    srcs = [
        "test_boundaries.py",
        "test_cards.py",
        "test_claims.py",
        "test_configuration.py",
        "test_docs.py",
        "test_downstream.py",
        "test_install.py",
        "test_leg.py",
        "test_tools.py",
    ],
    tags = ["external"],
    deps = [":checkout"] + _LIBRARIES,
)

load("@rules_python//python:defs.bzl", "py_library")
load("//tools:program.bzl", "module_binary")

py_library(
    name = "examples",
    srcs = glob(["*.py"]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//backends/compiler",
        "//frameguard",
        "//optim",
        "//reductions",
        "//symshape",
    ],
)

[module_binary(
    name = script.removesuffix(".py"),
    deps = [":examples"],
) for script in glob(["*.py"])]

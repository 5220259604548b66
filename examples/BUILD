load("//tools:scripts.bzl", "scripts")

scripts(
    name = "examples",
    srcs = glob(["*.py"]),
)

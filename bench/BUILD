load("//tools:scripts.bzl", "scripts")

scripts(
    name = "bench",
    srcs = glob(["*.py"]),
)

load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "runtime",
    srcs = glob(
        ["**/*.py"],
        exclude = ["generation/**"],
    ),
    visibility = ["//:backends_runtime_users"],
    deps = [
        "//backends",
        "//compat:launcher",
        "//compat:torch_calls",
        "//symshape",
    ],
)

# For text it also needs the `tokenizers` and `jinja2` packages.
truefold_library(
    name = "generation",
    srcs = glob(["generation/*.py"]),
    visibility = ["//:backends_runtime_users"],
    deps = [":runtime"],
)

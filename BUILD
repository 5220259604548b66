load("//tools:library.bzl", "redirect", "users")

exports_files(["pyproject.toml"])

redirect(
    name = "redirect",
    visibility = ["//truefold_site:__subpackages__"],
)

# The dependency table: which of our libraries may use each part. Everything else, from
# our tests to a downstream workspace, may use them all.
LIBRARIES = [
    "backends",
    "backends/compiler",
    "backends/runtime",
    "compat",
    "frameguard",
    "hf",
    "kernelgen",
    "optim",
    "reductions",
    "symshape",
]

[users(
    name = part + "_users",
    allowed = allowed,
    libraries = LIBRARIES,
) for part, allowed in {
    "backends": [
        "backends",
        "hf",
    ],
    "backends_runtime": [
        "backends",
        "backends/compiler",
        "hf",
    ],
    "compat": [
        "backends/compiler",
        "kernelgen",
        "optim",
        "reductions",
    ],
    "frameguard": ["backends/compiler"],
    "hf": [],
    "kernelgen": [
        "backends/compiler",
        "optim",
        "reductions",
    ],
    "launcher": [
        "backends/compiler",
        "backends/runtime",
        "kernelgen",
        "optim",
        "reductions",
    ],
    "optim": ["hf"],
    "reductions": [
        "backends/compiler",
        "hf",
    ],
    "symshape": [
        "backends/compiler",
        "backends/runtime",
    ],
    "torch_internals": LIBRARIES,
}.items()]

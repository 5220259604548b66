"""The support matrix: what each leg installs, and which tests it runs.

Bazel loads this file and `tools/environments.py` reads it, so it holds only what
Starlark and Python have in common.
"""

_TEST_TOOLS = [
    "absl-py",
    "expecttest",
    "hypothesis",
    "packaging",
    "pytest",
    "safetensors",
    "setuptools<80",
    "tqdm",
]

# A base is a whole virtual environment. Legs share bases, since a torch is gigabytes.
BASES = {
    "torch2_0": {
        "install": _TEST_TOOLS + ["torch==2.0.1", "triton==2.0.0", "numpy<2"],
        "remove": [],
    },
    "torch2_4": {
        "install": _TEST_TOOLS + ["torch==2.4.0", "triton==3.0.0", "numpy<2"],
        "remove": [],
    },
    "torch2_9": {
        "install": _TEST_TOOLS + ["torch==2.9.0", "triton==3.5.0", "numpy<2.4"],
        "remove": [],
    },
    "torch2_11": {
        # Beside numpy 2.4, this interpreter fails on a loop with a run-time bound.
        "install": _TEST_TOOLS + ["torch==2.11.0", "triton==3.6.0", "numpy<2.4"],
        "remove": [],
    },
    "torch2_13": {
        "install": _TEST_TOOLS + [
            "torch==2.13.0",
            "accelerate",
            "lightning",
            "matplotlib",
            "mypy",
            "numpy",
            "peft",
            "ruff",
            "transformers",
            "z3-solver",
        ],
        "remove": ["triton"],
    },
    "torch2_14": {
        "install": _TEST_TOOLS + [
            "torch==2.14.1",
            "triton==3.8.0",
            "accelerate",
            "lightning",
            "matplotlib",
            "mypy",
            "numpy",
            "peft",
            "ruff",
            "transformers",
            "trl",
            "z3-solver",
        ],
        "remove": [],
    },
}

# Every leg checks that it is what it claims to be.
_EVERY_LEG = [
    "compat/test_compiler",
    "compat/test_features",
    "integration/test_leg",
]

# That each feature works with this torch, and the compiler and interpreter with this Triton.
_BRIEF = [
    "compat/test_language",
    "compat/test_launch",
    "compat/test_targets",
    "integration/test_claims",
    "integration/test_leg",
]

_COMPILE_TESTS = _EVERY_LEG + [
    "kernelgen/test_compile",
    "optim/test_compile",
    "reductions/test_compile",
]

# What needs no kernel to run, for the legs that have no interpreter.
_REDUCTIONS_IN_TORCH = [
    "reductions/test_define",
    "reductions/test_fuse",
    "reductions/test_plans",
    "reductions/test_torch_parity",
    "reductions/test_transforms",
]

_INTERPRETED = [
    "compat/test_launch",
    "optim/test_step",
    "reductions/test_cases",
]

# `overlay` is installed on top of the base. `tests` are path prefixes under tests/.
LEGS = {
    "torch2_0": {
        "base": "torch2_0",
        "overlay": [],
        "tests": _COMPILE_TESTS + _REDUCTIONS_IN_TORCH + [
            "compat",
            "frameguard",
            "integration/test_claims",
            "optim",
            "reductions/test_head",
            "reductions/test_sample",
            "reductions/test_scans",
            "reductions/test_topk",
            "symshape",
        ],
    },
    "torch2_4": {
        "base": "torch2_4",
        "overlay": [],
        "tests": _BRIEF + ["backends/test_file", "symshape/test_torch"],
    },
    "torch2_9": {
        "base": "torch2_9",
        "overlay": [],
        "tests": _BRIEF + ["backends/test_lowering", "symshape/test_torch"],
    },
    "torch2_11": {
        "base": "torch2_11",
        "overlay": [],
        "tests": _COMPILE_TESTS + _INTERPRETED + [
            "frameguard",
            "integration/test_claims",
            "kernelgen/test_autograd",
            "optim/test_interface",
            "reductions/test_cross_entropy",
            "reductions/test_fuse",
            "reductions/test_transforms",
        ],
    },
    "no_triton": {
        "base": "torch2_13",
        "overlay": [],
        "tests": [
            "compat",
            "integration/test_claims",
            "integration/test_leg",
            "optim/test_step",
            "reductions/test_fuse",
            "reductions/test_torch_parity",
        ],
    },
    "triton2_1": {
        "base": "torch2_0",
        "overlay": ["triton==2.1.0"],
        "tests": _COMPILE_TESTS,
    },
    "triton2_3": {
        "base": "torch2_0",
        "overlay": ["triton==2.3.1"],
        "tests": _EVERY_LEG + ["kernelgen/test_compile", "optim/test_compile"],
    },
    "triton3_2": {
        "base": "torch2_13",
        "overlay": ["triton==3.2.0", "numpy<2.4"],
        "tests": _COMPILE_TESTS + _INTERPRETED,
    },
    "torch2_14": {
        "base": "torch2_14",
        "overlay": [],
        "tests": _BRIEF + ["reductions/test_cases"],
    },
    "newest": {
        "base": "torch2_14",
        "overlay": ["triton==3.9.0"],
        "tests": [""],
    },
}

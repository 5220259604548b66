name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        part: [torch2_0, torch2_4, torch2_9, torch2_11, no_triton, triton2_1, triton2_3, triton3_2, torch2_14, newest, lint]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # With it, tools/test installs any of Bazel, buildifier and actionlint that PATH lacks.
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/test ${{ matrix.part }}
        env:
          # A torch is gigabytes, and the runner has no room for a second copy.
          PIP_NO_CACHE_DIR: "1"

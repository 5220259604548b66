"""How far property tests go: in depth on one leg of the matrix, briefly on the others."""

import os

DEEP = os.environ.get("TRUEFOLD_TEST_DEPTH") == "deep"


def examples(*, brief, deep):
    return deep if DEEP else brief

import sys

import pytest


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    # It keeps the precision in a singleton, which Trainer uses too.
    yield
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)

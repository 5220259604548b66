import gc

import pytest


@pytest.fixture
def repair():
    """For tests that leak on purpose: call it to put the state back. It also runs afterwards."""
    from truefold import frameguard

    before = frameguard.snapshot()

    def restore():
        if frameguard.snapshot()["inference_mode"]:
            gc.collect()
        before.restore()

    yield restore
    restore()

"""A run that a release began goes on exactly."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from tests.optim import released
from tests.optim.reference import assert_same_bits, everything
from truefold import compat, optim
from truefold.compat.torch_internals import optimizer as internals

DATA = Path(__file__).parent / "data"
BITS = json.loads((DATA / "adam_bits.json").read_text())


@pytest.mark.parametrize("name", released.KERNEL_RUNS)
def test_the_kernel_gives_the_recorded_bits(interpreter, name):
    optimizer = released.run(name)
    assert {part.route for part in optim.explain(optimizer)} == {"interpreter"}
    # The release's own bits differ under that interpreter.
    is_3_6 = compat.features().triton_version.release[:2] == (3, 6)
    assert released.digest(optimizer) == BITS["interpreter" + " of Triton 3.6" * is_3_6][name]


def test_torchs_operations_give_the_recorded_bits(cpu):
    if not internals.HAS_FUSED_ADAM or (platform := released.platform()) not in BITS:
        pytest.skip("no bits were recorded with this torch on this kind of CPU")
    assert {name: released.digest(released.run(name)) for name in released.RUNS} == BITS[platform]


def test_a_pickled_optimizer_goes_on(cpu):
    loaded = pickle.loads((DATA / "adamw.pickle").read_bytes())
    ours, theirs = (released.advance(each, [2, 3]) for each in (released.stored(), loaded))
    torch.testing.assert_close(everything(theirs), everything(ours))
    assert loaded.skipped_steps is None


def test_a_state_dict_loads_whole_and_is_saved_with_the_same_keys(cpu):
    saved = torch.load(DATA / "adamw_state.pt")
    groups = [{"params": group["params"]} for group in released.stored().param_groups]
    optimizer = optim.AdamW(groups, skip_nonfinite=True)
    optimizer.load_state_dict(saved)
    again = optimizer.state_dict()
    assert_same_bits(again["state"], saved["state"])
    # torch.distributed.checkpoint refuses a checkpoint that lacks any key that it is asked for.
    assert again["param_groups"] == saved["param_groups"]

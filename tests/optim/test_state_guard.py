"""Steps skip the check of state that nobody has ever had, and never of any other."""

import copy
import gc
import pickle
import weakref
from collections import defaultdict

import pytest
import torch

from tests.optim.reference import Shadow, assert_same_bits, give_gradients, parameters
from truefold import optim
from truefold.compat import versions
from truefold.compat.torch_internals import optimizer as internals


@pytest.fixture
def run(route, monkeypatch):
    """A run of three parameters, whose `steps` tells whether the last one checked the state."""
    checked, layout_check = [], internals.layout_check

    def spy(tensors):
        check, is_state = layout_check(tensors), any(not tensor.dim() for tensor in tensors)
        return lambda *given: checked.append(is_state) or check(*given)

    monkeypatch.setattr(internals, "layout_check", spy)
    params = parameters(route.device, (4, 4), 3, 2)
    shadow = Shadow(optim.AdamW(params, lr=0.1))

    def steps(count, present=params[:2]):
        for _ in range(count):
            checked.clear()
            shadow.optimizer.zero_grad()
            give_gradients(present)
            shadow.step()
        route.check(shadow.optimizer)
        return any(checked)

    shadow.steps, shadow.params = steps, params
    return shadow


@pytest.mark.parametrize("look", [lambda optimizer: optimizer.state, copy.copy])
def test_state_is_checked_from_the_first_look_on(run, look):
    assert not run.steps(4)
    look(run.optimizer)
    gc.collect(0)
    assert run.steps(4)
    run.check()


def test_a_look_before_there_is_any_state_leaves_it_private(run):
    assert not list(run.optimizer.state.items())  # As Lightning does.
    assert not run.steps(4)
    run.check()


@pytest.mark.parametrize("keep", [lambda state: state, lambda state: state.values()])
def test_empty_state_that_is_kept_stays_the_state(run, keep):
    kept = keep(run.optimizer.state)
    assert run.steps(4)
    assert len(kept) == 2
    assert type(pickle.loads(pickle.dumps(run.optimizer.state))) is defaultdict
    run.check()


def test_what_is_put_into_empty_state_stays_there(run):
    run.optimizer.state["note"] = note = {}
    assert run.steps(4)
    assert run.optimizer.state["note"] is note


def test_a_state_dict_follows_the_steps_and_leaves_the_state_private(run):
    run.steps(2)
    saved = run.optimizer.state_dict()
    assert not run.steps(4)
    run.optimizer.load_state_dict(saved)
    assert not run.steps(4)
    assert_same_bits(saved["state"][0], run.optimizer.state[run.params[0]])
    run.check()


def test_nothing_done_to_a_state_dict_moves_the_state(run):
    run.steps(4)
    saved = run.optimizer.state_dict()["state"]
    with pytest.raises(RuntimeError, match="not resizable"):
        saved[0]["exp_avg"].untyped_storage().resize_(0)
    saved[0]["exp_avg"].t_()
    saved[0]["exp_avg_sq"].data = torch.empty(0)
    saved[1]["exp_avg"].share_memory_()
    saved[1].clear()
    assert not run.steps(4)
    run.check()


def test_the_state_can_be_freed_once_no_state_dict_would_dangle(run):
    run.steps(2)
    kept = run.optimizer.state_dict()["state"][0]["exp_avg"][1:]
    state = run.optimizer.state[run.params[0]]
    state["exp_avg_sq"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not resizable"):
        state["exp_avg"].untyped_storage().resize_(0)
    assert kept.data_ptr() == state["exp_avg"][1:].data_ptr()


@pytest.mark.skipif(not versions.torch_at_least("2.1"), reason="torch 2.0 offers no way")
@pytest.mark.parametrize("before", [1, 4])
def test_autograd_notices_a_step_on_a_state_dicts_tensor(run, before):
    run.steps(before)
    moment = run.optimizer.state_dict()["state"][0]["exp_avg"]
    stale = (torch.ones_like(moment, requires_grad=True) * moment).sum()
    run.steps(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.skipif(not versions.torch_at_least("2.1"), reason="torch 2.0 has no such hooks")
def test_a_hook_of_state_dict_gets_the_state_itself(run):
    run.steps(2)
    run.optimizer.register_state_dict_pre_hook(lambda optimizer: optimizer.state.clear())
    run.optimizer.state_dict()
    assert not run.optimizer.state


def test_loading_into_a_fresh_optimizer_leaves_its_state_private(run):
    run.optimizer.load_state_dict(run.optimizer.state_dict())  # As Accelerate does.
    assert not run.steps(4)
    run.check()


def test_loading_does_not_make_private_what_somebody_holds(run):
    run.steps(2)
    moment = run.optimizer.state[run.params[0]]["exp_avg"]
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    assert run.steps(4)
    assert moment is run.optimizer.state[run.params[0]]["exp_avg"]


def test_a_moment_that_is_moved_through_a_weak_reference(run):
    run.steps(1)
    moment = weakref.ref(run.optimizer.state[run.params[0]]["exp_avg"])
    run.steps(9)
    abandoned, contents = moment().data, moment().clone()
    moment().data = moment().clone()
    run.steps(1)
    assert_same_bits(abandoned, contents)
    run.check()


def test_steps_on_private_state_still_see_the_parameters_and_the_groups(run):
    first, second, third = run.params
    group = run.optimizer.param_groups[0]
    assert not run.steps(4)
    for change in (
        lambda: setattr(first, "data", first.data.clone()),
        lambda: setattr(first, "data", first.data.t().contiguous().t()),
        lambda: group["params"].reverse(),
        lambda: group.update(max_grad_norm=0.5, lr=0.2),
        lambda: run.steps(1, [third, second]),
    ):
        change()
        assert not run.steps(4)
    run.check()


def test_assigning_the_state_replaces_it(run):
    run.steps(4)
    run.optimizer.state = torch.optim.AdamW(run.params).state
    run.steps(1)
    assert run.optimizer.state[run.params[0]]["step"] == 1


@pytest.mark.parametrize(("which", "kept"), [("param", 0), ("param", 40), ("grad", 0)])
def test_a_view_of_storage_that_was_cut_short_is_refused(route, which, kept):
    param = torch.ones(16, device=route.device)[8:]
    param.grad = torch.ones(16, device=route.device)[8:]
    optimizer = optim.AdamW([param])
    for _ in range(4):
        optimizer.step()
    (param if which == "param" else param.grad).untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match=f"the storage of its {which} was freed"):
        optimizer.step()

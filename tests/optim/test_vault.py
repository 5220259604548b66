"""Steps skip the check of state that nobody can reach, and never of state that somebody can."""

import pytest
import torch

from tests.optim.reference import Shadow, give_gradients, parameters
from truefold import optim
from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine import plan

pytestmark = pytest.mark.skipif(
    not internals.COUNTS_HOLDERS, reason="this torch cannot count a storage's holders"
)


@pytest.fixture
def run(kernel, monkeypatch):
    """A run of two parameters, of which `steps` tells whether the last was sealed."""
    sealed, run_plan = [], plan.Plan.run

    def spy(self, operands):
        sealed.append(operands.sealed)
        return run_plan(self, operands)

    monkeypatch.setattr(plan.Plan, "run", spy)
    params = parameters(kernel.device, (4, 4), 3, 2)
    shadow = Shadow(optim.AdamW(params, lr=0.1))

    def steps(count, present=params[:2]):
        for _ in range(count):
            shadow.optimizer.zero_grad()
            give_gradients(present)
            shadow.step()
        kernel.check(shadow.optimizer)
        return sealed[-1]

    shadow.steps, shadow.params = steps, params
    steps(1)
    return shadow


def test_untouched_state_is_sealed_until_it_is_asked_for(run):
    assert run.steps(3)
    state = run.optimizer.state[run.params[0]]
    state["exp_avg"] = state["exp_avg"].t().contiguous().t().clone()
    version = state["exp_avg_sq"]._version
    del state
    assert not run.steps(1)
    assert run.steps(3)
    assert run.optimizer.state[run.params[0]]["exp_avg_sq"]._version > version
    run.check()


@pytest.mark.parametrize(
    "hold",
    [
        lambda optimizer, param: optimizer.state,
        lambda optimizer, param: optimizer.state.values(),
        lambda optimizer, param: optimizer.state[param],
        lambda optimizer, param: optimizer.state_dict(),
        lambda optimizer, param: optimizer.state[param]["step"],
        lambda optimizer, param: optimizer.state[param]["exp_avg"].data,
        lambda optimizer, param: optimizer.state[param]["exp_avg"][1:],
        lambda optimizer, param: optimizer.state[param]["exp_avg"].untyped_storage(),
        lambda optimizer, param: optimizer.state[param]["exp_avg"] * param,  # Saved for backward.
    ],
)
def test_any_reference_keeps_it_open(run, hold):
    held = hold(run.optimizer, run.params[0])
    assert not run.steps(5)
    del held
    assert run.steps(4)
    run.check()


def test_sealed_steps_still_see_the_parameters_and_the_groups(run):
    first, second, third = run.params
    group = run.optimizer.param_groups[0]
    assert run.steps(3)
    version, idle_version = first._version, second._version
    assert run.steps(1, [first])
    assert (first._version > version, second._version) == (True, idle_version)
    first.data = first.data.clone()
    group["lr"] = 0.2
    assert run.steps(1)
    for change in (
        lambda: setattr(first, "data", first.data.t().contiguous().t()),
        lambda: group["params"].reverse(),
        lambda: group.update(max_grad_norm=0.5),
        lambda: run.steps(1, [third]),
    ):
        change()
        assert not run.steps(1)
        assert run.steps(4)
    run.check()


def test_assigning_the_state_replaces_it(run):
    assert run.steps(3)
    run.optimizer.state = torch.optim.AdamW(run.params).state
    run.steps(1)
    assert run.optimizer.state[run.params[0]]["step"] == 1

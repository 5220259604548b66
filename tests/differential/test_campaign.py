"""A short campaign, which must find nothing."""

import itertools

import pytest

from tests.differential import campaign, generator, sweep, workers
from tests.differential.checking import check
from tests.differential.program import Batch, Program, Step
from tests.differential.tensors import Input


def tally_of(kind, numbers, device):
    tally = campaign.Tally()
    for number in numbers:
        path, verdicts, seconds = campaign.work(campaign.Job(kind, number, device.type))
        wrong = [f"{each.label}: {each.why}" for each in verdicts if each.status == "wrong"]
        assert not wrong, "\n\n".join(wrong)
        tally.add(kind, path, verdicts, seconds)
    return tally


@pytest.mark.parametrize(("path", "batches"), [("fuse", 12), ("lower", 2), ("compile", 3)])
def test_random_programs_agree_with_eager(kernel_device, path, batches):
    numbers = (each for each in itertools.count() if generator.path_of(each) == path)
    tally = tally_of("programs", itertools.islice(numbers, batches), kernel_device)
    assert tally.total("agreed") >= batches * generator.BATCH * 2 / 3, str(tally)
    assert path == "lower" or tally.total("gradients from a kernel"), str(tally)


@pytest.mark.parametrize(("path", "batches"), [("fuse", 12), ("lower", 2), ("compile", 2)])
def test_a_sample_of_the_sweep_agrees_with_eager(kernel_device, path, batches):
    tally = tally_of("sweep", sweep.shuffled([path])[:batches], kernel_device)
    assert tally.total("agreed") >= batches * sweep.BATCH / 2, str(tally)


def test_an_overflow_between_smooth_16_bit_steps_binds_only_the_backend(kernel_device):
    steps = Step("a", "{0} * -1e9", ("x",)), Step("b", "{0}.mean(1, dtype=float32)", ("a",))
    program = Program("overflow", (Input("x", (5, 17), "float16"),), steps, ("b",))
    for path, excused in (("fuse", True), ("lower", False)):
        (verdict,) = check(Batch((program,), path, mode="no_grad"), kernel_device)
        assert verdict.status == "agreed", verdict.why
        assert ("needed a perturbed reference" in verdict.notes) == excused


def test_a_worker_that_dies_or_raises_loses_only_its_own_job():
    jobs = ["1 + 1", "__import__('os')._exit(3)", "1 / 0", "2 + 2"]
    found = [str(result) for _, result in workers.results(eval, jobs, count=1, seconds=300)]
    assert found[:2] == ["2", "its process ended with status 3"]
    assert "ZeroDivisionError" in found[2]
    assert found[3] == "4"

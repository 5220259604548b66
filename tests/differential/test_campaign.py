"""A short campaign, which must find nothing."""

import itertools
import multiprocessing

import pytest

from tests.differential import campaign, generator, oracle, sweep, workers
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


@pytest.mark.parametrize(("steps", "excused"), [(1, True), (64, False)])
def test_a_gradient_that_underflows_may_be_off_by_its_last_bit(steps, excused):
    x = Input("x", (3, 1100), "float16", seed=852, requires_grad=True)
    program = Program("underflow", (x,), (Step("y", "{0}.expm1().softmax(0)", ("x",)),), ("y",))
    found, expected = (oracle.eager(program, 3, "enable_grad", "cpu") for _ in range(2))
    assert expected.gradients[0][0, 575] == 0
    found.gradients[0][0, 575] = -steps * 2.0**-24
    references = oracle.references(program, 3, Batch((program,), "lower"), "cpu")
    assert (oracle.disagreement(program, found, expected, references) is None) == excused


def test_a_worker_leaves_quietly_if_its_last_result_is_never_read():
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(target=workers._serve, args=(abs, theirs))
    worker.start()
    ours.send(-1)
    assert ours.poll(300)
    ours.close()
    worker.join()
    assert worker.exitcode == 0


def test_a_worker_that_dies_or_raises_loses_only_its_own_job():
    jobs = ["1 + 1", "__import__('os')._exit(3)", "1 / 0", "2 + 2"]
    found = [str(result) for _, result in workers.results(eval, jobs, count=1, seconds=300)]
    assert found[:2] == ["2", "its process ended with status 3"]
    assert "ZeroDivisionError" in found[2]
    assert found[3] == "4"

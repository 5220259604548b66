"""The main example: it learns, its numbers are torch's, and they come from our kernels."""

import codecs
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from examples import language_model as lm
from tests.harness.process import python_env
from truefold import optim

TINY = lm.Config(context=8, width=32, layers=1, batch=4, steps=3)
TEXT = b"the quick brown fox jumps over the lazy dog. " * 12
CPU = torch.device("cpu")


def run(*arguments):
    command = [sys.executable, lm.__file__, *arguments]
    env = python_env(TRITON_INTERPRET=None)
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_it_learns_a_sentence_by_heart(tmp_path):
    (tmp_path / "fox.txt").write_bytes(TEXT)
    sizes = ["--context=16", "--width=32", "--layers=1", "--steps=200", "--sample=24"]
    done = run(f"--text={tmp_path}/fox.txt", "--prompt=the quick ", "--temperature=0.1", *sizes)
    assert done.returncode == 0, done.stderr
    assert "sample: 'the quick brown fox jumps over the'" in done.stdout
    assert "from the file, with no Triton: 'the quick brown fox jumps over the'" in done.stdout
    assert f"lowered to {'triton' if torch.cuda.is_available() else 'reference'}:" in done.stdout
    route = "gpu" if torch.cuda.is_available() else "aten"
    for name in ("cross_entropy", "argmax", "mean"):
        assert f"route of {name}: {route} (" in done.stdout


def test_on_our_kernels_it_scores_and_decodes_as_torch_does(kernel_device):
    corpus = lm.split(TEXT, TINY.context)
    model, optimizer, losses = lm.train(corpus, TINY, device=kernel_device, progress=False)
    route = "gpu" if kernel_device.type == "cuda" else "interpreter"
    assert {each.route for each in lm.routes(model, corpus.held_out).values()} == {route}
    assert {part.route for part in optim.explain(optimizer)} == {route}

    windows = corpus.held_out.unfold(0, 9, 8).to(kernel_device, torch.long)
    logits, targets = model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
    expected = F.cross_entropy(logits, targets), (logits.argmax(-1) == targets).float().mean()
    assert lm.evaluate(model, corpus.held_out) == pytest.approx([x.item() for x in expected])
    choice = model(torch.tensor([list(b"the")], device=kernel_device))[0, -1].argmax()
    assert lm.sample(model, b"the", 1) == bytes([choice])

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        by_torch = lm.train(corpus, TINY, device=CPU, progress=False).losses
    assert losses == pytest.approx(by_torch, rel=1e-4)


def test_a_seed_fixes_the_run_and_options_reach_the_optimizer():
    def train(**options):
        return lm.train(lm.split(TEXT, 8), TINY, device=CPU, progress=False, **options)

    assert train(seed=1).losses == train(seed=1).losses != train(seed=2).losses
    model, optimizer, losses = train(seed=1, dtype=torch.bfloat16, rounding="kahan")
    assert model.head.weight.dtype == torch.bfloat16
    assert optimizer.param_groups[0]["rounding"] == "kahan"
    assert losses == pytest.approx(train(seed=1).losses, rel=0.01)


def test_a_sample_is_drawn_and_its_seed_repeats_it():
    model = lm.Transformer(TINY).eval()
    texts = [lm.sample(model, b"a", 8, 1.0, seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] != lm.sample(model, b"a", 8)


def test_no_position_sees_a_later_byte():
    model, tokens = lm.Transformer(lm.Config(width=64)), torch.randint(256, (2, 9))
    torch.testing.assert_close(model(tokens)[:, :4], model(tokens[:, :4]))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("naïve\ncafé\n", encoding, newline=newline)
    assert lm.read_text(tmp_path / "text") == "naïve\ncafé\n".encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"x" * 89, "it has 89 bytes, and a context of 8 needs 90"),
        (codecs.BOM_UTF16_LE + b"odd", "not what its byte-order mark says"),
    ],
)
def test_a_bad_text_is_refused(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(lm.BadText, match=cause):
        lm.split(lm.read_text(tmp_path / "text"), 8)


def test_the_shortest_text_is_enough():
    corpus = lm.split(TEXT[:90], 8)
    model = lm.train(corpus, TINY, progress=False).model
    assert lm.evaluate(model, corpus.held_out).loss < 6


def test_a_missing_file_is_one_line_of_error(tmp_path):
    done = run(f"--text={tmp_path}/absent")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines() == [
        f"error: cannot train on '{tmp_path}/absent': it cannot be read (No such file or directory)"
    ]

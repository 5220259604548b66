"""The fine-tuning example learns, on a tiny model from a folder."""

import re
import subprocess
import sys

from tests.harness.process import python_env
from tests.hf.models import save_with_tokenizer

PATHS = {"model": "model", "text": "fox.txt", "save": "tuned"}


def test_it_learns_and_saves_a_model(tmp_path):
    save_with_tokenizer(tmp_path / "model")
    (tmp_path / "fox.txt").write_text("the quick brown fox jumps over the lazy dog. " * 12)
    paths = [f"--{flag}={tmp_path / name}" for flag, name in PATHS.items()]
    command = [sys.executable, "-m", "examples.fine_tune", "--steps=20", "--length=16", "--lr=0.02"]
    env = python_env(TRITON_INTERPRET=None)
    done = subprocess.run([*command, *paths], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"held-out loss: (\S+) to (\S+),", done.stdout).groups())
    assert after < before / 2 and "lm_head is fused" in done.stderr
    assert (tmp_path / "tuned" / "model.safetensors").exists()

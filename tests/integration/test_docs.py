"""The manual's Python runs, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.harness.process import python_env
from tests.integration.checkout import ROOT

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.M | re.S)


def script_of(markdown):
    """The ```python blocks, each on the lines that it has in the page, for a traceback's sake."""
    lines = [""] * (markdown.count("\n") + 1)
    for block in FENCED.finditer(markdown):
        indent, language, code = block.groups()
        if language == "python":
            start = markdown.count("\n", 0, block.start(3))
            for number, line in enumerate(code.splitlines(), start):
                lines[number] = line.removeprefix(indent)
    return "\n".join(lines)


def run_page(page, folder):
    """Runs the blocks as one script, in a process of their own with no GPU."""
    script = folder / f"{page.name}.py"
    script.write_text(script_of(page.read_text()))
    env = python_env(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None)
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if "```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_the_python_of_a_page_runs(page, tmp_path):
    assert script_of(page.read_text()).strip()
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_block_of_the_readme_stands_alone(tmp_path):
    blocks = [each[3] for each in FENCED.finditer(PAGES[0].read_text()) if each[2] == "python"]
    page = tmp_path / "alone.md"
    page.write_text("".join(f"```python\nexec({block!r}, {{}})\n```\n" for block in blocks))
    done = run_page(page, tmp_path)
    assert blocks and done.returncode == 0, done.stdout + done.stderr


def test_a_wrong_block_fails_at_its_line_and_sees_the_blocks_before_it(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n"
        "```sh\nnot python\n```\n"
        "- an item\n  ```python\n  assert x == 2\n  ```\n"
    )
    error = run_page(page, tmp_path).stderr
    assert "line 9" in error and error.endswith("AssertionError\n")


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_kernel_that_the_architecture_follows_is_todays(tmp_path):
    page = ROOT / "docs/architecture.md"
    (shown,) = (each[3] for each in FENCED.finditer(page.read_text()) if each[2] == "triton")
    printed = run_page(page, tmp_path).stdout
    assert all(part in printed for part in shown.split("    ...\n"))

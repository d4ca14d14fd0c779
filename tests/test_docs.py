"""The examples in the docs run as written."""

import re
import shutil

import pytest
import torch
from launch import ROOT, train, weights


def helper_scripts():
    """Return the loop in docs/helpers.md as it stands after each section's changes."""
    page = (ROOT / "docs" / "helpers.md").read_text(encoding="utf-8").partition("\n## Reference")[0]
    introduction, *sections = page.split("\n### ")
    scripts = {"plain": re.search(r"```python\n(.*?)```", introduction, re.DOTALL)[1]}
    script = scripts["plain"]
    for section in sections:
        for diff in re.findall(r"```diff\n(.*?)```", section, re.DOTALL):
            old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
            assert script.count(old) == 1, old
            script = script.replace(old, new)
        scripts[section.split()[0]] = script
    return scripts


def error_of(name, folder, ranks=1):
    folder.mkdir(exist_ok=True)
    (folder / "loop.py").write_text(helper_scripts()[name])
    return float(re.search(r"error (\d\.\d+)", train(folder / "loop.py", {}, ranks, cwd=folder))[1])


@pytest.mark.parametrize("name", helper_scripts())
def test_the_loop_learns_after_each_helper_is_added(name, tmp_path):
    assert error_of(name, tmp_path) < 0.1  # predicting zero gives about 1


def test_the_loop_resumes_exactly_and_is_the_same_on_three_ranks(tmp_path):
    error = error_of("save_checkpoint", tmp_path / "one")
    unbroken = weights(tmp_path / "one/run/checkpoint-300")
    shutil.rmtree(tmp_path / "one/run/checkpoint-300")
    error_of("save_checkpoint", tmp_path / "one")
    torch.testing.assert_close(weights(tmp_path / "one/run/checkpoint-300"), unbroken, rtol=0, atol=0)
    assert error_of("ddp_setup", tmp_path / "three", ranks=3) == pytest.approx(error, rel=0.01)

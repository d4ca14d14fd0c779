"""The examples in the docs run as written."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from edits import with_diffs
from launch import FORK_WORKERS, ROOT, finish, forked, free_port, run, train, weights


def helper_scripts():
    """Return the loop in docs/helpers.md as it stands after each section's changes."""
    page = (ROOT / "docs" / "helpers.md").read_text(encoding="utf-8").partition("\n## Losses over")[0]
    introduction, *sections = page.split("\n### ")
    scripts = {"plain": re.search(r"```python\n(.*?)```", introduction, re.DOTALL)[1]}
    script = scripts["plain"]
    for section in sections:
        script = scripts[section.split()[0]] = with_diffs(script, section)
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


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def sample_commands():
    """Return each documented command that starts a training recipe and names no model, data or file."""
    flags = r"(?: --(?!config|data|model|base)\w+(?: [\w.]+)?)*"
    pattern = rf"torchrun (?:--nproc-per-node 2 )?recipes/\w+\.py{flags}(?= *(?:#|$))"
    return sorted({found for page in PAGES for found in re.findall(pattern, page.read_text(encoding="utf-8"), re.M)})


def test_the_docs_give_a_command_for_each_recipes_sample():
    shown = {re.search(r"\w+\.py", command)[0] for command in sample_commands()}
    assert shown == {path.name for path in ROOT.glob("recipes/[a-z]*.py")} - {"generate.py", "xla_finetune.py"}
    assert set(FROM_COLD) <= set(sample_commands())


# Only a new interpreter shows what transformers and diffusers say when they are imported.
FROM_COLD = [f"torchrun recipes/{name}.py" for name in ("minimal_lm", "video_diffusion")]


@pytest.mark.parametrize(
    "command", [pytest.param(one, marks=[pytest.mark.slow] * (one in FROM_COLD)) for one in sample_commands()]
)
def test_the_command_trains_and_is_calm(command, tmp_path):
    """Only its first steps: each recipe's own tests run the sample to its end."""
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    _, *words = shlex.split(command)
    words += ["--max_steps=2"] if "minimal_lm" in command else ["--stop_after_step=2", "--logging_steps=1"]
    words = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *words]
    env = {name: value for name, value in os.environ.items() if name != "TOKENIZERS_PARALLELISM"}
    if command in FROM_COLD:
        output = run([Path(sys.executable).with_name("torchrun"), *words], cwd=tmp_path, env=env)
    else:
        with forked(torch.distributed.run.main, [*FORK_WORKERS, *words], cwd=tmp_path, env=env) as launcher:
            output = finish(launcher)
    lines = [line for line in output.splitlines() if line and not re.match(r" +(episode |\w+ \|)", line)]  # may repeat
    assert len(set(lines)) == len(lines) and not re.search(
        r"warn|\[transformers]|^\[?[WE]\d{3}", output, re.I | re.M
    ), output
    steps = re.findall(r"step (\d)/\d+  loss (\S+) .*grad_norm (\S+)", output)
    assert [int(step) for step, _, _ in steps] == [1, 2]
    # No first loss is above that of guessing among 8,000 tokens by much, and every step has a gradient.
    assert all(abs(float(loss)) < 10 and 0 < float(norm) < 100 for _, loss, norm in steps), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readmes_python_is_the_minimal_recipes_own():
    source = {line.strip() for line in (ROOT / "recipes/minimal_lm.py").read_text(encoding="utf-8").splitlines()}
    shown = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL))
    assert {line.strip() for line in shown.splitlines()} - source == {"..."}

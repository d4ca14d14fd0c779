"""Copies of the released recipes, and the runs that they stopped midway: see released/README.md."""

import json
import os
import shutil
import time
from importlib.util import find_spec

import pytest
import torch
from launch import ROOT, logged, refused, train

RELEASED = ROOT / "tests" / "released"
CASES = json.loads((RELEASED / "cases.json").read_text(encoding="utf-8"))
NEEDS = {"xla_finetune": "torch_xla", "video_diffusion": "diffusers", "vision_language": "PIL"}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    case = CASES[request.param]
    if not find_spec(needed := NEEDS.get(case["recipe"], "torch")):
        pytest.skip(f"needs {needed}")
    shutil.copytree(RELEASED / "inputs", tmp_path / "inputs")
    return case


def assert_logged_as_then(case, folder):
    for name, expected in case["logged"].items():
        torch.testing.assert_close([[*line] for line in logged(folder, name)], expected, rtol=2e-4, atol=0)


def test_a_released_recipe_trains_to_the_same_losses(case, tmp_path):
    ranks = 1 if case["recipe"] == "xla_finetune" else 2
    flags = case["flags"] | {"output_dir": "run", "fsdp": ranks > 1}
    train(RELEASED / "recipes" / f"{case['recipe']}.py", flags, ranks, cwd=tmp_path)
    assert_logged_as_then(case, tmp_path / "run")


@pytest.mark.parametrize("recipes", [RELEASED / "recipes", ROOT / "recipes"], ids=["released", "current"])
def test_the_same_command_finds_and_continues_a_released_run(recipes, case, tmp_path):
    folder = shutil.copytree(RELEASED / "stopped" / case["folder"], tmp_path / "runs" / case["folder"])
    assert "after step 2" in train(recipes / f"{case['recipe']}.py", case["flags"], cwd=tmp_path)
    assert_logged_as_then(case, folder)


def test_the_released_generate_answers_as_the_current_one():
    model = RELEASED / "stopped" / CASES["director"]["folder"] / "checkpoint-2"
    flags = {"model_name_or_path": model, "prompt": ["ba", "be bi"], "director_class": 1, "max_new_tokens": 4}
    released, current = (train(folder / "recipes" / "generate.py", flags) for folder in (RELEASED, ROOT))
    assert released == current and released.count('"text"') == 2


CHANGED = json.loads((RELEASED / "changed-cases.json").read_text(encoding="utf-8"))
REREAD = "reads some of the rows differently than 0.1 did"


def stopped_run(name, folder):
    """Lay a run out as it was left: its checkpoint is newer than its data."""
    case = CHANGED[name]
    shutil.copytree(RELEASED / "inputs", folder / "inputs")
    run = shutil.copytree(RELEASED / "stopped" / case["folder"], folder / "runs" / case["folder"])
    (run / "checkpoint-1/rawloop.json").touch()
    return ROOT / "recipes" / f"{case['recipe']}.py", case["flags"], run


@pytest.mark.parametrize(
    ("name", "says"),
    [("plain chats", ""), ("weighted chats", REREAD), ("ignored tags", REREAD), ("added pad", "the embeddings grow")],
)
def test_a_released_run_that_is_now_treated_differently_continues_and_says_so(name, says, tmp_path):
    script, flags, run = stopped_run(name, tmp_path)
    output = train(script, flags | {"stop_after_step": 2}, cwd=tmp_path)
    assert "after step 1" in output and says in output and (REREAD in output) == (says == REREAD)
    output = train(script, flags, cwd=tmp_path)
    assert "after step 2" in output and REREAD not in output
    assert [step for step, loss in logged(run, "loss") if loss > 0] == [1, 2, 3, 4]


def test_data_that_was_written_since_does_not_pass_for_another_reading(tmp_path):
    script, flags, run = stopped_run("weighted chats", tmp_path)
    data = tmp_path / flags["data_path"]
    os.utime(data, (later := time.time() + 60, later))
    assert "Resuming" not in train(script, flags | {"stop_after_step": 1}, cwd=tmp_path)
    assert "Then add --resume_edited" in refused(script, flags | {"output_dir": run}, cwd=tmp_path)
    assert REREAD in train(script, flags | {"output_dir": run, "resume_edited": True}, cwd=tmp_path)

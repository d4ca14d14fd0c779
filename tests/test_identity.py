"""An edit never passes for the old run, and what is no edit never starts a new one."""

import json
import os
import runpy
import shutil
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from edits import append_to, arguments, edited, prelude
from launch import CAUSAL_LM, GRPO, ROOT, logged, on_ranks, refused, train
from text_cases import ROWS, SAMPLING
from tiny import write_jsonl

import rawloop
from rawloop import UsageError, run, save_checkpoint
from rawloop.data.records import Source
from rawloop.recipes import causal_lm
from rawloop.run import identity
from rawloop.run.flags import RunFlags
from rawloop.run.identity import identify
from rawloop.text import lm_data

SMOOTH = arguments("cross_entropy", {"label_smoothing": "0.1"}, within="Loss")


@pytest.fixture
def flags(gpt2_folder, tmp_path):
    flags = {"model_name_or_path": gpt2_folder, "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    return flags | {"max_steps": 4, "logging_steps": 1, "eval_fraction": 0, "mixed_precision": "no"}


def test_in_the_default_folder_an_edited_script_starts_a_new_run_and_each_finds_its_own(flags, tmp_path):
    train(CAUSAL_LM, flags | {"stop_after_step": 2}, cwd=tmp_path)
    (old,) = tmp_path.glob("runs/*")
    script = edited(CAUSAL_LM, tmp_path, SMOOTH)
    output = train(script, flags | {"stop_after_step": 3}, cwd=tmp_path)
    assert f"add: --output_dir runs/{old.name} --resume_edited" in output and "Resuming" not in output
    assert "after step 3" in train(script, flags, cwd=tmp_path)
    assert "after step 2" in train(CAUSAL_LM, flags, cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/*"))) == 2


def test_in_a_given_folder_it_stops_and_names_the_flag_that_continues(flags, tmp_path):
    flags |= {"output_dir": tmp_path / "run"}
    train(CAUSAL_LM, flags | {"stop_after_step": 1})
    script = edited(CAUSAL_LM, tmp_path, SMOOTH)
    assert "Add --resume_edited" in refused(script, flags, ranks=2)
    assert "after step 1" in train(script, flags | {"resume_edited": True, "stop_after_step": 2})
    # The permission was for that one edit.
    assert "Add --resume_edited" in refused(CAUSAL_LM, {"config": tmp_path / "run/run.yaml", "stop_after_step": "none"})
    assert "after step 2" in train(script, flags)
    assert [step for step, _ in logged(tmp_path / "run", "loss")] == [1, 2, 3, 4]
    assert "Add --resume_edited" in refused(CAUSAL_LM, flags)  # and not "This run is finished"


def twice_in_one_process(flags):
    recipe = runpy.run_path(str(CAUSAL_LM))
    for stop in (1, 2):
        with pytest.raises(SystemExit):
            recipe["main"](recipe["Args"](**flags, stop_after_step=stop))
    recipe["main"](recipe["Args"](**flags))
    assert os.system(f"flock --nonblock '{flags['output_dir']}/.lock' true") == 0 or not shutil.which("flock")


def test_a_notebook_can_run_again_and_leaves_the_folder_free(flags, tmp_path):
    flags = {name: str(value) if "path" in name else value for name, value in flags.items()}
    output = on_ranks(1, twice_in_one_process, flags | {"output_dir": str(tmp_path / "run")})
    assert "after step 2" in output and "The model is in" in output


@dataclass
class Args(RunFlags):
    z_loss: float = 0.0
    loss_of: object = torch.nn.functional.cross_entropy  # its text holds an address
    skip: set = field(default_factory=lambda: {"a", "b"})
    logging_steps: int = 10  # only a new default for a flag that may change
    note: str = run.flag("", "Free to change.")


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Plan a run of the script with this text, save a checkpoint, and return the plan."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr("rawloop.run.script.RECIPES", tmp_path / "shipped")

    def call(text="x = 1", *, script="mine.py", rows=(1, 2, 3), **settings):
        (tmp_path / script).write_text(text)
        plan = run.plan_run(Args(max_steps=9, **settings), script, train=rows, valid=None, metrics=[])
        save_checkpoint(plan.output_dir, plan.start + 1, torch.nn.Linear(1, 1), settings=plan.settings)
        return plan

    return call


def test_comments_docstrings_layout_and_free_flags_are_no_edit(begin):
    begin('"""Old."""\ndef f(a):\n    return g(a, "b")\n')
    text = '"""New."""\n\n# Why.\ndef f(a):\n    """Doc."""\n    return g(\n        a,  # this\n        \'b\',\n    )\n'
    assert begin(text, logging_steps=3, note="x").start == 1
    assert begin(text.replace("'b'", "'c'")).start == 0


@pytest.mark.parametrize(("old", "new"), [("x = 1", "x = 1.0"), ("x = 0", "x = False"), ("x = None", "x = ''")])
def test_the_smallest_change_of_code_is_an_edit(old, new, begin):
    assert begin(old).output_dir != begin(new).output_dir


def test_a_plain_field_identifies_the_run(begin):
    first = begin()
    assert begin(z_loss=0.1).start == 0 and begin(z_loss=0.1).start == begin().start == 1
    assert "0x" not in first.settings["loss_of"]
    with pytest.raises(UsageError, match=r"z_loss: was 0\.0, now 0\.1"):
        begin(z_loss=0.1, output_dir=str(first.output_dir), resume_edited=True)


def test_an_upgrade_is_no_edit_but_changing_a_shipped_recipe_in_place_is(begin, monkeypatch, capsys):
    first = begin(script="shipped/recipe.py")
    assert json.loads((first.output_dir / "checkpoint-1/rawloop.json").read_text())["version"] == rawloop.__version__
    with pytest.raises(UsageError, match="--resume_edited"):
        begin("x = 2", script="shipped/recipe.py", output_dir=str(first.output_dir))
    monkeypatch.setattr(identity, "__version__", "9.0.0")
    monkeypatch.setattr("rawloop.run.script.__version__", "9.0.0")
    assert begin("x = 3", script="recipe.py").start == 0  # a copy that differs from the shipped one
    upgraded = begin("x = 2", script="shipped/recipe.py")
    assert (upgraded.output_dir, upgraded.start) == (first.output_dir, 1)
    assert f"saved by rawloop {rawloop.__version__}, and this is 9.0.0" in capsys.readouterr().out


def test_a_released_run_is_matched_by_the_plain_fields_in_its_run_file(tmp_path):
    released = ROOT / "tests" / "released"
    case = json.loads((released / "0.1/cases.json").read_text())["causal_lm"]
    shutil.copytree(released / "inputs", tmp_path / "inputs")
    folder = shutil.copytree(released / "0.1/stopped" / case["folder"], tmp_path / "runs" / case["folder"])
    with (folder / "run.yaml").open("a") as file:
        file.write("mine: 0.5\n")
    script = edited(ROOT / "recipes/causal_lm.py", tmp_path, append_to("Args", "mine: float = 0.0"))
    assert "Resuming" not in train(script, case["flags"] | {"mine": 0.25}, cwd=tmp_path)
    output = train(script, case["flags"] | {"mine": 0.5}, cwd=tmp_path)
    assert "after step 2" in output and "no record of its script" in output


@pytest.mark.parametrize("make", [list, torch.tensor, lambda values: [{"x": torch.tensor([v])} for v in values]])
def test_own_rows_need_only_a_length_and_are_compared_by_content(make, begin):
    begin(rows=make([1.5, 2.0]), output_dir="run")
    assert begin(rows=make([1.5, 2.0]), output_dir="run").start == 1
    with pytest.raises(UsageError, match="data_path: was"):
        begin(rows=make([1.25, 2.0]), output_dir="run")


def test_a_dataset_that_loads_on_demand_is_compared_by_its_length_and_says_so(begin, capsys):
    begin(rows=torch.utils.data.TensorDataset(torch.zeros(4)), output_dir="run")
    assert "4 rows; on resuming, only their number can be compared" in capsys.readouterr().out
    with pytest.raises(UsageError, match="was '4 rows', now '5 rows'"):
        begin(rows=torch.utils.data.TensorDataset(torch.zeros(5)), output_dir="run")


class Item:
    def __init__(self, text):
        self.text = text


def test_the_content_of_rows_in_a_python_list_identifies_a_run(file_flags):
    args = causal_lm.Args(**file_flags("plain-chat.jsonl"))

    def loaded(text):
        rows = [{"prompt": "ba", "completion": text, "id": np.int64(1)}]
        return lm_data.load_data(args, sources=[Source("rows", records=rows), None])[0]

    for make in (loaded, lambda text: [Item(text)]):
        first, again, other = (identify(args, "none.py", data_path=make(text)) for text in ("be", "be", "bi"))
        assert first == again != other


def test_an_edit_of_a_module_that_the_script_imports_is_an_edit_of_the_run(lm_flags, tmp_path):
    (tmp_path / "mine").mkdir()
    code = "def score(reply, row):\n    from .sign import SIGN\n    return SIGN * (row['wanted'] in reply)"
    (tmp_path / "mine/__init__.py").write_text(code)
    (sign := tmp_path / "mine/sign.py").write_text("SIGN = 1")
    script = edited(GRPO, tmp_path, prelude(f"sys.path.append({str(tmp_path)!r})\nfrom mine import score as reward"))
    train(script, lm_flags | SAMPLING | {"stop_after_step": 1})
    sign.write_text("SIGN = 1  # a comment is no edit")
    assert "after step 1" in train(script, lm_flags | SAMPLING | {"stop_after_step": 2})
    sign.write_text("SIGN = -1")
    assert "a module of yours" in refused(script, lm_flags | SAMPLING)
    assert "after step 2" in train(script, lm_flags | SAMPLING | {"resume_edited": True})


def test_a_flag_that_is_newer_than_a_run_must_keep_its_default(tmp_path):
    released = ROOT / "tests/released"
    case = json.loads((released / "0.1/cases.json").read_text())["causal_lm"]
    shutil.copytree(f"{released}/inputs", tmp_path / "inputs")
    shutil.copytree(f"{released}/0.1/stopped/{case['folder']}", tmp_path / "run")
    lm_flags = case["flags"] | {"output_dir": "run", "min_lr_ratio": 0.5}
    assert "min_lr_ratio: was 0.0, now 0.5" in refused(CAUSAL_LM, lm_flags, cwd=tmp_path)


def test_a_folder_with_a_model_of_unknown_settings_is_refused(lm_flags):
    run.export_model(lm_flags["output_dir"], torch.nn.Linear(2, 2))
    assert "has no record of its settings" in refused(CAUSAL_LM, lm_flags)

"""Runs that each release stopped midway go on, and the last release's recipes still work: see released/README.md."""

import json
import re
import shutil
from importlib.util import find_spec

import pytest
import torch
from launch import CAUSAL_LM, DPO, GENERATE, ROOT, logged, read_jsonl, refused, train
from releases import LAST_RELEASE, RELEASED, copy_from_git
from safetensors.torch import load_file
from tiny import write_jsonl

from rawloop.recipes import tag_tokens
from rawloop.text import tagging

CASES = {
    f"{path.parent.name}/{name}": case
    for path in sorted(RELEASED.glob("*/cases.json"))
    for name, case in json.loads(path.read_text(encoding="utf-8")).items()
}
COPIED = json.loads((RELEASED / LAST_RELEASE / "recipes.json").read_text(encoding="utf-8"))
NEEDS = {"xla": "torch_xla", "video": "diffusers", "vision": "PIL", "lora": "peft", "8bit": "bitsandbytes"}


def assert_logged_as_then(case, folder):
    for figure, expected in case["logged"].items():
        torch.testing.assert_close([[*line] for line in logged(folder, figure)], expected, rtol=2e-4, atol=1e-6)


def copy_inputs(name, folder):
    if missing := [package for word, package in NEEDS.items() if word in name and not find_spec(package)]:
        pytest.skip(f"needs {missing[0]}")
    shutil.copytree(RELEASED / "inputs", folder / "inputs")


def laid_out(name, folder):
    copy_inputs(name, folder)
    run = CASES[name]["folder"]
    return shutil.copytree((RELEASED / name).parent / "stopped" / run, folder / "runs" / run)


@pytest.mark.parametrize("name", CASES)
def test_the_same_command_continues_a_stored_run_to_the_end_that_its_release_reached(name, tmp_path):
    case, folder = CASES[name], laid_out(name, tmp_path)
    assert "after step 2" in train(ROOT / "recipes" / f"{case['recipe']}.py", case["flags"], cwd=tmp_path)
    assert_logged_as_then(case, folder)
    if name.startswith("0.1"):  # its final weights were not kept
        return
    expected = load_file(RELEASED / f"{name.replace('/', '/ends/')}.safetensors")
    shards = [load_file(path) for path in folder.glob("model/*.safetensors")]
    actual = {key: tensor for shard in shards for key, tensor in shard.items()}
    assert actual.keys() == expected.keys() and (len(shards) > 1) == ("max_shard_size" in case["flags"])
    for key in expected:
        # Muon orthogonalises in bf16, which one CPU rounds differently from another. The mixture's router picks
        # one expert, so its gradient is only rounding, which AdamW scales up.
        is_noisy = "muon" in name or key.endswith("moe.gate.weight")
        torch.testing.assert_close(actual[key], expected[key], atol=5e-4 if is_noisy else 2e-5, rtol=0)


@pytest.mark.parametrize("name", COPIED)
def test_a_recipe_copied_from_the_last_release_trains_to_the_same_losses(name, tmp_path):
    case, script = COPIED[name], f"recipes/{COPIED[name]['recipe']}.py"
    copy_inputs(name, tmp_path)
    copy_from_git(LAST_RELEASE, [script], tmp_path)
    output = train(tmp_path / script, case["flags"], cwd=tmp_path)
    if name == "generate":
        assert [json.loads(line)["text"] for line in output.splitlines() if line.startswith("{")] == case["texts"]
    elif name == "minimal_lm":  # it writes no log
        assert [*map(float, re.findall(r"  loss (\S+)", output))] == pytest.approx(case["losses"], rel=2e-4)
    else:
        (folder,) = tmp_path.glob("runs/*")
        assert_logged_as_then(case, folder)


def test_every_recipe_of_the_last_release_is_copied(tmp_path):
    copy_from_git(LAST_RELEASE, ["recipes"], tmp_path)
    assert {case["recipe"] for case in COPIED.values()} == {path.stem for path in tmp_path.glob("recipes/[a-z]*.py")}


@pytest.mark.parametrize("name", ["0.2/converted", "0.3/shards"])
def test_an_export_under_converted_names_or_in_shards_scores_as_it_did(name, tmp_path):
    case, folder = CASES[name], laid_out(name, tmp_path)
    train(CAUSAL_LM, case["flags"] | {"do_train": False, "output_dir": folder}, cwd=tmp_path)
    (results,) = folder.glob("eval-*/results.json")
    assert json.loads(results.read_text())["eval_loss"] == pytest.approx(case["logged"]["eval_loss"][0][1], rel=1e-5)


def test_a_stored_director_head_steers_generation():
    model = RELEASED / "0.1/stopped" / CASES["0.1/director"]["folder"] / "checkpoint-2"
    flags = {
        "model_name_or_path": model,
        "prompt": ["ba", "be bi"],
        "director_gamma_generate": 1e3,
        "max_new_tokens": 4,
    }
    first, second = (train(GENERATE, flags | {"director_class": toward}) for toward in (0, 1))
    assert first != second and first.count('"text"') == 2


CHANGED = json.loads((RELEASED / "0.1/changed-cases.json").read_text(encoding="utf-8"))
REREAD = "reads some rows differently than 0."


def stopped_run(name, folder):
    case = CHANGED[name]
    shutil.copytree(RELEASED / "inputs", folder / "inputs")
    run = shutil.copytree(RELEASED / "0.1/stopped" / case["folder"], folder / "runs" / case["folder"])
    return ROOT / "recipes" / f"{case['recipe']}.py", case["flags"], run


@pytest.mark.parametrize(("name", "says"), [("plain chats", ""), ("added pad", "the embeddings grow")])
def test_a_released_run_whose_rows_read_the_same_continues(name, says, tmp_path):
    script, flags, run = stopped_run(name, tmp_path)
    output = train(script, flags, cwd=tmp_path)
    assert "after step 1" in output and says in output and "differently" not in output
    assert [step for step, loss in logged(run, "loss") if loss > 0] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["weighted chats", "ignored tags"])
def test_a_released_run_whose_rows_read_differently_stops_until_it_is_asked_to_go_on(name, tmp_path):
    script, flags, run = stopped_run(name, tmp_path)
    for where in ({}, {"output_dir": run}):
        message = refused(script, flags | where, cwd=tmp_path)
        assert REREAD in message and "Add --resume_edited" in message
    output = train(script, flags | {"stop_after_step": 2, "resume_edited": True}, cwd=tmp_path)
    assert "after step 1" in output and "Going on with the new reading" in output
    output = train(script, flags, cwd=tmp_path)
    assert "after step 2" in output and "differently" not in output
    assert [step for step, loss in logged(run, "loss") if loss > 0] == [1, 2, 3, 4]
    assert list(tmp_path.glob("runs/*")) == [run]


def test_a_released_run_on_another_file_is_not_in_the_way(tmp_path):
    script, flags, _ = stopped_run("weighted chats", tmp_path)
    assert "Resuming" not in train(script, flags | {"data_path": "inputs/rows.jsonl", "max_steps": 1}, cwd=tmp_path)


def test_only_the_run_that_is_continued_gives_its_classes(tmp_path, monkeypatch):
    _, flags, run = stopped_run("ignored tags", tmp_path)
    monkeypatch.chdir(tmp_path)

    def classes(**changes):
        return [*tagging.load_data(tag_tokens.Args(**flags | {"eval_fraction": 0.0} | changes))[3].id2label.values()]

    assert classes(resume_edited=True) == classes(resume_edited=True, output_dir=str(run)) == ["-100", "0", "1"]
    for changes in ({"global_batch_size": 4}, {"run_name": "other"}, {"output_dir": "new"}):
        assert classes(resume_edited=True, **changes) == ["0", "1"]


def test_a_dpo_run_whose_pairs_read_differently_computes_its_reference_again(tmp_path):
    case, _ = CASES["0.2/dpo"], laid_out("0.2/dpo", tmp_path)
    # Changed rows under the same name are, to the check, the same as a changed reader.
    write_jsonl(path := tmp_path / case["flags"]["data_path"], read_jsonl(path)[1:])
    assert REREAD in refused(DPO, case["flags"], cwd=tmp_path)
    output = train(DPO, case["flags"] | {"resume_edited": True}, cwd=tmp_path)
    assert "after step 2" in output and "log-probabilities for 11 pairs" in output

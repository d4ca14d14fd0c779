"""Nothing of the user's is destroyed, and nothing damaged or different is trained on or handed out."""

import json
import os
import shutil
import sys

import pytest
import torch
from edits import arguments, edited, wrap
from launch import CAUSAL_LM, GENERATE, MINIMAL_LM, assert_same_run, refused, run, train, weights
from safetensors.torch import save_file
from tiny import write_jsonl

from rawloop import UsageError, load_checkpoint, save_checkpoint, say
from rawloop.models.fingerprint import describe_model
from rawloop.models.named_models import refuse_other_model
from rawloop.run import json_line

ROWS = [{"prompt": "ba " * (1 + row % 4), "completion": "be bi " * (1 + row % 3)} for row in range(20)]


@pytest.fixture
def flags(gpt2_folder, tmp_path):
    return {
        "model_name_or_path": shutil.copytree(gpt2_folder, tmp_path / "base"),
        "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS),
        "output_dir": tmp_path / "run",
        "eval_fraction": 0,
        "mixed_precision": "no",
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
    }


def flip(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["samples.jsonl", "results.json", "run.yaml", "model/notes.txt", "adapter/notes.txt"])
def test_a_lock_file_does_not_make_a_folder_a_runs(name, flags):
    (theirs := flags["output_dir"] / name).parent.mkdir(parents=True)
    theirs.write_text("mine\n")
    (flags["output_dir"] / ".lock").touch()
    assert "which rawloop did not write" in refused(CAUSAL_LM, flags)
    assert theirs.read_text() == "mine\n"


def test_files_that_only_look_like_ours_are_left_alone(flags):
    theirs = [flags["output_dir"] / name for name in (".lock", ".notes.rawloop-old/a", ".run.yaml.partial")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    train(CAUSAL_LM, flags)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


@pytest.mark.parametrize("script", [CAUSAL_LM, MINIMAL_LM], ids=lambda script: script.name)
def test_an_edit_of_the_export_is_set_aside_when_it_is_written_again(script, flags):
    if script == MINIMAL_LM:
        del flags["eval_fraction"], flags["logging_steps"]
    train(script, flags)
    (file := flags["output_dir"] / "model/generation_config.json").write_text(text := '{"top_k": 7}')
    if script == CAUSAL_LM:
        output = train(script, flags)
        assert "is finished" in output and f"{file} has changed" in output and file.read_text() == text
        flags["max_steps"] = 6
    train(script, flags)
    assert (flags["output_dir"] / "set-aside-1-model/generation_config.json").read_text() == text != file.read_text()


def test_an_edited_checkpoint_is_not_rotated_away(tmp_path):
    net = torch.nn.Linear(2, 2)
    flip(save_checkpoint(tmp_path, 1, net) / "model.safetensors")
    for step in (2, 3):
        save_checkpoint(tmp_path, step, net, keep=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_a_run_does_not_train_on_its_own_outputs(pattern, flags, tmp_path):
    train(CAUSAL_LM, flags)
    (shared := tmp_path / "shared").mkdir()
    shutil.copy(flags["data_path"], shared)
    together = flags | {"data_path": shared / pattern, "output_dir": shared}
    train(CAUSAL_LM, together | {"stop_after_step": 2})
    train(CAUSAL_LM, together)
    assert_same_run(flags["output_dir"], shared)
    assert "has no data file" in refused(CAUSAL_LM, flags | {"data_path": flags["output_dir"]})


@pytest.mark.slow
def test_generate_on_a_full_disk_leaves_a_message_and_no_file(flags, tmp_path):
    disk, private = tmp_path / "disk", ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=4k none "$0"'
    if os.uname().sysname != "Linux" or run([*private, mount, disk], succeeds=None):
        pytest.skip("cannot mount a small file system here")
    (prompts := tmp_path / "prompts.txt").write_text("ba be bi\n" * 200)
    command = [sys.executable, GENERATE, "--model_name_or_path", flags["model_name_or_path"], "--data_path", prompts]
    command += ["--max_new_tokens=1", "--output_path", disk / "out.jsonl"]
    output = run([*private, f'{mount} && ! "$@" && echo "left: $(ls -A "$0")."', disk, *command])
    assert f"error: Could not write {disk / 'out.jsonl'}: No space left on device" in output
    assert "left: ." in output and "Traceback" not in output


@pytest.mark.parametrize("name", ["model.safetensors", "rawloop.json", "state.safetensors"])
def test_a_damaged_best_checkpoint_is_named_and_the_next_best_is_exported(name, flags):
    # The loss falls at every step, so with greater_is_better the first checkpoint is the best.
    flags |= {"eval_fraction": 0.2, "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    train(CAUSAL_LM, flags | {"stop_after_step": 3, "num_samples": 0})
    best = weights(flags["output_dir"] / "checkpoint-1")
    flip(flags["output_dir"] / "checkpoint-1" / name)
    output = train(CAUSAL_LM, flags | {"num_samples": 0})
    if name != "state.safetensors":  # which an export does not need
        assert f"warning: {flags['output_dir'] / 'checkpoint-1' / name}" in output
        best = weights(flags["output_dir"] / "checkpoint-2")
    torch.testing.assert_close(weights(flags["output_dir"] / "model"), best, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model.safetensors", "rawloop.json", "config.json"])
def test_a_damaged_export_is_built_again(name, flags):
    train(CAUSAL_LM, flags)
    whole = (file := flags["output_dir"] / "model" / name).read_bytes()
    flip(file, -1 if name == "model.safetensors" else 0)
    if name == "model.safetensors":
        assert f"{file} is damaged" in refused(GENERATE, {"model_name_or_path": file.parent, "prompt": "ba"})
    assert f"is damaged ({name}" in train(CAUSAL_LM, flags)
    assert file.read_bytes() == whole


def test_a_damaged_export_without_a_checkpoint_is_named(flags):
    train(CAUSAL_LM, flags := flags | {"save_strategy": "no", "save_steps": None})
    flip(flags["output_dir"] / "model/model.safetensors")
    assert "(model.safetensors fails its checksum), and there is no checkpoint" in refused(CAUSAL_LM, flags)


def test_every_flipped_bit_of_a_manifest_is_noticed(tmp_path):
    net = torch.nn.Linear(2, 2)
    file = save_checkpoint(tmp_path, 3, net, settings={"rate": 0.5}, score=0.25) / "rawloop.json"
    whole = file.read_bytes()
    for at in range(len(whole)):
        for bit in range(8):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            with pytest.raises(UsageError, match=r"rawloop\.json"):
                load_checkpoint(tmp_path, net)


def test_a_damaged_cache_entry_is_built_again(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / "cache"))
    train(CAUSAL_LM, flags)
    (tokens,) = tmp_path.glob("cache/*/input_ids.values")
    flip(tokens, 4)
    assert f"{tokens} in the data cache is damaged" in train(CAUSAL_LM, flags | {"output_dir": tmp_path / "again"})
    assert_same_run(flags["output_dir"], tmp_path / "again")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_model_is_known_by_its_content(name, flags, tmp_path):
    base = flags["model_name_or_path"]
    train(CAUSAL_LM, flags | {"stop_after_step": 1})
    assert "after step 1" in train(CAUSAL_LM, flags | {"model_name_or_path": f"{base}/", "stop_after_step": 2})
    moved = shutil.copytree(base, tmp_path / "moved")
    assert "after step 2" in train(CAUSAL_LM, flags | {"model_name_or_path": moved, "stop_after_step": 3})
    if name == "config.json":
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"layer_norm_epsilon": 0.5}))
    else:
        tensors = {key: value.clone() for key, value in weights(base).items()}
        tensors["transformer.ln_f.bias"][3] += 1
        save_file(tensors, base / name, {"format": "pt"})
    assert f"another model than --model_name_or_path names now: {name} changed" in refused(CAUSAL_LM, flags)


def test_the_default_folder_is_the_same_however_the_model_is_spelt(flags, tmp_path):
    flags |= {"output_dir": None}
    train(CAUSAL_LM, flags | {"model_name_or_path": "base", "stop_after_step": 1}, cwd=tmp_path)
    assert "after step 1" in train(CAUSAL_LM, flags | {"model_name_or_path": "./base/"}, cwd=tmp_path)


def test_a_hub_model_is_known_by_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (repo := tmp_path / "models--some--model").joinpath("refs").mkdir(parents=True)
    described = []
    for commit in ("a" * 40, "b" * 40):
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "snapshots" / commit / "config.json").write_text("{}")
        (repo / "refs/main").write_text(commit)
        described.append(describe_model("some/model"))
    with pytest.raises(UsageError, match=f"Add --revision {'a' * 40}"):
        refuse_other_model(tmp_path, "model_name_or_path", *described)
    assert describe_model("some/model", "a" * 40) == described[0]


@pytest.mark.parametrize(("ranks", "changes"), [(1, {"save_strategy": "no", "save_steps": None}), (2, {"fsdp": True})])
def test_weights_that_are_not_finite_are_neither_exported_nor_saved(ranks, changes, flags, tmp_path):
    spoil = arguments("set_lr", {1: "torch.inf if step == 3 else {}"})
    assert "is not finite" in refused(edited(CAUSAL_LM, tmp_path, spoil), flags | changes, ranks)
    assert not list(flags["output_dir"].glob("model")) + list(flags["output_dir"].glob("checkpoint-4"))


def test_the_count_of_skipped_steps_outlasts_a_restart(flags, tmp_path):
    script = edited(CAUSAL_LM, tmp_path, wrap("net", "{} * torch.nan"))
    train(script, (flags := flags | {"max_steps": 30}) | {"stop_after_step": 6})
    assert "10 steps in a row, up to step 10" in refused(script, flags)


def test_terminal_escapes_in_data_are_shown_and_not_obeyed(flags, tmp_path, capsys):
    hostile = "\x1b[2J\x9b31m\x07\r"
    say(f"a{hostile}\tb\nc")
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b31m\\x07\\r\tb\nc\n"
    assert json_line({"text": hostile}).strip().isprintable() and json.loads(json_line({"a": hostile}))["a"] == hostile
    data = write_jsonl(tmp_path / "escapes.jsonl", [{"text": f"ba {hostile} be"}])
    preview = train(CAUSAL_LM, {"data_path": data, "preview": True})
    mistake = refused(CAUSAL_LM, {"data_path": write_jsonl(data, [{"text": [hostile]}]), "model_name_or_path": hostile})
    assert "\\x1b[2J" in preview and not set(hostile[0] + "\x9b\x07") & set(preview + mistake)

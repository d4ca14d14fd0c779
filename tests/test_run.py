"""Guarantees 3 and 6, and the run's folder: nothing fails silently, and mistakes are cheap."""

import math
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from edits import edited, wrap
from launch import TRANSLATE, assert_same_run, logged, on_ranks, refused, torchrun, train, weights
from tiny import random_pairs, write_jsonl


@pytest.fixture
def flags(translate_flags, tmp_path):
    return translate_flags | {"output_dir": tmp_path / "run"}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_nan_on_one_rank_moves_no_weight_and_is_logged_as_it_is(fsdp, flags, tmp_path):
    script = edited(TRANSLATE, tmp_path, wrap("net", "{} * (torch.nan if (step, rank) == (3, 1) else 1)"))
    output = torchrun(script, flags | {"save_steps": 1, "logging_steps": 100, "fsdp": fsdp}, 2)
    run = flags["output_dir"]
    assert output.count("step 4: non-finite gradient, update skipped") == 1
    torch.testing.assert_close(weights(run / "checkpoint-3"), weights(run / "checkpoint-4"), rtol=0, atol=0)
    assert [(step, math.isnan(norm)) for step, norm in logged(run, "grad_norm")] == [(4, True), (8, False)]
    assert logged(run, "skipped") == [(4, True), (8, False)]


def test_many_broken_steps_in_a_row_end_the_run(flags, tmp_path):
    script = edited(TRANSLATE, tmp_path, wrap("net", "{} * (torch.inf if step > 1 else 1)"))
    assert "10 steps in a row, up to step 12" in refused(script, flags | {"max_steps": 30}, ranks=2)
    assert not (flags["output_dir"] / "model").exists()


def test_logged_loss_is_the_target_weighted_mean_since_the_last_line(flags, tmp_path):
    train(TRANSLATE, flags)
    train(TRANSLATE, flags | {"logging_steps": 4, "output_dir": tmp_path / "sparse"})
    losses, targets = ([value for _, value in logged(flags["output_dir"], name)[4:]] for name in ("loss", "targets"))
    mean = sum(loss * count for loss, count in zip(losses, targets, strict=True)) / sum(targets)
    assert logged(tmp_path / "sparse", "loss")[1] == (8, pytest.approx(mean))


def test_cut_dropped_and_unknown_rows_are_counted_and_preview_writes_nothing(flags, tmp_path):
    rows = [{"zh": "ba", "en": "be " * 20}, {"zh": "ba", "en": " "}, {"zh": None, "en": "bo"}, {"zh": "猫", "en": "bu"}]
    flags |= {"data_path": write_jsonl(tmp_path / "rows.jsonl", rows), "max_length": 6}
    counts = "2 dropped for an empty text, 1 cut to 6 tokens, 1 with characters unknown"
    preview = train(TRANSLATE, flags | {"preview": True})
    assert (
        "[en_XX] [▁be] [▁be] [▁be] [▁be] [</s>]" in preview
        and f"2 rows, {counts} to the tokenizer; 9 trained" in preview
    )
    assert not flags["output_dir"].exists()
    assert f"train: 2 rows, {counts}" in train(TRANSLATE, flags | {"max_steps": 1})


def test_changed_settings_are_each_named_and_nothing_is_touched(flags, tmp_path):
    train(TRANSLATE, flags | {"stop_after_step": 3})
    before = snapshot(flags["output_dir"])
    other_data = write_jsonl(tmp_path / "other.jsonl", random_pairs(23, seed=1))
    changes = {"learning_rate": 0.5, "seed": 1, "global_batch_size": 8, "data_path": other_data}
    message = refused(TRANSLATE, flags | changes, ranks=2)
    assert "learning_rate: was 0.01, now 0.5" in message
    assert all(f"{name}: was" in message for name in changes) and message.count(": was") == 4
    assert "a run of 8 steps" in refused(TRANSLATE, flags | {"max_steps": 6})
    assert "needs an empty" in refused(TRANSLATE, flags | {"resume_from_checkpoint": False})
    assert snapshot(flags["output_dir"]) == before

    moved = shutil.copy(flags["data_path"], tmp_path / "moved.jsonl")
    assert "after step 3" in train(TRANSLATE, flags | {"data_path": moved, "logging_steps": 2, "save_steps": 2})


def test_a_finished_run_says_so_and_a_longer_one_keeps_its_warmup(flags):
    flags |= {"warmup_steps": None, "warmup_ratio": 0.5, "max_steps": 4}
    train(TRANSLATE, flags)
    before = snapshot(flags["output_dir"])
    assert "is finished" in train(TRANSLATE, flags, ranks=2)
    assert snapshot(flags["output_dir"]) == before
    assert "grows from 4 to 10 steps" in train(TRANSLATE, flags | {"max_steps": 10})
    rates = [rate for _, rate in logged(flags["output_dir"], "learning_rate")]
    assert rates == pytest.approx([0, 0.005, 0.01, 0.005, *(0.01 * left / 8 for left in range(6, 0, -1))])
    torch.testing.assert_close(*(weights(flags["output_dir"] / name) for name in ("model", "checkpoint-10")))


def test_without_checkpoints_a_finished_model_is_still_never_overwritten(flags):
    flags |= {"save_strategy": "no", "max_steps": 2}
    train(TRANSLATE, flags)
    assert not list(flags["output_dir"].glob("checkpoint-*"))
    assert "seed: was 42" in refused(TRANSLATE, flags | {"seed": 1})
    assert "no checkpoint to continue from" in refused(TRANSLATE, flags | {"max_steps": 4})


def test_run_yaml_repeats_the_run(flags, tmp_path):
    train(TRANSLATE, flags | {"global_batch_size": None, "gradient_accumulation_steps": 2})
    config = flags["output_dir"] / "run.yaml"
    assert yaml.safe_load(config.read_text())["global_batch_size"] == 6
    train(TRANSLATE, {"config": config, "output_dir": tmp_path / "again"})
    assert_same_run(flags["output_dir"], tmp_path / "again")


def test_default_folders_tell_experiments_apart_but_not_numbers_of_ranks(flags, tmp_path):
    flags |= {"output_dir": None, "max_steps": 2, "global_batch_size": None, "run_name": "../a b"}
    train(TRANSLATE, flags | {"stop_after_step": 1}, cwd=tmp_path)
    assert "after step 1" in train(TRANSLATE, flags, ranks=2, cwd=tmp_path)
    train(TRANSLATE, flags | {"seed": 1}, cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/mbart_translate-.._a_b-*/model"))) == 2


def test_epoch_cadence_follows_epochs_that_are_not_whole_steps(flags):
    flags |= {"max_steps": None, "num_train_epochs": 2.5, "save_strategy": "epoch"}
    train(TRANSLATE, flags)  # 23 rows, 7 a step: epochs end inside steps 4 and 7, and the run inside step 9
    assert sorted(path.name for path in flags["output_dir"].glob("check*")) == [f"checkpoint-{n}" for n in (4, 7, 9)]


def test_a_folder_of_someone_elses_results_is_refused(flags):
    (flags["output_dir"] / "checkpoint-500").mkdir(parents=True)
    assert "which rawloop did not write" in refused(TRANSLATE, flags)
    assert [path.name for path in flags["output_dir"].iterdir()] == ["checkpoint-500"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lerning_rate": 1}, "Did you mean --learning_rate?"),
        ({"data_path": "missing.csv"}, "--data_path: no such file: missing.csv"),
        ({"source_column": "zhh"}, "line 1: no column 'zhh' for --source_column"),
        ({"src_lang": "zh"}, "--src_lang: the tokenizer has no language 'zh'. Did you mean zh_CN?"),
        ({"max_length": 500}, "only 96 positions"),
        ({"model_name_or_path": "./nowhere"}, "no such folder"),
        ({"data_path": None}, "needs --data_path"),
        ({"scratch_width": 64}, "--scratch_width has no effect"),
        ({"gradient_accumulation_steps": 4}, "--global_batch_size is 7"),
        ({"metric_for_best_model": "loss"}, "needs evaluation data"),
        ({"metric_for_best_model": "los", "eval_fraction": 0.2}, "Did you mean eval_loss?"),
        ({"resume_from_checkpoint": "nowhere"}, "no checkpoint at nowhere"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_the_weights_are_read(changes, message, flags, tmp_path):
    no_weights = shutil.ignore_patterns("*.safetensors")
    flags["model_name_or_path"] = shutil.copytree(flags["model_name_or_path"], tmp_path / "model", ignore=no_weights)
    assert message in refused(TRANSLATE, flags | changes)


def test_under_torchrun_a_mistake_is_the_last_thing_shown(flags):
    output = torchrun(TRANSLATE, flags | {"data_path": "missing.csv"}, ranks=2, succeeds=False)
    last_lines = [line.strip() for line in output.splitlines() if line.strip(" =")]
    assert last_lines[-1].startswith("error: --data_path: no such file: missing.csv"), output
    assert output.count("no such file") == 2  # as it happens, and at the end of the launcher's report
    assert "UsageError" not in output and 'mbart_translate.py", line' not in output


def parse_without(package, argv):
    from rawloop.recipes.mbart_translate import Args
    from rawloop.run import clean_exit, parse_settings

    sys.modules[package] = None
    with clean_exit():
        parse_settings(Args, argv)


@pytest.mark.parametrize(
    ("package", "flag"),
    [
        ("wandb", "--report_to=wandb"),
        ("tensorboard", "--report_to=tensorboard"),
        ("bitsandbytes", "--optim=adamw_8bit"),
    ],
)
def test_a_missing_extra_gives_its_install_command(package, flag):
    assert f"pip install {package}" in on_ranks(1, parse_without, package, [flag], succeeds=False)


def test_tensorboard_has_each_step_once_after_going_back(flags):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags |= {"report_to": "tensorboard", "save_steps": 3}
    train(TRANSLATE, flags | {"stop_after_step": 5}, ranks=2)
    shutil.rmtree(flags["output_dir"] / "checkpoint-5")
    train(TRANSLATE, flags, ranks=2)
    scalars = events.EventAccumulator(str(flags["output_dir"] / "tensorboard")).Reload().Scalars("loss")
    torch.testing.assert_close(
        [(s.step, s.value) for s in scalars], logged(flags["output_dir"], "loss"), rtol=1e-6, atol=0
    )


def test_wandb_gets_the_metrics_under_one_run_id(flags):
    pytest.importorskip("wandb")
    flags |= {"report_to": "wandb", "project": "a-test-project"}
    train(TRANSLATE, flags | {"stop_after_step": 4}, ranks=2)
    train(TRANSLATE, flags)
    files = list(flags["output_dir"].glob("wandb/offline-run-*/run-*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert b"a-test-project" in stored
    assert all(repr(norm).encode() in stored for _, norm in logged(flags["output_dir"], "grad_norm"))


def test_the_tag_debug_keeps_wandb_offline(flags, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "disabled")  # which would write no run, and reaches no network either
    train(TRANSLATE, flags | {"report_to": "wandb", "tag": "debug", "max_steps": 1})
    assert list(flags["output_dir"].glob("wandb/offline-run-*/run-*.wandb"))


def run_in_an_ascii_terminal():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")
    sys.argv = ["recipe", "--preview"]
    runpy.run_path(str(TRANSLATE), run_name="__main__")


def test_a_terminal_that_cannot_show_chinese_does_not_end_the_run():
    assert "\\u6211" in on_ranks(1, run_in_an_ascii_terminal)


@pytest.mark.slow
def test_a_reader_that_leaves_early_gets_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, TRANSLATE, "--help"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")

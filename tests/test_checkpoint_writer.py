"""Checkpoints that every rank writes a part of, and that are written in the background."""

import sys
import threading

import pytest
import torch
import transformers
from edits import edited, prelude
from launch import CAUSAL_LM, assert_same_run, refused, train, weights
from launch import run as run_command

import rawloop as rl
from rawloop.checkpoint import writer
from rawloop.checkpoint.manifest import damage, read_manifest

AS_IF_LARGE = prelude("from rawloop.checkpoint import writer; writer.PART_BYTES = writer.BACKGROUND_BYTES = 1000")


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_checkpoint_in_parts_is_ordinary_and_resumes_on_any_ranks(fsdp, causal_flags, tmp_path):
    script, run = edited(CAUSAL_LM, tmp_path, AS_IF_LARGE), causal_flags["output_dir"]
    causal_flags |= {"fsdp": fsdp, "save_steps": 1, "disable_dropout": True, "adam_epsilon": 1e-4}
    train(script, causal_flags | {"stop_after_step": 4}, ranks=3)
    assert len(list(run.glob("checkpoint-4/*-of-00003.safetensors"))) == 6 and damage(run / "checkpoint-4") is None
    assert read_manifest(run / "checkpoint-4")["format"] == 2
    train(
        script, causal_flags | {"resume_from_checkpoint": run / "checkpoint-4", "output_dir": tmp_path / "two"}, ranks=2
    )
    train(script, causal_flags, ranks=3)
    train(CAUSAL_LM, causal_flags | {"output_dir": tmp_path / "plain"}, ranks=3)
    assert_same_run(run, tmp_path / "plain")
    torch.testing.assert_close(weights(tmp_path / "two/model"), weights(run / "model"), atol=1e-4, rtol=0)
    # This one was written while step 3 changed the weights.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoint-2").state_dict()
    torch.testing.assert_close(loaded, weights(tmp_path / "plain/checkpoint-2"), atol=0, rtol=0)


def test_a_rank_that_cannot_write_its_part_stops_the_run_and_leaves_no_checkpoint(causal_flags, tmp_path):
    fail = """
def failing(path, *args, write=writer.write_tensors):
    if rl.rank_and_world()[0] == 1 and "checkpoint-4" in str(path):
        raise OSError(28, "No space left on device")
    return write(path, *args)
writer.write_tensors = failing
"""
    script = edited(CAUSAL_LM, tmp_path, AS_IF_LARGE, prelude(fail))
    assert "checkpoint-4: No space left" in refused(
        script, causal_flags | {"save_steps": 2, "save_total_limit": 1}, ranks=2
    )
    assert [path.name for path in causal_flags["output_dir"].glob("*checkpoint*")] == ["checkpoint-2"]


def test_a_background_save_returns_before_it_writes_and_holds_the_weights_of_that_moment(tmp_path, monkeypatch):
    gate, write, net = threading.Event(), writer.write_tensors, torch.nn.Linear(3, 3)
    monkeypatch.setattr(writer, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(writer, "write_tensors", lambda *args: gate.wait(60) and write(*args))
    before = net.weight.detach().clone()
    assert not rl.save_checkpoint(tmp_path, 1, net, background=True).exists()
    torch.nn.init.zeros_(net.weight)
    gate.set()
    assert rl.load_checkpoint(tmp_path, net) == 1 and torch.equal(net.weight, before)


def test_saves_that_share_a_host_buffer_each_hold_their_own_values_of_every_type(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BACKGROUND_BYTES", 0)
    net, saved = torch.nn.Sequential(torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(3)), {}
    for step in (1, 2, 3):
        saved[step] = {name: value.fill_(step).clone() for name, value in net.state_dict().items()}
        rl.save_checkpoint(tmp_path, step, net, keep=3, background=True)
    for step, expected in saved.items():
        rl.load_checkpoint(tmp_path / f"checkpoint-{step}", net)
        torch.testing.assert_close(dict(net.state_dict()), expected, rtol=0, atol=0)


LAST_SAVE_FAILS = """
import torch, rawloop as rl
rl.checkpoint.writer.BACKGROUND_BYTES = 0
model = torch.nn.Linear(2, 2)
model.weight.data.fill_(torch.nan)
rl.save_checkpoint("run", 1, model, background=True)
"""


def test_a_failed_last_save_fails_the_process_even_if_nothing_waits_for_it(tmp_path):
    assert "error: Could not save" in run_command([sys.executable, "-c", LAST_SAVE_FAILS], succeeds=False, cwd=tmp_path)


def test_waiting_for_a_save_raises_its_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rawloop.checkpoint.writer.BACKGROUND_BYTES", 0)
    exec(LAST_SAVE_FAILS)
    with pytest.raises(rl.UsageError, match="is not finite"):
        rl.wait_for_save()

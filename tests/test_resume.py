"""Guarantee 2: kill it at any moment. Dropout is on unless the number of ranks changes."""

import fcntl
import json
import os
import signal

import pytest
import torch
from edits import after, arguments, edited, prelude
from launch import (
    TRANSLATE,
    assert_same_run,
    children,
    finish,
    free_port,
    launched,
    logged,
    refused,
    run,
    started,
    torchrun,
    torchrun_command,
    train,
    wait_until,
    weights,
)

from rawloop.checkpoint.manifest import damage

WITHOUT_EFFECT_ON_WEIGHTS = ("output_dir", "save_steps", "save_total_limit", "dataloader_num_workers")
UNBROKEN = {}  # the folder of each run that tests compare theirs with


@pytest.fixture
def flags(translate_flags, tmp_path):
    return translate_flags | {"output_dir": tmp_path / "run"}


def assert_ends_as_unbroken(flags, ranks):
    same = {name: value for name, value in flags.items() if name not in WITHOUT_EFFECT_ON_WEIGHTS}
    if (key := (ranks, *sorted(same.items()))) not in UNBROKEN:
        train(TRANSLATE, same | {"output_dir": flags["output_dir"].with_name("unbroken")}, ranks)
        UNBROKEN[key] = flags["output_dir"].with_name("unbroken")
    assert_same_run(UNBROKEN[key], flags["output_dir"])


def checkpoints(flags):
    return sorted(path.name for path in flags["output_dir"].glob("checkpoint-*"))


def test_the_loss_scale_is_restored(flags, tmp_path):
    script = edited(TRANSLATE, tmp_path, arguments("GradScaler", {"init_scale": "2.0**60"}))
    flags |= {"mixed_precision": "fp16", "max_steps": 14}
    train(script, flags | {"stop_after_step": 2})
    assert f"step 3: fp16 overflow at loss scale {2.0**58:g}" in (output := train(script, flags, succeeds=False))
    # Backing off does not count as skipping in a row, so the run fails only at its end.
    assert [skipped for _, skipped in logged(flags["output_dir"], "skipped")] == [True] * 14
    assert "Nothing has been learnt" in output


@pytest.mark.parametrize("fsdp", [False, True])
def test_resuming_on_another_number_of_ranks_keeps_the_batch_and_the_rows(fsdp, flags, tmp_path):
    flags |= {"disable_dropout": True, "adam_epsilon": 1e-4, "fsdp": fsdp, "global_batch_size": None}
    torchrun(TRANSLATE, flags | {"stop_after_step": 3}, ranks=2)
    train(TRANSLATE, flags | {"stop_after_step": 5}, ranks=3)
    assert "keeps its batch of 6" in torchrun(TRANSLATE, flags | {"fsdp": False}, ranks=1)
    train(TRANSLATE, flags | {"global_batch_size": 6, "fsdp": False, "output_dir": tmp_path / "one"})
    assert logged(tmp_path / "run", "targets") == logged(tmp_path / "one", "targets")
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "one/model"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fsdp", [False, True])
def test_sigkill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(fsdp, flags, tmp_path):
    die_while_writing = """
import os, signal, rawloop.checkpoint.writer
def dying(path, layout, values, write=rawloop.checkpoint.writer.write_tensors):
    def half():
        for index, value in enumerate(values):
            if "checkpoint-6" in str(path) and path.name == "state.safetensors" and index == 100:
                os.kill(os.getpid(), signal.SIGKILL)
            yield value
    return write(path, layout, half())
rawloop.checkpoint.writer.write_tensors = dying
"""
    flags |= {"fsdp": fsdp, "save_steps": 3, "save_total_limit": 1}
    torchrun(edited(TRANSLATE, tmp_path, prelude(die_while_writing)), flags, ranks=2, succeeds=False)
    assert checkpoints(flags) == ["checkpoint-3"]
    assert list(flags["output_dir"].glob(".checkpoint-6*/state.safetensors"))
    assert "after step 3" in torchrun(TRANSLATE, flags | {"resume_edited": True}, ranks=2)
    assert not list(flags["output_dir"].glob(".checkpoint*"))
    assert_ends_as_unbroken(flags, 2)


@pytest.mark.parametrize(
    "whom",
    ["launcher", "ctrl-c", "one worker", "during evaluation", pytest.param("launcher killed", marks=pytest.mark.slow)],
)
def test_a_signal_finishes_the_step_and_saves(whom, flags, tmp_path):
    """The copy waits at a known place until the signal has been sent."""
    gate = tmp_path / "gate"
    wait = f"""
def wait_for_signal():
    import os, time
    open({str(gate)!r} + "-reached", "w").close()
    while not os.path.exists({str(gate)!r}):
        time.sleep(0.01)
    time.sleep(1)
"""
    place = after("seed_step", "if step == 3: wait_for_signal()")
    if whom == "during evaluation":
        place = after("objective.eval", "wait_for_signal()", within="evaluate")
        flags |= {"eval_fraction": 0.2, "eval_steps": 3, "predict_with_generate": False}
    flags |= {"dataloader_num_workers": 2}
    script = edited(TRANSLATE, tmp_path, prelude(wait), place)
    # torchrun's forked workers, unlike its usual ones, are told when it dies.
    usual = whom == "launcher killed"
    with started(torchrun_command(script, flags, ranks=2)) if usual else launched(script, flags, ranks=2) as launcher:
        wait_until((tmp_path / "gate-reached").exists)
        if whom == "launcher":
            assert "in use by another run" in refused(TRANSLATE, flags)
        number = {"ctrl-c": signal.SIGINT, "launcher killed": signal.SIGKILL}.get(whom, signal.SIGTERM)
        os.kill(children(launcher)[1] if whom == "one worker" else launcher.pid, number)
        gate.touch()
        finish(launcher, succeeds=False)
        wait_until(lambda: checkpoints(flags))
    with (flags["output_dir"] / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers that outlived their launcher may still be leaving
    assert checkpoints(flags) == ["checkpoint-4"]
    train(TRANSLATE, flags | {"resume_edited": True}, ranks=2)
    assert_ends_as_unbroken(flags, 2)


def test_a_truncated_checkpoint_is_passed_over_and_its_steps_are_logged_once(flags):
    flags |= {"save_steps": 3}
    train(TRANSLATE, flags | {"stop_after_step": 6})
    os.truncate(flags["output_dir"] / "checkpoint-6" / "state.safetensors", 1000)
    with (flags["output_dir"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert "Falling back to" in train(TRANSLATE, flags)
    assert_ends_as_unbroken(flags, 1)


def test_resuming_from_a_named_checkpoint(flags, tmp_path):
    train(TRANSLATE, flags | {"save_steps": 3})
    named = {"resume_from_checkpoint": tmp_path / "run" / "checkpoint-3"}
    assert "would overwrite later work" in refused(TRANSLATE, flags | named)
    branch = flags | named | {"output_dir": tmp_path / "branch"}
    assert "after step 3" in train(TRANSLATE, branch | {"stop_after_step": 5})
    assert "after step 5" in train(TRANSLATE, branch)
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "branch/model"), rtol=0, atol=0)


DIE_ONCE = """\
if step == 5 and rank == world - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), signal.SIGKILL)
"""
ARRIVE_LATE = """\
import os, signal, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    os.environ["TORCHELASTIC_RESTART_COUNT"] += os.environ["GROUP_RANK"]  # real nodes need not agree on it
    time.sleep(2 if os.environ["RANK"] == "1" else 0)
"""


def test_a_killed_worker_heals_under_max_restarts_even_with_a_late_rank(flags, tmp_path):
    flags |= {"save_steps": 2}
    script = edited(TRANSLATE, tmp_path, after("seed_step", DIE_ONCE), prelude(ARRIVE_LATE))
    assert "after step 4" in torchrun(script, flags, ranks=2, options=["--max-restarts=1"])
    assert_ends_as_unbroken(flags, 2)


def test_two_nodes_heal_after_a_kill_and_end_as_one_node_does(flags, tmp_path):
    """Two workers on the first node and one on the second, so global rank 2 is local rank 0."""
    flags |= {"save_steps": 2}
    script, port = edited(TRANSLATE, tmp_path, after("seed_step", DIE_ONCE), prelude(ARRIVE_LATE)), free_port()
    first, second = (
        launched(script, flags, ranks, ["--nnodes=2", f"--node-rank={node}", "--max-restarts=1"], port)
        for node, ranks in enumerate([2, 1])
    )
    with first as one, second as two:
        assert "after step 4" in finish(one)
        assert "step 1/8" not in finish(two)
    assert_ends_as_unbroken(flags, 3)


def test_an_error_on_one_rank_ends_both_nodes_long_before_the_timeout(flags, tmp_path):
    fail = "if step == 2 and rank == 1: raise rl.UsageError('only rank 1 saw this')"
    script, port = edited(TRANSLATE, tmp_path, after("seed_step", fail)), free_port()
    first, second = (launched(script, flags, 1, ["--nnodes=2", f"--node-rank={node}"], port) for node in (0, 1))
    with first as one, second as two:
        assert "error: only rank 1 saw this" in finish(two, succeeds=False)
        finish(one, succeeds=False)


@pytest.mark.slow
def test_a_full_disk_gives_a_clear_error_and_the_last_checkpoint_stands(flags, tmp_path):
    """A real file system, with room for one checkpoint, mounted where only this test's processes see it."""
    disk, private = tmp_path / "disk", ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=560k none "$0"'
    if os.uname().sysname != "Linux" or run([*private, mount, disk], succeeds=None):
        pytest.skip("cannot mount a small file system here")
    flags |= {"save_steps": 3, "save_total_limit": 1}
    command = torchrun_command(TRANSLATE, flags | {"output_dir": disk / "run"}, ranks=2)
    output = run([*private, f'{mount} && ! "$@" && cp -r "$0/run" "$0/.."', disk, *command])
    assert "error: Could not save" in output and "No space left on device" in output
    assert checkpoints(flags) == ["checkpoint-3"] and damage(flags["output_dir"] / "checkpoint-3") is None
    assert json.loads((flags["output_dir"] / "checkpoint-3" / "rawloop.json").read_text())["format"] == 1
    train(TRANSLATE, flags, ranks=2)
    assert_ends_as_unbroken(flags, 2)

"""The `rawloop` command, and rawloop as installed outside a checkout."""

import os
import shutil
import sys

import pytest
from edits import arguments, before, edited
from launch import ROOT, TRANSLATE, as_argv, check, forked_trials, logged, run, torchrun_command, train

from rawloop.command.main import main
from rawloop.command.trials import without


@pytest.fixture
def rawloop(monkeypatch, capsys, tmp_path):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["rawloop", *map(str, words)])
        monkeypatch.chdir(tmp_path)
        return main(), "".join(capsys.readouterr())

    return call


def test_list_shows_every_recipe_and_preset(rawloop):
    status, output = rawloop("list")
    names = [path.stem for path in [*ROOT.glob("recipes/[a-z]*.py"), *ROOT.glob("recipes/configs/*.yaml")]]
    assert status == 0 and len(names) >= 3 and all(f"  {name} " in output for name in names)


def test_a_copy_runs_as_it_is_and_is_never_overwritten(rawloop, translate_flags, tmp_path):
    assert rawloop("copy", "mbart_translate", "my dir")[0] == rawloop("copy", "mbart50")[0] == 0
    copy = tmp_path / "my dir" / "mbart_translate.py"
    assert "The model is in" in train(copy, translate_flags | {"max_steps": 1}, cwd=tmp_path)
    copy.write_text("my edits")
    status, output = rawloop("copy", "mbart_translate", "my dir")
    assert status == 2 and "exists" in output and copy.read_text() == "my edits"
    assert "Did you mean mbart_translate" in rawloop("copy", "mbart_translat")[1]


def test_the_users_flags_lose_only_what_the_check_controls():
    flags = ["--bf16", "--seed", "1", "--max-steps=9", "--report_to", "wandb", "tensorboard", "run.yaml"]
    assert without(flags, {"mixed_precision", "max_steps", "report_to"}) == ["--seed", "1", "run.yaml"]


def test_the_translation_recipe_passes_every_check(rawloop, translate_flags, tmp_path):
    flags = translate_flags | {"eval_fraction": 0.2, "metric_for_best_model": "loss", "output_dir": "mine"}
    with forked_trials():
        status, output = rawloop("check", "mbart_translate", *as_argv(flags))
    assert status == 0, output
    assert [line.split(":")[0] for line in output.splitlines()] == [
        f"pass  {name}" for name in ("gradients", "micro-batches", "ranks", "resume", "export")
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_check_starts_its_own_python_and_torchrun(rawloop, translate_flags, tmp_path):
    status, output = rawloop("check", "--only", "ranks", "mbart_translate", *as_argv(translate_flags))
    assert status == 0 and output.startswith("pass  ranks") and "21 rows on one rank, 21 on two" in output
    assert not list(tmp_path.iterdir())


MISTAKES = {
    "a mean of micro-batch means": (
        "micro-batches",
        arguments("scaler.scale", {0: "loss / max(len(batch.targets), 1) / len(micro_batches)"}),
    ),
    "a batch size that is ignored": (
        "micro-batches",
        before("planned_batches", "args.per_device_train_batch_size = 99"),
    ),
    "unsharded data": ("ranks", before("planned_batches", "run.batching.rank_and_world = lambda: (0, 1)")),
    "no optimizer in the checkpoint": (
        "resume",
        arguments("run.save", {3: "None"}),
        arguments("run.resume", {2: "None"}),
    ),
    "the wrapper exported": ("export", arguments("export_model", {1: "net"})),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_catches(mistake, translate_flags, tmp_path):
    name, *edits = MISTAKES[mistake]
    passed, output = check(edited(TRANSLATE, tmp_path, *edits), translate_flags, only=[name])
    assert not passed and output.startswith(f"FAIL  {name}: ") and "Usual cause" in output
    assert "Traceback" not in output


def test_check_says_why_it_cannot_apply_or_run(rawloop, tmp_path):
    script = tmp_path / "other.py"
    script.write_text("print('--output_dir')")
    assert "does not list --max_steps" in rawloop("check", script)[1]
    script.write_text(
        "import sys\nprint('--output_dir --max_steps --stop_after_step --logging_steps --save_steps')\n"
        "sys.exit(None if '--help' in sys.argv else 'no data')"
    )
    assert rawloop("check", "--only", "ranks", script) == (0, "skip  ranks: the script has no --disable_dropout\n")
    assert rawloop("check", "--only", "resume", script) == (
        2,
        "error: other.py does not run with these flags:\nno data\n",
    )
    script.write_text("print('--output_dir --max_steps --stop_after_step --logging_steps --save_steps')")
    status, output = rawloop("check", "--only", "export", script)
    assert status == 1 and output.startswith("FAIL  export: the finished run has no model folder")


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_files_which_train_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("rawloop", "recipes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    for command in ("init", "add .", "-c user.name=test -c user.email= commit --no-gpg-sign -m test"):
        run(["git", *command.split()], cwd=source)
    run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source])
    for requirement, target in ((*tmp_path.glob("*.whl"), site), (f"git+{source.as_uri()}", tmp_path / "from-git")):
        run([*pip, "install", *offline, "--no-compile", "--target", target, requirement])
    shutil.rmtree(source)
    from_wheel, from_git = (
        {
            path.relative_to(top): path.read_bytes()
            for path in top.rglob("*")
            if path.is_file() and "dist-info" not in str(path)
        }
        for top in (site, tmp_path / "from-git")
    )
    assert from_wheel == from_git

    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    find = "import rawloop.recipes.minimal_lm as sample; print(sample.__file__)"
    assert run([sys.executable, "-c", find], **where).startswith(str(site))
    assert "mbart50" in run([site / "bin" / "rawloop", "list"], **where)
    flags = {"config": "mbart_scratch", "scratch_width": 32, "max_steps": 2, "do_eval": False, "output_dir": "run"}
    run(torchrun_command("rawloop.recipes.mbart_translate", flags, options=["-m"]), **where)
    assert logged(tmp_path / "run", "rows") == [(2, 128)]

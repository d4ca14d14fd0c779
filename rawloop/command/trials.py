"""Run a recipe for a few steps under controlled settings, and measure how far two such runs ended apart."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from rawloop.checkpoint.saving import STATE_TENSORS, STATE_TREE
from rawloop.checkpoint.tensorfile import read_shapes, read_tensor, tensor_files
from rawloop.checkpoint.weights import DIFFUSERS_WEIGHTS, WEIGHTS
from rawloop.errors import UsageError
from rawloop.run.spellings import ALIASES


class TrialFailed(Exception):
    """The script crashed, or did not leave what a recipe leaves."""


def flags_of(script: Path) -> set[str]:
    """Return the names of the flags that the script lists under --help."""
    try:
        return set(re.findall(r"--(\w+)", run_command([sys.executable, str(script), "--help"])))
    except TrialFailed as failure:
        raise UsageError(f"{script} --help failed:\n{failure}") from None


def without(flags: list[str], names: set[str]) -> list[str]:
    """Return the user's flags, less those that set one of `names` under any spelling."""
    kept, dropping = [], False
    for index, word in enumerate(flags):
        if word.startswith("--"):
            name = word[2:].partition("=")[0].replace("-", "_")
            dropping = not names.isdisjoint([name, ALIASES.get(name)])
        if not dropping or (index == len(flags) - 1 and word.endswith((".yaml", ".yml")) and word[:2] != "--"):
            kept.append(word)
    return kept


def run_recipe(script: Path, user_flags: list[str], settings: dict[str, Any], ranks: int, *, xla: bool) -> None:
    """Run the script with the user's flags, except where `settings` says otherwise. None only removes a flag."""
    launcher = [sys.executable]
    # XLA has devices in place of ranks, and only its CPU backend lets their number be chosen.
    env = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": str(ranks)} if xla else {}
    if ranks > 1 and not xla:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]  # port 0 is any free one
    flags = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    others = without(user_flags, {*settings, "mixed_precision"})  # which a script may know as --dtype
    output = run_command([*launcher, str(script), *flags, *others], env)
    Path(settings["output_dir"]).with_suffix(".log").write_text(output, encoding="utf-8")


def run_command(command: list[str], env: dict[str, str] | None = None) -> str:
    environment = os.environ | (env or {})
    done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        # torchrun's own report of the failure follows the worker's, and says less.
        lines = re.split(r"\n[WE]\d{4} [^\n]*(?:Sending process|failed \(exitcode)", done.stderr)[0].splitlines()
        raise TrialFailed("\n".join(lines[-12:]) or f"exit status {done.returncode}")
    return done.stdout


def training_lines(folder: Path) -> list[dict[str, Any]]:
    """Return the steps in metrics.jsonl; for a script that writes none, those that it printed as minimal_lm.py does."""
    if (path := folder / "metrics.jsonl").exists():
        lines = [*map(json.loads, path.read_text(encoding="utf-8").splitlines())]
    else:
        printed = folder.with_suffix(".log").read_text(encoding="utf-8")
        pairs = re.findall(r"^step (\d+)\b.* grad_norm (nan|inf|[\d.]+(?:e[-+]\d+)?)", printed, re.MULTILINE)
        lines = [{"step": int(step), "grad_norm": float(norm)} for step, norm in pairs]
    if not (found := [line for line in lines if "grad_norm" in line]):
        raise TrialFailed("the run wrote no grad_norm to metrics.jsonl, and printed none")
    return found


def norm_difference(first: Path, second: Path, *, after: int = 0) -> float:
    """Return the largest relative difference in `grad_norm` at any step `after` that one."""
    ours, theirs = (
        {line["step"]: line["grad_norm"] for line in training_lines(run) if line["step"] > after}
        for run in (first, second)
    )
    if ours.keys() != theirs.keys():
        raise TrialFailed(f"one run logged steps {list(ours)} and the other {list(theirs)}")
    differences = [abs(ours[step] - theirs[step]) / (abs(ours[step]) or 1.0) for step in ours]
    if any(difference != difference for difference in differences):
        raise TrialFailed("a gradient was not finite")
    return max(differences)


def weight_distance(first: Path, second: Path) -> float:
    """Return the sum of absolute differences between two checkpoints' weights.

    Not the largest one: where the true gradient is zero, Adam turns rounding noise into a full-sized step.
    """
    for folder in (first, second):
        if not tensor_files(folder):
            raise TrialFailed(f"the run left no {folder.name}/{WEIGHTS}")
    total = 0.0
    for file in {path.name for path in tensor_files(first)} - {STATE_TENSORS}:
        for name in read_shapes(first / file):
            ours, theirs = (read_tensor(folder / file, name).float() for folder in (first, second))
            total += float((ours - theirs).masked_fill_(ours == theirs, 0).abs().sum())  # equal infinities are equal
    return total


def unmoved_weights(earlier: Path, later: Path) -> tuple[list[str], int]:
    """Return the optimizer's weights that no gradient moved between two checkpoints, and how many it has in all."""
    for folder in (earlier, later):
        if not folder.is_dir():
            raise TrialFailed(f"the run left no {folder.name}")
    places = {
        name if path.name in (WEIGHTS, DIFFUSERS_WEIGHTS) else f"{path.name}:{name}": (path.name, name)
        for path in tensor_files(later)
        if path.name != STATE_TENSORS
        for name in read_shapes(path)
    }
    tree = json.loads((later / STATE_TREE).read_text(encoding="utf-8")) if (later / STATE_TREE).exists() else {}
    groups = [group for key, saved in tree.items() if key.startswith("optimizer") for group in saved["groups"]]
    trained = sorted(places.keys() & {name for group in groups for name in group["params"]} or places)

    def moved(file: str, name: str) -> bool:
        before, after = (read_tensor(folder / file, name).double().flatten() for folder in (earlier, later))
        # Weight decay moves a weight along itself even when its gradient is zero, so that part does not count.
        change, direction = after - before, torch.nn.functional.normalize(before, dim=0) * (len(before) > 1)
        return bool((change - (change @ direction) * direction).norm() > 0.2 * change.norm())

    return [name for name in trained if not moved(*places[name])], len(trained)

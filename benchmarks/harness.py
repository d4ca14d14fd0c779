"""Run contenders in turn, each in a process of its own, and print ratios with their spread."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rawloop import step_rows

RECIPES = Path(__file__).resolve().parent.parent / "recipes"


def options(description, *positional, **numbers):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in positional:
        parser.add_argument(name)
    for name, default in (numbers | {"rounds": 3, "threads": 1}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def recipe_command(recipe, folder, flags):
    plain = {"eval_fraction": 0, "mixed_precision": "no", "logging_steps": 1, "output_dir": folder / "run"}
    words = [f"--{name}={value}" for name, value in (plain | flags).items() if value is not None]
    return [sys.executable, RECIPES / recipe, *words]


def run_recipe(recipe, folder, flags, lengths, batch_size, steps, threads):
    """Run the recipe itself, and return its figures for every step but the first. `lengths` has each row's tokens."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = flags | {"per_device_train_batch_size": batch_size, "max_steps": steps, "save_strategy": "no", "seed": 42}
    usage = run_process(recipe_command(recipe, folder, flags), threads=threads)
    lines = read_jsonl(folder / "run" / "metrics.jsonl")[1:]
    rows = [step_rows(step, size=len(lengths), batch_size=batch_size, seed=42) for step in range(1, steps)]
    tokens = [sum(lengths[row] for row in step) for step in rows]
    return usage | {"seconds": [line["seconds_per_step"] for line in lines], "tokens": tokens, "rows": rows}


def run_peer(script, folder, *arguments, threads):
    usage = run_process([sys.executable, Path(__file__).with_name(script), folder, *arguments], threads=threads)
    return usage | json.loads((folder / "peer.json").read_text())


def run_process(command, *, threads=None, env=None):
    """Run a command to its end. Return its wall time, and its peak resident and peak private memory in GB."""
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (env or {})
    if threads:
        env |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    with tempfile.TemporaryFile("w+") as output:
        start, peak, private = time.perf_counter(), 0.0, 0.0
        process = subprocess.Popen([str(word) for word in command], env=env, stdout=output, stderr=output)
        while process.poll() is None:
            # The kernel's own high-water mark. getrusage would report this parent's, if that were higher.
            peak = max(peak, _status_gb(process.pid, "VmHWM"))
            private = max(private, _status_gb(process.pid, "RssAnon"))
            time.sleep(0.05)
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
    return {"wall_seconds": time.perf_counter() - start, "peak_gb": peak, "private_gb": private}


def _status_gb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith(field)), 0.0)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def spread(values, digits=2):
    """The median, then the lowest and highest."""
    extremes = f" ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.{digits}f}{extremes}"


def compare(contenders, rounds):
    """Call each contender once a round and print a table. Ratios pair figures from the same round.

    A contender returns `seconds` and real `tokens` for each timed step, and `peak_gb`. The first one is rawloop.
    """
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name, contender in contenders.items():
            result = contender()
            result["rate"] = sum(result["tokens"]) / sum(result["seconds"])
            results[name].append(result)
            print(f"round {number + 1}, {name}: {result['rate']:.0f} tokens/s, {result['peak_gb']:.2f} GB", flush=True)

    ours = next(iter(results.values()))
    print("\n| Loop | s a step | Real tokens a second | Peak GB | rawloop's speed | rawloop's memory |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [
            spread([statistics.mean(run["seconds"]) for run in runs]),
            spread([run["rate"] for run in runs], 0),
            spread([run["peak_gb"] for run in runs]),
            spread([mine["rate"] / run["rate"] for mine, run in zip(ours, runs, strict=True)]),
            spread([mine["peak_gb"] / run["peak_gb"] for mine, run in zip(ours, runs, strict=True)]),
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    return results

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

import torch

from rawloop import step_rows

RECIPES = Path(__file__).resolve().parent.parent / "recipes"


def options(description, *positional, **numbers):
    """A positional name that ends in `?` may be left out."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in positional:
        parser.add_argument(name.rstrip("?"), nargs="?" if name.endswith("?") else None)
    for name, default in ({"rounds": 3, "threads": 1} | numbers).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with cuda, memory is the GPU's")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    # One GPU or none, since Trainer would spread over all that it sees.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if args.device == "cuda" else ""
    return args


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


def run_peer(name, folder, *arguments, threads):
    """Run one function of peers.py in a new process, and return its figures with the process's memory."""
    command = [sys.executable, Path(__file__).with_name("peers.py"), name, folder, json.dumps(arguments, default=str)]
    usage = run_process(command, threads=threads)
    return usage | json.loads((folder / "peer.json").read_text())


def run_process(command, *, threads=None, env=None):
    """Run a command to its end. Return its wall time, and its peak resident and peak private memory in GB."""
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (env or {})
    if threads:
        env |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    on_gpu = bool(env.get("CUDA_VISIBLE_DEVICES")) and str(command[1]).endswith(".py")
    if on_gpu:
        command = [command[0], Path(__file__).with_name("gpu_peak.py"), *command[1:]]
    with tempfile.TemporaryFile("w+") as output:
        start, peak, private = time.perf_counter(), 0.0, 0.0
        process = subprocess.Popen([str(word) for word in command], env=env, stdout=output, stderr=output)
        while process.poll() is None:
            # The kernel's own high-water mark. getrusage would report this parent's, if that were higher.
            peak = max(peak, status_gb(process.pid, "VmHWM"))
            private = max(private, status_gb(process.pid, "RssAnon"))
            time.sleep(0.05)
        output.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
        if on_gpu:
            peak = private = float(output.read().rpartition("peak GPU bytes:")[2].split()[0]) / 1e9
    return {"wall_seconds": time.perf_counter() - start, "peak_gb": peak, "private_gb": private}


def status_gb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith(field)), 0.0)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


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


def draw_chart(results, title, path):
    """Draw the medians of `compare`'s results as two panels of bars."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rawloop"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    measures = {
        "rate": ("Real tokens a second (more is better)", "%.0f"),
        "peak_gb": ("Peak GB (less is better)", "%.1f"),
    }
    for panel, (key, (label, digits)) in zip(panels, measures.items(), strict=True):
        medians = [statistics.median(run[key] for run in runs) for runs in results.values()]
        bars = panel.barh(list(results), medians, color=["#1f6fb2"] + ["#9aa5af"] * (len(results) - 1))
        panel.bar_label(bars, fmt=digits, padding=3)
        panel.set(xlabel=label, xticks=[], xlim=(0, 1.15 * max(medians)), frame_on=False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})

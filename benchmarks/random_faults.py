"""Break short runs at random, start them again, and compare each end with an unbroken run's. Linux only.

    unshare --mount --map-root-user python benchmarks/random_faults.py --faults 1000

A fault is a SIGKILL, a SIGTERM, a full disk (a real, small file system), or a cut or a flipped bit in any file that
rawloop wrote to the run's folder or the cache. Ranks are forked from this process, which spares them their imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLOO_SOCKET_IFNAME": "lo"}

from harness import RECIPES

SCRIPTS = ("causal_lm", "mbart_translate", "lomo_finetune")
FAULTS = ("SIGKILL", "SIGTERM", "full disk", "cut file", "flipped bit")
STEPS = 6
FLAGS = f"""--max_steps={STEPS} --save_steps=2 --eval_steps=2 --save_total_limit=2 --logging_steps=1 --scratch_width=16
--scratch_layers=1 --scratch_vocab_size=300 --eval_fraction=0.1 --global_batch_size=6 --metric_for_best_model=loss"""
OWN_FLAGS = {
    "causal_lm": "--mixed_precision=no --num_samples=1 --max_new_tokens=2 --learning_rate=0.1",
    "mbart_translate": "--mixed_precision=no --predict_with_generate=false --learning_rate=0.1",
    "lomo_finetune": "--optim=adalomo --learning_rate=0.5",
}


def worker(script, argv, environment, log):
    os.environ |= environment
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)
    sys.argv = [str(script), *argv]
    runpy.run_path(str(script), run_name="__main__")


def launch(name, ranks, disk, *, flags=(), after=None, interrupt=None):
    """Run a recipe as torchrun would. Return whether it succeeded, and its output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    data = disk.with_name("pairs.jsonl" if name == "mbart_translate" else "texts.jsonl")
    argv = [*FLAGS.split(), *OWN_FLAGS[name].split(), f"--data_path={data}", f"--output_dir={disk / 'run'}", *flags]
    with tempfile.NamedTemporaryFile("w+", errors="replace") as log:
        processes = []
        for rank in range(ranks):
            environment = group | {"RANK": str(rank), "LOCAL_RANK": str(rank), "RAWLOOP_CACHE": str(disk / "cache")}
            arguments = RECIPES / f"{name}.py", argv, environment, log.name
            processes.append(multiprocessing.get_context("fork").Process(target=worker, args=arguments))
            processes[-1].start()
        began = time.monotonic()
        while any(process.is_alive() for process in processes) and not any(
            process.exitcode not in (None, 0, 75) for process in processes
        ):
            if after is not None and time.monotonic() > began + after:
                after = interrupt(processes)
            if time.monotonic() > began + 300:
                raise SystemExit(f"A run hung:\n{log.read()}")
            time.sleep(0.005)
        for process in processes:
            process.kill()
            process.join()
        return not any(process.exitcode for process in processes), log.read()


def resize(disk, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)


def empty(disk):
    for folder in disk.iterdir():
        shutil.rmtree(folder)


def export_of(disk):
    return {path.name: path.read_bytes() for path in disk.glob("run/model/*") if path.name != "rawloop.json"}


def trial(name, ranks, fault, disk, unbroken, draw):
    """Return how one fault ended. An outcome in capitals is a failure."""
    export, seconds, size = unbroken
    named = None

    def send(processes):
        for process in draw.choice([processes, [draw.choice(processes)]]):
            with suppress(ProcessLookupError):
                os.kill(process.pid, getattr(signal, fault))

    empty(disk)
    if fault.startswith("SIG"):
        finished, output = launch(name, ranks, disk, after=draw.uniform(0, seconds), interrupt=send)
        if finished and export_of(disk) == export:
            return None, output  # it came too late to be a fault
    elif fault == "full disk":
        resize(disk, draw.randint(4096, size))
        finished, output = launch(name, ranks, disk)
        resize(disk, "1g")
        if finished:
            return (None if export_of(disk) == export else "OTHER WEIGHTS"), output
        if "Traceback" in output or not any(
            line.startswith("error: ") and str(disk) in line for line in output.splitlines()
        ):
            return "NO CLEAR MESSAGE", output
    else:
        launch(name, ranks, disk, flags=[f"--stop_after_step={draw.choice([1, 3, 4, 5, STEPS, STEPS])}"])
        where = disk / draw.choice(["run", "run", "run", "cache"])
        named = draw.choice(sorted(path for path in where.rglob("*") if path.is_file() and path.stat().st_size))
        content = bytearray(named.read_bytes())
        at = draw.randrange(len(content))
        content[at] ^= 1 << draw.randrange(8)
        named.write_bytes(content[:at] if fault == "cut file" else content)

    finished, output = launch(name, ranks, disk)
    if "Traceback" in output:
        return "TRACEBACK", output
    if finished and export_of(disk) == export:
        return "the unbroken run's export", output
    if named and any(str(named.parent) in line and named.name in line for line in output.splitlines()):
        return f"{'finished' if finished else 'stopped'}, naming the file", output
    return "OTHER WEIGHTS" if finished else "NO CLEAR MESSAGE", f"{named}\n{output}"


def write_data(folder):
    from rawloop.samples import reviews

    rows = reviews.prompts_and_completions()[:40]
    (folder / "texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pairs = [{"zh": row["prompt"], "en": row["completion"]} for row in rows]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))


def preload():
    import gc
    import importlib

    for module in (
        *("torch._dynamo", "torch.distributed.tensor", "transformers.core_model_loading"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mbart")),
        *(f"rawloop.recipes.{name}" for name in SCRIPTS),
    ):
        importlib.import_module(module)
    gc.freeze()  # or each child's last collection would copy all of this process's memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    preload()
    draw, outcomes = random.Random(args.seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        (disk := Path(folder, "disk")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "none", disk], check=True)
        unbroken = {}
        for name, ranks in product(SCRIPTS, (1, 2)):
            empty(disk)
            began = time.monotonic()
            finished, output = launch(name, ranks, disk)
            assert finished, output
            unbroken[name, ranks] = export_of(disk), time.monotonic() - began, shutil.disk_usage(disk).used
        while (count := outcomes.total()) < args.faults:
            fault, (name, ranks) = FAULTS[count % len(FAULTS)], list(unbroken)[count % len(unbroken)]
            outcome, output = trial(name, ranks, fault, disk, unbroken[name, ranks], draw)
            if outcome:
                outcomes[fault, outcome] += 1
                print(count + 1, name, ranks, fault, outcome, f"\n{output}" * outcome.isupper(), file=sys.stderr)
        subprocess.run(["umount", disk], check=True)
    for (fault, outcome), count in sorted(outcomes.items()):
        print(f"{fault:12} {count:5}  {outcome}")
    sys.exit(any(outcome.isupper() for _, outcome in outcomes))


if __name__ == "__main__":
    main()

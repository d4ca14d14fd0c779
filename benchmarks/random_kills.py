"""SIGKILL a torchrun job at random moments, restart it each time, and compare its end with an unbroken run's.

It saves at every step and keeps one checkpoint, so that many kills land inside a save or a rotation.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import RECIPES, read_jsonl, run_process

from rawloop.checkpoint.folders import find_checkpoint
from rawloop.checkpoint.manifest import read_manifest


def command(run, ranks, steps, save_steps):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        where = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]
    flags = [f"--output_dir={run}", f"--max_steps={steps}", f"--save_steps={save_steps}", "--save_total_limit=1"]
    return [*launcher, RECIPES / "mbart_translate.py", *flags, "--logging_steps=1", "--mixed_precision=no"]


def kill_job(launcher):
    """Kill the workers and their launcher, as a power cut would."""
    workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    for pid in [*map(int, workers), launcher.pid]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    launcher.wait()


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_text().count('"grad_norm"') if path.exists() else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    draw, steps = random.Random(0), 10 * args.kills
    saved = lost = in_saves = 0
    with tempfile.TemporaryDirectory() as folder:
        killed, unbroken = Path(folder, "killed"), Path(folder, "unbroken")
        for _ in range(args.kills):
            before, in_start_up = steps_logged(killed), draw.random() < 0.2
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            launcher = subprocess.Popen(command(killed, args.ranks, steps, 1), **quiet)
            while not in_start_up and steps_logged(killed) <= before and launcher.poll() is None:
                time.sleep(0.01)
            time.sleep(draw.uniform(0, 8 if in_start_up else 0.4))
            if launcher.poll() is not None:
                raise SystemExit(f"The job ended by itself, with status {launcher.returncode}.")
            kill_job(launcher)
            in_saves += any(killed.glob(".checkpoint-*"))
            checkpoint = find_checkpoint(killed)
            now = read_manifest(checkpoint)["step"] if checkpoint else 0
            # A step is logged just before it is saved, so only the last one logged may be missing.
            lost += now < max(saved, steps_logged(killed) - 1)
            saved = now
        for run in (killed, unbroken):
            run_process(command(run, args.ranks, steps, steps))
        weights = {(run / "model" / "model.safetensors").read_bytes() for run in (killed, unbroken)}
        logs = [
            [(line["step"], line.get("grad_norm")) for line in read_jsonl(run / "metrics.jsonl")]
            for run in (killed, unbroken)
        ]
    print(f"{args.kills} kills on {args.ranks} rank(s), {in_saves} with a save unfinished; {lost} lost a saved step.")
    print(f"Same bits as an unbroken run: {len(weights) == 1}. Same log: {logs[0] == logs[1]}.")
    sys.exit(lost > 0 or len(weights) != 1 or logs[0] != logs[1])


if __name__ == "__main__":
    main()

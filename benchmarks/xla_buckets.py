"""xla_finetune with its length buckets, beside the same loop padding every row to 128: a multilingual MiniLM on NSMC.

python benchmarks/xla_buckets.py ratings_train.txt
"""

import shutil
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

from classify import MODEL
from harness import options, read_jsonl, recipe_command, run_process, spread


def run(folder, args, buckets, steps):
    """Return the mean seconds of the steps that compiled nothing, the programs compiled, and the seconds that took."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = {"task": "classify", "model_name_or_path": MODEL, "data_path": args.ratings, "max_length": 128}
    flags |= {"global_batch_size": 32, "per_device_train_batch_size": 8, "length_buckets": buckets}
    run_process(recipe_command("xla_finetune.py", folder, flags | {"max_steps": steps, "save_strategy": "no"}))
    lines = read_jsonl(folder / "run" / "metrics.jsonl")
    steady = [now for before, now in pairwise(lines) if now["compiles"] == before["compiles"]]
    return (
        statistics.mean(line["seconds_per_step"] for line in steady),
        lines[-1]["compiles"],
        lines[-1]["compile_seconds"],
    )


args = options(__doc__, "ratings", steps=16)
with tempfile.TemporaryDirectory() as name:
    contenders = {"buckets": (None, args.steps), "all padded to 128": (128, 5)}  # padded steps are all alike
    rounds = [[run(Path(name), args, *settings) for settings in contenders.values()] for _ in range(args.rounds)]
print("| Loop | s a step, once compiled | Programs | s compiling |\n|---|---|---|---|")
for name, results in zip(contenders, zip(*rounds, strict=True), strict=True):
    seconds, programs, compiling = zip(*results, strict=True)
    print(f"| {name} | {spread(seconds)} | {spread(programs, 0)} | {spread(compiling, 0)} |")
print(f"\nBuckets are {spread([padded[0] / ours[0] for ours, padded in rounds])} times as fast.")

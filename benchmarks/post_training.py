"""DPO, the reward model and GRPO beside TRL's trainers: SmolLM2-135M-Instruct in fp32, with the same rows a step.

python benchmarks/post_training.py dpo qa-feedback/train.jsonl
python benchmarks/post_training.py reward_model qa-feedback/train.jsonl
python benchmarks/post_training.py grpo gsm8k/train.jsonl

Each loop makes one pass over the first `rows x steps` rows. All its steps are timed, with the reference's pass and the
sampling. Neither side uses activation checkpointing or cuts a prompt.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from harness import RECIPES, options, read_jsonl, recipe_command, run_peer, run_process, spread, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The recipe itself is run, with a clock from its first forward on the data to the end of its last step.
TIMED = """
import runpy, sys, time
import rawloop, rawloop.run
began = []
def noting(function):
    return lambda *args, **options: (began.append(time.perf_counter()), function(*args, **options))[1]
rawloop.run.eval_batches, rawloop.seed_step = noting(rawloop.run.eval_batches), noting(rawloop.seed_step)
rawloop.run.restore_best = noting(rawloop.run.restore_best)
result, sys.argv = sys.argv[1], sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
open(result, "w").write(str(began[-1] - began[0]))
"""


def run_rawloop(args, folder):
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = {"model_name_or_path": MODEL, "data_path": folder / "rows.jsonl", "max_length": 2048, "save_strategy": "no"}
    flags |= {"per_device_train_batch_size": args.rows, "max_steps": args.steps}
    flags |= {"max_new_tokens": args.max_new_tokens} if args.method == "grpo" else {}
    _, _, *words = recipe_command(f"{args.method}.py", folder, flags)
    command = [sys.executable, "-c", TIMED, folder / "seconds", RECIPES / f"{args.method}.py", *words]
    return run_process(command, threads=args.threads) | {"seconds": float((folder / "seconds").read_text())}


def main():
    args = options(__doc__, "method", "data", rows=2, steps=3, max_new_tokens=128)
    rows = read_jsonl(args.data)[: args.rows * args.steps]
    if args.method == "grpo":
        rows = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    pairs = []
    with tempfile.TemporaryDirectory() as name:
        write_jsonl(Path(name, "rows.jsonl"), rows)
        for _ in range(args.rounds):
            arguments = MODEL, args.method, args.rows, args.max_new_tokens
            pairs.append(
                (
                    run_rawloop(args, Path(name)),
                    run_peer("trl_post_training", Path(name), *arguments, threads=args.threads),
                )
            )
    print("| Work | rawloop: s, peak GB | TRL | rawloop's speed | rawloop's memory |\n|---|---|---|---|---|")
    medians = [
        ", ".join(f"{statistics.median(run[key] for run in runs):.1f}" for key in ("seconds", "peak_gb"))
        for runs in zip(*pairs, strict=True)
    ]
    speed = spread([theirs["seconds"] / ours["seconds"] for ours, theirs in pairs])
    memory = spread([ours["peak_gb"] / theirs["peak_gb"] for ours, theirs in pairs])
    print(f"| {args.method} | {' | '.join(medians)} | {speed} | {memory} |")


if __name__ == "__main__":
    main()

"""Peak memory of DPO, the reward model and GRPO on a short run, and on one with ten times the rows and steps.

python benchmarks/post_training_memory.py hh-harmless/train.jsonl gsm8k/train.jsonl

The long run repeats the short one's rows, so that neither has a longer row, and shuffles them into other batches.
"""

import tempfile
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_process, spread, write_jsonl


def peak_gb(recipe, rows, flags, args):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = flags | {"model_name_or_path": args.model, "data_path": write_jsonl(folder / "rows.jsonl", rows)}
        flags |= {"eval_fraction": 0.2, "num_train_epochs": 1, "global_batch_size": args.batch, "save_strategy": "no"}
        return run_process(recipe_command(recipe, folder, flags), threads=args.threads)["peak_gb"]


def main():
    args = options(__doc__, "pairs", "questions", model="distilbert/distilgpt2", rows=10, batch=2)
    pairs = [row for row in read_jsonl(args.pairs) if len(row["chosen"] + row["rejected"]) < 600][: args.rows]
    # This model solves no sum. A digit that it often writes gives groups of unequal rewards, and so a backward pass.
    questions = [{"prompt": row["question"] + " 1, 2, 1, 2,", "answer": 1} for row in read_jsonl(args.questions)]
    work = {"dpo.py": (pairs, {}), "reward_model.py": (pairs, {})}
    work["grpo.py"] = questions[: args.rows], {"max_new_tokens": 8}
    print("| Recipe | Peak GB | With ten times the rows and steps | Ratio |\n|---|---|---|---|")
    for recipe, (rows, flags) in work.items():
        peaks = [[peak_gb(recipe, rows * times, flags, args) for times in (1, 10)] for _ in range(args.rounds)]
        cells = [*zip(*peaks, strict=True), [long / short for short, long in peaks]]
        print(f"| `{recipe}` | {' | '.join(map(spread, cells))} |", flush=True)


if __name__ == "__main__":
    main()
